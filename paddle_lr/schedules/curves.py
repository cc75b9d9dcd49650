"""Shapes and combinators: pure, picklable functions from a step to a rate. Nothing here imports Paddle.

Lengths may be fractional. Evaluation is the method `at`, which Python calls faster than `__call__`.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_LAST_STEP = 2**63


class Curve(Protocol):
    def at(self, step: float) -> float: ...


@dataclass(frozen=True)
class Constant:
    value: float

    def at(self, step: float) -> float:
        return self.value


@dataclass(frozen=True)
class Linear:
    """start + (end - start) * step / length, then `end`."""

    start: float
    end: float
    length: float

    def at(self, step: float) -> float:
        length = self.length
        if step >= length:
            return self.end
        # Two weights keep a rate near either end precise.
        return self.start * ((length - step) / length) + self.end * (step / length)


@dataclass(frozen=True)
class Polynomial:
    """end + (start - end) * (1 - step / length) ** power, then `end`."""

    start: float
    end: float
    length: float
    power: float

    def at(self, step: float) -> float:
        if step >= self.length:
            return self.end
        weight = ((self.length - step) / self.length) ** self.power
        return self.start * weight + self.end * (1 - weight)


@dataclass(frozen=True)
class Cosine:
    """end + (start - end) * (1 + cos(pi * step / length)) / 2. Past `length` it stays at `end`, unless it `waves`."""

    start: float
    end: float
    length: float
    waves: bool = False

    def at(self, step: float) -> float:
        if step >= self.length and not self.waves:
            return self.end
        weight = 0.5 + 0.5 * math.cos(math.pi * step / self.length)
        return self.start * weight + self.end * (1 - weight)


@dataclass(frozen=True)
class Exponential:
    """start * factor ** step."""

    start: float
    factor: float

    def at(self, step: float) -> float:
        return self.start * self.factor**step


@dataclass(frozen=True)
class InverseTime:
    """start / (1 + speed * step)."""

    start: float
    speed: float

    def at(self, step: float) -> float:
        return self.start / (1 + self.speed * step)


@dataclass(frozen=True)
class InverseSqrt:
    """start / sqrt(1 + speed * step)."""

    start: float
    speed: float

    def at(self, step: float) -> float:
        return self.start / math.sqrt(1 + self.speed * step)


@dataclass(frozen=True)
class Power:
    """start + (end - start) * (step / length) ** power, then `end`."""

    start: float
    end: float
    length: float
    power: float

    def at(self, step: float) -> float:
        if step >= self.length:
            return self.end
        return self.start + (self.end - self.start) * (step / self.length) ** self.power


@dataclass(frozen=True)
class Piecewise:
    """`values[k]` once `k` boundaries are reached."""

    boundaries: Sequence[float]
    values: Sequence[float]

    def at(self, step: float) -> float:
        return self.values[bisect_right(self.boundaries, step)]


@dataclass(frozen=True)
class Triangles:
    """From `low` to `high` in `up` steps and back in `down`, for ever. `height` scales the swing."""

    low: float
    high: float
    up: float
    down: float
    height: Curve = Constant(1.0)

    def at(self, step: float) -> float:
        period = self.up + self.down
        phase = step % period
        swing = phase / self.up if phase <= self.up else (period - phase) / self.down
        return self.low + (self.high - self.low) * swing * self.height.at(step)


def step_decay(start: float, factor: float, boundaries: Sequence[float]) -> Curve:
    """Return the curve start * factor ** (the number of boundaries reached)."""
    decay = Exponential(start, factor)
    return Piecewise(tuple(boundaries), tuple(map(decay.at, range(len(boundaries) + 1))))


class Piece(NamedTuple):
    """`curve` takes over at step `first`, and counts its own steps from `origin`."""

    first: float
    curve: Curve
    origin: float


@dataclass(frozen=True)
class Chain:
    """Curves one after another; see `chain`."""

    boundaries: tuple[float, ...]
    curves_and_origins: tuple[tuple[Curve, float], ...]

    def at(self, step: float) -> float:
        curve, origin = self.curves_and_origins[bisect_right(self.boundaries, step)]
        return curve.at(step - origin)


def chain(opening: Curve, *pieces: Piece) -> Curve:
    """Join `opening` and then each piece. A piece that starts no later than an earlier one replaces it."""
    kept = [Piece(0, opening, 0)]
    for piece in pieces:
        while kept and kept[-1].first >= piece.first:
            kept.pop()
        kept.append(piece)
    boundaries = tuple(piece.first for piece in kept[1:])
    curves_and_origins = tuple((piece.curve, piece.origin) for piece in kept)
    return Chain(boundaries, curves_and_origins)


def warm_up(start: float, end: float, length: float, rest: Curve) -> Curve:
    """Return a linear ramp, followed by `rest` from its own step 0."""
    return chain(Linear(start, end, length), Piece(length, rest, length))


def cosine_restarts(start: float, end: float, length: float, growth: int) -> Curve:
    """Return cosine decays one after another, each `growth` times as long as the last."""
    if growth == 1:
        return Repeat(Cosine(start, end, length), length)
    # At most 64 periods fit in any run. Listing them is exact where a logarithm would misplace a restart.
    pieces: list[Piece] = []
    first: float = 0
    while first < _LAST_STEP:
        pieces.append(Piece(first, Cosine(start, end, length), first))
        first += length
        length *= growth
    return chain(Constant(start), *pieces)


@dataclass(frozen=True)
class Repeat:
    """curve(step mod period)."""

    curve: Curve
    period: float

    def at(self, step: float) -> float:
        return self.curve.at(step % self.period)


@dataclass(frozen=True)
class Stretch:
    """In the k-th period, `curve` slowed down k times, so that each period ends where `curve` does."""

    curve: Curve
    period: float

    def at(self, step: float) -> float:
        return self.curve.at(step / (math.ceil(step / self.period) or 1))


@dataclass(frozen=True)
class Staircase:
    """curve(floor(step / width)): one step of `curve` lasts `width` steps."""

    curve: Curve
    width: float

    def at(self, step: float) -> float:
        return self.curve.at(step // self.width)


@dataclass(frozen=True)
class Stride:
    """curve(step * stride)."""

    curve: Curve
    stride: float

    def at(self, step: float) -> float:
        return self.curve.at(step * self.stride)


@dataclass(frozen=True)
class Product:
    left: Curve
    right: Curve

    def at(self, step: float) -> float:
        return self.left.at(step) * self.right.at(step)


@dataclass(frozen=True)
class NotNegative:
    curve: Curve

    def at(self, step: float) -> float:
        return max(0.0, self.curve.at(step))


@dataclass(frozen=True)
class Scaled:
    """factor * curve(step - delay), and 0 before `delay`; see `scaled`."""

    curve: Curve
    factor: float
    delay: float

    def at(self, step: float) -> float:
        return self.factor * self.curve.at(step - self.delay) if step >= self.delay else 0.0


def scaled(curve: Curve, factor: float, delay: float = 0) -> Curve:
    """Scale and delay `curve`. A scaled curve gets no further level, so any chain is read in constant time."""
    if isinstance(curve, Scaled):
        return Scaled(curve.curve, factor * curve.factor, delay + curve.delay)
    if isinstance(curve, Constant) and not delay:
        return Constant(factor * curve.value)
    return curve if factor == 1 and not delay else Scaled(curve, factor, delay)
