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
        argument("eta").warn("has no effect beside lr; keep one of them", "no-effect")
    if lr is not None:
        return lr
    return 1.0 if eta is None else eta


def _steps_after(boundaries: Sequence[float]) -> list[int]:
    """Return the first step after each boundary. In mead a boundary step keeps the old rate."""
    return [math.floor(boundary) + 1 for boundary in boundaries]


@checked_arguments
class default(_CountsUpdates):
    """The base learning rate throughout.

    Args:
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.default(lr=0.5).lr_at(9)
        0.5
    """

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
    """lr * min(1, t / warmup_steps).

    Args:
        warmup_steps: The length of the warm-up.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.warmup_linear(10, lr=1.0).lr_at(5)
        0.5
    """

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
    """Triangles from `lr` to `max_lr` and back, `decay_steps` each way.

    Args:
        max_lr: The highest learning rate.
        decay_steps: The length of half a triangle.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.clr(1.0, 10, lr=0.0).lr_at(15)
        0.5
    """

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
    """Cosine decays to 0, each twice as long as the one before (Loshchilov and Hutter, 2017).

    Args:
        first_decay_steps: The length of the first decay.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.sgdr(10, lr=1.0).lr_at(10)
        1.0
    """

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
    """`values[k]` once `k` boundaries are passed. A boundary step still has the old value.

    Args:
        boundaries: The steps at which the learning rate changes, in increasing order.
        values: The learning rates: one more than there are boundaries.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.piecewise([10], [1.0, 0.1]).lr_at(11)
        0.1
    """

    def __init__(
        self, boundaries: Boundaries, values: Rates, *, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(piecewise_curve(_steps_after(boundaries), values), values[0], last_epoch, verbose)


@checked_arguments
class zaremba(_CountsUpdates):
    """lr / decay_rate ** (the number of boundaries passed).

    Args:
        boundaries: The steps at which the learning rate changes, in increasing order.
        decay_rate: As in the formula.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.zaremba([10, 20], 2, lr=1.0).lr_at(25)
        0.25
    """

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
    """A cosine from `lr` to `lr * alpha` in `decay_steps`, where it stays.

    Args:
        decay_steps: The length of the decay.
        alpha: The share of `lr` at the end.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.cosine(10, 0.25, lr=1.0).lr_at(99)
        0.25
    """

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
    """lr / (1 + decay_rate * t / decay_steps). With `staircase`, t / decay_steps is rounded down.

    Args:
        decay_steps: As in the formula.
        decay_rate: As in the formula.
        staircase: Change the learning rate only every `decay_steps`.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.invtime(10, 1.0, lr=1.0).lr_at(30)
        0.25
    """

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
    """lr * decay_rate ** (t / decay_steps). With `staircase`, t / decay_steps is rounded down.

    Args:
        decay_steps: As in the formula.
        decay_rate: As in the formula.
        staircase: Change the learning rate only every `decay_steps`.
        lr: The base learning rate. By default `eta`, or else 1.
        eta: Another name for `lr`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.exponential(8, 0.5, lr=1.0).lr_at(16)
        0.25
    """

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
    """`warm` for its `warmup_steps`, then `rest` from its own start.

    Args:
        warm: A schedule that has `warmup_steps`.
        rest: The schedule after it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.composite(custom_lr.warmup_linear(10), custom_lr.default(lr=0.25)).lr_at(10)
        0.25
    """

    def __init__(self, warm: Schedule, rest: Schedule, *, last_epoch: LastEpoch = -1, verbose: bool = False) -> None:
        first = nested_argument(self, "warm", last_epoch, 0)
        length = getattr(first, "warmup_steps", None)
        if length is None:
            raise argument("warm").error(
                "must be a schedule with warmup_steps and the same iter_step as this one, like warmup_linear"
            )
        second = nested_argument(self, "rest", last_epoch, length)
        curve = curves.chain(first.curve, curves.Piece(length, second.curve, length))
        plateaus = [*first.plateaus, *moved(second.plateaus, length)]
        super().__init__(curve, second.base_lr, last_epoch, verbose, plateaus)
