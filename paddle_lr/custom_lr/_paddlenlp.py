"""The warm-up schedulers of PaddleNLP and its prompt-tuning scripts. They count updates and warm up from 0."""

import math
from typing import Optional

from ..config.durations import Length, WarmupLength
from ..config.errors import argument
from ..config.values import LastEpoch, Positive, Rate, exact
from ..schedules import curves
from ..schedules.scheduler import Scheduler, checked_arguments
from ._paddle import LambdaDecay


def _warn_of_odd_warmup(key: str, steps: float, total_steps: Optional[float]) -> None:
    if 0 < steps < 1:
        argument(key).warn(
            f"counts steps, so {steps} is less than one step and not a share of the run; "
            "write a percentage, such as 10%",
            "units",
        )
    elif total_steps is not None and steps >= total_steps:
        argument(key).warn(
            f"a warm-up of {steps} steps leaves nothing of the run's {total_steps}; shorten the warm-up", "long-warmup"
        )


def _warmup_steps(warmup: float, total_steps: Optional[float]) -> int:
    """Return the warm-up in steps. An int counts steps, and a float is a share of `total_steps`."""
    if not isinstance(warmup, float):
        steps: int = warmup
    elif warmup > 1:
        raise argument("warmup").error(f"the float {warmup} is a share of total_steps; write an integer to count steps")
    elif total_steps is None:
        raise argument("total_steps").error("this key is missing; a float warmup is a share of it")
    else:
        steps = math.floor(exact(warmup) * exact(total_steps))
    _warn_of_odd_warmup("warmup", steps, total_steps)
    return steps


def _up_and_down(warmup_steps: float, max_steps: float) -> curves.Curve:
    span = max(1, max_steps - warmup_steps)
    decay = curves.Piece(warmup_steps, curves.Linear(1.0, 0.0, span), max_steps - span)
    return curves.chain(curves.Linear(0.0, 1.0, max(1, warmup_steps)), decay)


