"""Where a curve changes its course, found without stepping through it. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from . import curves, user_curves
from .curves import Curve

_GOLDEN = (math.sqrt(5) - 1) / 2


class Segment(NamedTuple):
    """A shape that is in force from the step `first` to before `stop`.

    The shape counts inner steps: its step 0 is at `origin`, and each lasts for `width`. With `is_stepped` it is read
    at whole inner steps only.
    """

    shape: Curve
    first: float = 0
    stop: float = math.inf
    origin: float = 0
    width: float = 1
    is_stepped: bool = False

    def outer_step(self, inner_step: float) -> float:
        return self.origin + self.width * (math.ceil(inner_step) if self.is_stepped else inner_step)

    def inner_step(self, step: float) -> float:
        return (step - self.origin) / self.width


def segments(curve: Curve) -> list[Segment]:
    """Return the shapes that `curve` is made of. A cycle is one shape, and the factors of a product overlap."""
    return list(_segments(Segment(curve)))


def _segments(segment: Segment) -> Iterator[Segment]:
    curve = segment.shape
    if segment.first >= segment.stop:
        return
    if isinstance(curve, curves.Chain):
        starts = (segment.first, *map(segment.outer_step, curve.boundaries))
        stops = (*starts[1:], math.inf)
        for (piece, origin), start, stop in zip(curve.curves_and_origins, starts, stops):
            within = segment._replace(first=max(segment.first, start), stop=min(segment.stop, stop))
            yield from _segments(within._replace(shape=piece, origin=segment.origin + segment.width * origin))
    elif isinstance(curve, curves.Scaled):
        start = segment.outer_step(curve.delay)
        yield from _segments(segment._replace(shape=curves.Constant(0.0), stop=min(segment.stop, start)))
        yield from _segments(segment._replace(shape=curve.curve, first=max(segment.first, start), origin=start))
    elif isinstance(curve, curves.Staircase):
        yield from _segments(segment._replace(shape=curve.curve, width=segment.width * curve.width, is_stepped=True))
    elif isinstance(curve, curves.Stride):
        yield from _segments(segment._replace(shape=curve.curve, width=segment.width / curve.stride, is_stepped=False))
    elif isinstance(curve, curves.Product):
        yield from _segments(segment._replace(shape=curve.left))
        yield from _segments(segment._replace(shape=curve.right))
    elif isinstance(curve, user_curves.FromFunction):
        # PaddleNLP's schedulers give `LambdaDecay` the method `at` of a chain.
        owner = getattr(curve.function, "__self__", None)
        if isinstance(owner, curves.Chain):
            yield from _segments(segment._replace(shape=owner))
        else:
            yield segment
    else:
        yield segment


def boundaries(curve: Curve) -> list[int]:
    """Return the first step of each phase or level after the first, in order."""
    steps: list[float] = []
    for segment in segments(curve):
        steps.append(segment.first)
        if isinstance(segment.shape, curves.Piecewise):
            level_starts = map(segment.outer_step, segment.shape.boundaries)
            steps += [step for step in level_starts if segment.first < step < segment.stop]
    return sorted({math.ceil(step) for step in steps if step > 0})


def _turning_points(curve: Curve) -> set[int]:
    """Return the steps on both sides of each boundary, and of the top of a first triangle."""
    turns = boundaries(curve)
    for segment in segments(curve):
        if isinstance(segment.shape, curves.Triangles):
            turns.append(math.ceil(segment.outer_step(segment.shape.up)))
    return {step + side for step in turns for side in (-1, 0)}


def sample_steps(curve: Curve, first: int, count: int, points: int) -> list[int]:
    """Return about `points` of the `count` steps from `first`, with both ends and the turning points."""
    if count <= points:
        return list(range(first, first + count))
    # Even spacing could fall in step with a cycle, and show it as flat.
    jittered = (index + index * _GOLDEN % 1 for index in range(points - 1))
    spread = {first + int(position * (count - 1) / (points - 1)) for position in jittered}
    turns = {step for step in _turning_points(curve) if first <= step < first + count}
    return sorted({*spread, *turns, first + count - 1})


def _sample_rates(curve: Curve) -> list[float]:
    powers_of_two = (2**power for power in range(16))
    steps = sorted({0, *powers_of_two, *_turning_points(curve)})
    return [curve.at(step) for step in steps]


def peak(curve: Curve) -> float:
    """Return the highest rate in a run of any length."""
    return max(_sample_rates(curve))


def falls(curve: Curve) -> bool:
    """Return whether the rate is ever well below an earlier one, in a run of any length."""
    rates = _sample_rates(curve)
    return any(rate < 0.9 * highest for rate, highest in zip(rates, accumulate(rates, max)))
