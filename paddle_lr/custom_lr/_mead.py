"""mead-baseline's schedulers, under the names its configs use. The base rate is `lr`, else `eta`, else 1."""

import math
from collections.abc import Sequence
from typing import Optional

from ..config.durations import Boundaries, Length, WarmupLength
from ..config.errors import argument
from ..config.values import LastEpoch, NonNegative, Positive, Rate, Rates, Share
from ..schedules import curves
from ..schedules.adapters import Schedule, nested_argument
from ..schedules.plateau import moved
from ..schedules.scheduler import Scheduler, checked_arguments
from ._paddle import piecewise_curve


class _CountsUpdates(Scheduler):
    iter_step = True


def _base_rate(lr: Optional[float], eta: Optional[float]) -> float:
    if lr is not None and eta not in (None, lr):
        argument("eta").warn("has no effect beside lr", "no-effect")
    return next(rate for rate in (lr, eta, 1.0) if rate is not None)


def _steps_after(boundaries: Sequence[float]) -> list[int]:
    """In mead a boundary step keeps the old rate."""
    return [math.floor(boundary) + 1 for boundary in boundaries]


@checked_arguments
class default(_CountsUpdates):
    """The base rate throughout."""

    def __init__(
        self,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        super().__init__(curves.Constant(base), base, last_epoch, verbose)


@checked_arguments
class warmup_linear(_CountsUpdates):
    """lr * min(1, t / warmup_steps)."""

    def __init__(
        self,
        warmup_steps: WarmupLength = 16000,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        super().__init__(curves.Linear(0.0, base, warmup_steps), base, last_epoch, verbose)


@checked_arguments
class clr(_CountsUpdates):
    """Triangles from `lr` to `max_lr` and back, `decay_steps` each way."""

    def __init__(
        self,
        max_lr: Rate = 0.01,
        decay_steps: Length = 1000,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        super().__init__(curves.Triangles(base, max_lr, decay_steps, decay_steps), base, last_epoch, verbose)


@checked_arguments
class sgdr(_CountsUpdates):
    """Cosine decays to 0. The first takes `first_decay_steps`, and each later one twice the last."""

    def __init__(
        self,
        first_decay_steps: Length = 1000,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        super().__init__(curves.cosine_restarts(base, 0.0, first_decay_steps, 2), base, last_epoch, verbose)


@checked_arguments
class piecewise(_CountsUpdates):
    """`values[k]` once `k` boundaries are passed."""

    def __init__(
        self, boundaries: Boundaries, values: Rates, *, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(piecewise_curve(_steps_after(boundaries), values), values[0], last_epoch, verbose)


@checked_arguments
class zaremba(_CountsUpdates):
    """lr / decay_rate ** (the number of boundaries passed)."""

    def __init__(
        self,
        boundaries: Optional[Boundaries] = None,
        decay_rate: Optional[Positive] = None,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        if (boundaries is None) != (decay_rate is None):
            missing = "boundaries" if boundaries is None else "decay_rate"
            raise argument(missing).error("this key is missing; boundaries and decay_rate go together")
        base = _base_rate(lr, eta)
        curve = curves.step_decay(base, 1 / (decay_rate or 1), _steps_after(boundaries or []))
        super().__init__(curve, base, last_epoch, verbose)


@checked_arguments
class cosine(_CountsUpdates):
    """A cosine from `lr` to `lr * alpha` in `decay_steps`, where it stays."""

    def __init__(
        self,
        decay_steps: Length = 1000,
        alpha: Share = 0.0,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        super().__init__(curves.Cosine(base, base * alpha, decay_steps), base, last_epoch, verbose)


def _per_period(curve: curves.Curve, period: float, staircase: bool) -> curves.Curve:
    return curves.Staircase(curve, period) if staircase else curves.Stride(curve, 1 / period)


@checked_arguments
class invtime(_CountsUpdates):
    """lr / (1 + decay_rate * t / decay_steps). With `staircase`, t / decay_steps is rounded down."""

    def __init__(
        self,
        decay_steps: Length = 16000,
        decay_rate: NonNegative = 0.05,
        staircase: bool = False,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        curve = _per_period(curves.InverseTime(base, decay_rate), decay_steps, staircase)
        super().__init__(curve, base, last_epoch, verbose)


@checked_arguments
class exponential(_CountsUpdates):
    """lr * decay_rate ** (t / decay_steps). With `staircase`, t / decay_steps is rounded down."""

    def __init__(
        self,
        decay_steps: Length = 16000,
        decay_rate: Share = 0.5,
        staircase: bool = False,
        *,
        lr: Optional[Rate] = None,
        eta: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        base = _base_rate(lr, eta)
        curve = _per_period(curves.Exponential(base, decay_rate), decay_steps, staircase)
        super().__init__(curve, base, last_epoch, verbose)


@checked_arguments
class composite(_CountsUpdates):
    """`warm` for its `warmup_steps`, then `rest` from its own start."""

    def __init__(self, warm: Schedule, rest: Schedule, *, last_epoch: LastEpoch = -1, verbose: bool = False) -> None:
        first = nested_argument(self, "warm", last_epoch, 0)
        length = getattr(first, "warmup_steps", None)
        if length is None:
            raise argument("warm").error("must be a schedule with warmup_steps on this one's clock, like warmup_linear")
        second = nested_argument(self, "rest", last_epoch, length)
        curve = curves.chain(first._curve, curves.Piece(length, second._curve, length))
        plateaus = [*first._plateaus, *moved(second._plateaus, length)]
        super().__init__(curve, second.base_lr, last_epoch, verbose, plateaus)