@checked_arguments
class LinearSchedulerWarmup(LambdaDecay):
    """A line from 0 to `learning_rate` at `warmup_steps`, and another back to 0 at `max_steps`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup_steps: The length of the warm-up.
        max_steps: The length of the schedule, with the warm-up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LinearSchedulerWarmup(1.0, 10, 110).lr_at(60)
        0.5
    """

    iter_step = True

    def __init__(
        self,
        learning_rate: Rate,
        warmup_steps: WarmupLength,
        max_steps: WarmupLength,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        _warn_of_odd_warmup("warmup_steps", warmup_steps, max_steps)
        super().__init__(learning_rate, _up_and_down(warmup_steps, max_steps).at, last_epoch, verbose)


@checked_arguments
class LinearDecayWithWarmup(LambdaDecay):
    """A warm-up, then a line to 0 at `total_steps`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the schedule, with the warm-up.
        warmup: A whole number of steps, or a float that is a share of `total_steps`, rounded down.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LinearDecayWithWarmup(1.0, 100, warmup=0.1).lr_at(5)
        0.5
    """

    iter_step = True

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        warmup: WarmupLength,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        factor = _up_and_down(_warmup_steps(warmup, total_steps), total_steps)
        super().__init__(learning_rate, factor.at, last_epoch, verbose)


class _WarmupThen(Scheduler):
    iter_step = True

    def __init__(self, peak: float, warmup_steps: int, rest: curves.Curve, last_epoch: int, verbose: bool) -> None:
        super().__init__(curves.warm_up(0.0, peak, warmup_steps, rest), peak, last_epoch, verbose)


@checked_arguments
class ConstScheduleWithWarmup(_WarmupThen):
    """A warm-up, then `learning_rate`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        warmup: A whole number of steps, or a float that is a share of `total_steps`, rounded down.
        total_steps: Needed only if `warmup` is a float.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.ConstScheduleWithWarmup(1.0, warmup=10).lr_at(5)
        0.5
    """

    def __init__(
        self,
        learning_rate: Rate,
        warmup: WarmupLength,
        total_steps: Optional[Length] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        rest = curves.Constant(learning_rate)
        super().__init__(learning_rate, _warmup_steps(warmup, total_steps), rest, last_epoch, verbose)


@checked_arguments
class CosineDecayWithWarmup(_WarmupThen):
    """A warm-up, then `num_cycles` cosine waves. Write `num_cycles: 0.5` for the usual decay to 0.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the schedule, with the warm-up.
        warmup: A whole number of steps, or a float that is a share of `total_steps`, rounded down.
        with_hard_restarts: Make `num_cycles` decays that each start at the peak, and then stay at 0.
        num_cycles: By default 1, which falls to 0 and rises again. With hard restarts, by default 0.5.
        min_lr: Takes the place of 0 after the warm-up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CosineDecayWithWarmup(1.0, 110, warmup=10, num_cycles=0.5).lr_at(60)
        0.5
    """

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        warmup: WarmupLength,
        with_hard_restarts: bool = False,
        num_cycles: Optional[Positive] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
        min_lr: Rate = 0.0,
    ) -> None:
        self._check_end_rate(learning_rate, min_lr, "min_lr")
        warmup_steps = _warmup_steps(warmup, total_steps)
        span = max(1, total_steps - warmup_steps)
        rest: curves.Curve
        if with_hard_restarts:
            # On a clock this much finer every restart is at a whole tick, where rounding cannot make it late.
            cycles = exact(num_cycles or 0.5)
            restarts = curves.cosine_restarts(learning_rate, min_lr, span * cycles.denominator, 1)
            rest = curves.chain(
                curves.Stride(restarts, cycles.numerator), curves.Piece(span, curves.Constant(min_lr), 0)
            )
        else:
            rest = curves.Cosine(learning_rate, min_lr, span / (2 * (num_cycles or 1)), waves=True)
        super().__init__(learning_rate, warmup_steps, rest, last_epoch, verbose)


@checked_arguments
class PolyDecayWithWarmup(_WarmupThen):
    """A warm-up, then a polynomial to `lr_end` at `total_steps`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the schedule, with the warm-up.
        warmup: A whole number of steps, or a float that is a share of `total_steps`, rounded down.
        lr_end: The learning rate at the end of the decay.
        power: The exponent. 1 gives a line.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.PolyDecayWithWarmup(1.0, 110, warmup=10, lr_end=0, power=2).lr_at(60)
        0.25
    """

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        warmup: WarmupLength,
        lr_end: Rate = 1e-7,
        power: Positive = 1.0,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(learning_rate, lr_end, "lr_end")
        warmup_steps = _warmup_steps(warmup, total_steps)
        rest = curves.Polynomial(learning_rate, lr_end, total_steps - warmup_steps, power)
        super().__init__(learning_rate, warmup_steps, rest, last_epoch, verbose)


@checked_arguments
class _Annealing(Scheduler):
    iter_step = True
    _shape: type

    def __init__(
        self,
        max_lr: Rate,
        min_lr: Rate,
        warmup_step: WarmupLength,
        decay_step: Length,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(max_lr, min_lr, "min_lr")
        _warn_of_odd_warmup("warmup_step", warmup_step, decay_step)
        decay = self._shape(max_lr, min_lr, decay_step - warmup_step)
        # The step at warmup_step is at max_lr even when no decay follows it.
        rest = curves.Piece(math.floor(warmup_step) + 1, decay, warmup_step)
        super().__init__(curves.chain(curves.Linear(0.0, max_lr, warmup_step), rest), max_lr, last_epoch, verbose)


class CosineAnnealingWithWarmupDecay(_Annealing):
    """A warm-up to `max_lr`, then a cosine to `min_lr` at `decay_step`, which includes the warm-up.

    Args:
        max_lr: The learning rate at the end of the warm-up.
        min_lr: The learning rate at the end of the decay.
        warmup_step: The length of the warm-up.
        decay_step: The length of the schedule, with the warm-up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CosineAnnealingWithWarmupDecay(1.0, 0.5, warmup_step=10, decay_step=110).lr_at(60)
        0.75
    """

    _shape = curves.Cosine


class LinearAnnealingWithWarmupDecay(_Annealing):
    """A warm-up to `max_lr`, then a line to `min_lr` at `decay_step`, which includes the warm-up.

    Args:
        max_lr: The learning rate at the end of the warm-up.
        min_lr: The learning rate at the end of the decay.
        warmup_step: The length of the warm-up.
        decay_step: The length of the schedule, with the warm-up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LinearAnnealingWithWarmupDecay(1.0, 0.5, warmup_step=10, decay_step=110).lr_at(60)
        0.75
    """

    _shape = curves.Linear
