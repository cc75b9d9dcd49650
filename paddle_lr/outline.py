"""Where a curve changes its course, found without stepping through it. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterator

from . import curves
from .curves import Curve


def boundaries(curve: Curve) -> list[int]:
    """The first step of each phase or level after the first, in order."""
    return sorted({math.ceil(step) for step in _boundaries(curve, 0, math.inf) if step > 0})


def _boundaries(curve: Curve, first: float, stop: float) -> Iterator[float]:
    """Those between the curve's own steps `first` and `stop`."""
    if isinstance(curve, curves.Piecewise):
        yield from (step for step in curve.boundaries if first < step < stop)
    elif isinstance(curve, curves.Chain):
        starts, stops = (0, *curve.boundaries), (*curve.boundaries, math.inf)
        for (piece, origin), start, end in zip(curve.curves_and_origins, starts, stops):
            if first < start < stop:
                yield start
            inner = _boundaries(piece, max(first, start) - origin, min(stop, end) - origin)
            yield from (origin + step for step in inner)
    elif isinstance(curve, curves.Scaled):
        if first < curve.delay < stop:
            yield curve.delay
        yield from (curve.delay + step for step in _boundaries(curve.curve, first - curve.delay, stop - curve.delay))
    elif isinstance(curve, curves.Staircase):
        inner = _boundaries(curve.curve, first / curve.width, stop / curve.width)
        yield from (math.ceil(step) * curve.width for step in inner)
    elif isinstance(curve, curves.Stride):
        yield from (step / curve.stride for step in _boundaries(curve.curve, first * curve.stride, stop * curve.stride))
    elif isinstance(curve, curves.Product):
        yield from _boundaries(curve.left, first, stop)
        yield from _boundaries(curve.right, first, stop)


def sample_steps(curve: Curve, first: int, count: int, points: int) -> list[int]:
    """About `points` of the `count` steps from `first`, evenly spread, and the steps on both sides of each boundary."""
    if count <= points:
        return list(range(first, first + count))
    even = {first + index * (count - 1) // (points - 1) for index in range(points)}
    beside = {step + side for step in boundaries(curve) for side in (-1, 0) if first < step < first + count}
    return sorted(even | beside)
