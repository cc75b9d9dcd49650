"""Phases laid end to end as one curve. Lengths are exact ticks, and rates are absolute. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from ..config.errors import Place
from ..config.timeline import Timeline
from . import curves
from .curves import Curve
from .plateau import Listener, moved

SHAPES = ("constant", "linear", "cosine", "polynomial", "exponential", "sqrt", "inverse_sqrt")
MAX_PHASES = 10_000


class Turn(NamedTuple):
    """One round of a repeat: what it multiplies lengths and rates by."""

    stretch: Fraction = Fraction(1)
    height: float = 1.0


ONCE = (Turn(),)


@dataclass(frozen=True)
class Shape:
    """The course of the rate in one phase.

    Without `start` it continues from the phase before. Without `end` it is constant, or falls by `timescale`.
    """

    name: str
    start: float | None = None
    end: float | None = None
    power: float = 1.0
    timescale: float | None = None

    def curve(self, start: float, length: float) -> Curve:
        if self.end is None:
            return curves.InverseSqrt(start, 1 / self.timescale) if self.timescale else curves.Constant(start)
        if self.name == "polynomial":
            return curves.Polynomial(start, self.end, length, self.power)
        if self.name == "sqrt":
            return curves.Power(start, self.end, length, 0.5)
        if self.name == "linear":
            return curves.Linear(start, self.end, length)
        if self.name == "cosine":
            return curves.Cosine(start, self.end, length)
        if not (start and self.end and length):
            return curves.Constant(self.end)
        if self.name == "exponential":
            return curves.Stride(curves.Exponential(start, self.end / start), 1 / length)
        return curves.InverseSqrt(start, ((start / self.end) ** 2 - 1) / length)


# Builds another scheduler for a phase of this length, or of no end.
Nested = Callable[[int, "int | None"], tuple[Curve, Sequence[Listener]]]


@dataclass(frozen=True)
class Phase:
    """A shape or a nested schedule. Without `length` it takes the rest of the run."""

    body: Shape | Nested
    length: Fraction | int | None
    place: Place
    turns: Sequence[Turn] = ONCE


@dataclass(frozen=True)
class _Level:
    """Where a phase ended. After a plateau that is known only as the run goes, so it is read each time."""

    factor: float
    source: Curve | None = None
    step: float = 0

    def at(self, step: float) -> float:
        return self.factor if self.source is None else self.factor * self.source.at(self.step)

    def times(self, factor: float) -> _Level:
        return replace(self, factor=self.factor * factor)


@dataclass(frozen=True)
class _Continued:
    level: _Level
    shape: Shape
    length: float

    def at(self, step: float) -> float:
        return self.shape.curve(self.level.at(0), self.length).at(step)


def lay_out(
    base: float,
    phases: Sequence[Phase],
    cycles: Sequence[Turn],
    total: Fraction | int | None,
    timeline: Timeline,
    place: Place,
) -> tuple[Curve, list[Listener]]:
    """Return the curve of `phases` and its plateaus. They play once for each cycle, in `total` ticks or the run."""
    if len(cycles) * sum(len(phase.turns) for phase in phases) > MAX_PHASES:
        raise place.error(f"with their repeats, there are more than {MAX_PHASES:,} phases; use fewer repeats")
    room = timeline.ticks_left(place) if total is None else total
    lengths = _lengths(phases, cycles, room, timeline, place)
    pieces: list[curves.Piece] = []
    listeners: list[Listener] = []
    position = Fraction(0)
    stop = 0.0
    played: set[int] = set()
    for cycle in cycles:
        level = _Level(base)
        cycle_start = stop
        for phase, length in zip(phases, lengths):
            entry = level
            for turn in phase.turns:
                first = int(stop)
                if length is None:
                    stop = math.inf
                else:
                    position += length * cycle.stretch * turn.stretch
                    stop = timeline.whole_ticks(position, phase.place.at("length"))
                if isinstance(phase.body, Shape):
                    shape = _with_timescale(phase.body, first - cycle_start)
                    curve, level = _shaped(shape, entry, stop - first, phase.place if base else None)
                else:
                    curve, nested_listeners = phase.body(first, None if length is None else int(stop) - first)
                    level = _Level(1.0, curve, stop - first)
                    since = first if id(phase) in played else -math.inf
                    listeners += moved(nested_listeners, first, since=since, until=stop)
                    played.add(id(phase))
                level = level.times(turn.height)
                pieces.append(curves.Piece(first, curves.scaled(curve, cycle.height * turn.height), first))
    if stop < math.inf:
        pieces.append(curves.Piece(stop, level.times(cycles[-1].height), stop))
    return curves.chain(pieces[0].curve, *pieces), listeners


def _with_timescale(shape: Shape, ticks_before: float) -> Shape:
    """Fill in the default timescale, with which an inverse square root is that of the schedule's step."""
    is_open = shape.name == "inverse_sqrt" and shape.end is None and shape.timescale is None
    return replace(shape, timescale=max(1, ticks_before)) if is_open else shape


def _shaped(shape: Shape, entry: _Level, length: float, place: Place | None) -> tuple[Curve, _Level]:
    """Return the curve and its last level. `place` is None under a base rate of 0, where every shape is flat at 0."""
    level = entry if shape.start is None else _Level(shape.start)
    if place and shape.name in ("exponential", "inverse_sqrt") and 0 in (level.at(0), shape.end):
        raise place.error(f"the shape {shape.name} can neither start nor end at 0; set `from` and `to` above it")
    if place and shape.start is None and length and level.at(0) == shape.end == 0:
        place.warn("stays at 0, where the phase before ended; give it a `from` or a `to`", "zero-rate")
    curve = shape.curve(level.factor, length) if level.source is None else _Continued(level, shape, length)
    if shape.end is not None:
        return curve, _Level(shape.end)
    end_factor = shape.curve(1.0, length).at(length)
    return curve, level.times(end_factor)


def _lengths(
    phases: Sequence[Phase], cycles: Sequence[Turn], room: Fraction | int | None, timeline: Timeline, place: Place
) -> list[Fraction | int | None]:
    """Return the length of each phase's first round. None is for a last phase that needs no end."""
    rounds = sum(cycle.stretch for cycle in cycles)
    weights = [rounds * sum(turn.stretch for turn in phase.turns) for phase in phases]
    given = sum((phase.length or 0) * weight for phase, weight in zip(phases, weights))
    if room is not None and round(given) > round(room):
        needed = timeline.described(Fraction(given))
        available = timeline.described(Fraction(room))
        source = f", as its max_steps is {timeline.max_steps}" if timeline.max_steps else ""
        raise place.error(
            f"the phases of the schedule take {needed}, but the run has {available} for them{source}; "
            "shorten them, or lengthen the run"
        )
    lengths = [phase.length for phase in phases]
    unsized = [index for index, length in enumerate(lengths) if length is None]
    if len(unsized) > 1:
        raise phases[unsized[1]].place.error(
            f"only one phase may omit its length, and phase {unsized[0]} does; give this one a `length`"
        )
    if not unsized:
        return lengths
    index = unsized[0]
    phase = phases[index]
    is_last = index == len(phases) - 1 and len(cycles) == len(phase.turns) == 1
    has_end_rate = isinstance(phase.body, Shape) and phase.body.end is not None
    if is_last and not has_end_rate:
        return lengths
    if room is None:
        raise timeline.missing_length("a phase that takes the rest", phase.place)
    lengths[index] = max(0, room - given) / Fraction(weights[index])
    return lengths
