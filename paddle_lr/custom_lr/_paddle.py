"""Paddle's schedulers in closed form. `t` is the number of ticks so far."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, Literal, Optional

from paddle.optimizer import lr

from ..config.durations import Boundaries, Length, WarmupLength
from ..config.errors import argument
from ..config.values import Count, Function, LastEpoch, NonNegative, Positive, Rate, Rates, Share
from ..schedules import curves, user_curves
from ..schedules.adapters import Schedule, nested_argument
from ..schedules.plateau import Listener, Plateau, moved
from ..schedules.scheduler import Scheduler, checked_arguments


def piecewise_curve(boundaries: Sequence[float], values: Sequence[float]) -> curves.Curve:
    if len(values) != len(boundaries) + 1:
        problem = f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, but there are {len(values)}"
        raise argument("values").error(problem)
    return curves.Piecewise(tuple(boundaries), tuple(values))


@checked_arguments
class NoamDecay(Scheduler, lr.NoamDecay):
    """learning_rate / sqrt(d_model) * min(t ** -0.5, t * warmup_steps ** -1.5) (Vaswani et al., 2017).

    Args:
        d_model: The model's width.
        warmup_steps: The length of the warm-up.
        learning_rate: A factor for the whole schedule.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.NoamDecay(d_model=4, warmup_steps=4).lr_at(4)
        0.25
    """

    def __init__(
        self,
        d_model: Positive,
        warmup_steps: WarmupLength,
        learning_rate: Rate = 1.0,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        knee = max(1, warmup_steps)
        peak = learning_rate / math.sqrt(d_model * knee)
        curve = curves.warm_up(0.0 if warmup_steps else peak, peak, knee, curves.InverseSqrt(peak, 1 / knee))
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class PiecewiseDecay(Scheduler, lr.PiecewiseDecay):
    """`values[k]` once `k` boundaries are reached.

    Args:
        boundaries: The steps at which the learning rate changes, in increasing order.
        values: The learning rates: one more than there are boundaries.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.PiecewiseDecay([10], [1.0, 0.1]).lr_at(10)
        0.1
    """

    def __init__(
        self, boundaries: Boundaries, values: Rates, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(piecewise_curve(boundaries, values), values[0], last_epoch, verbose)


@checked_arguments
class NaturalExpDecay(Scheduler, lr.NaturalExpDecay):
    """learning_rate * exp(-gamma * t).

    Args:
        learning_rate: The learning rate at the start.
        gamma: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> round(custom_lr.NaturalExpDecay(1.0, gamma=0.1).lr_at(10), 4)
        0.3679
    """

    def __init__(
        self, learning_rate: Rate, gamma: NonNegative, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(curves.Exponential(learning_rate, math.exp(-gamma)), learning_rate, last_epoch, verbose)


@checked_arguments
class InverseTimeDecay(Scheduler, lr.InverseTimeDecay):
    """learning_rate / (1 + gamma * t).

    Args:
        learning_rate: The learning rate at the start.
        gamma: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.InverseTimeDecay(1.0, gamma=0.5).lr_at(6)
        0.25
    """

    def __init__(
        self, learning_rate: Rate, gamma: NonNegative, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(curves.InverseTime(learning_rate, gamma), learning_rate, last_epoch, verbose)


@checked_arguments
class PolynomialDecay(Scheduler, lr.PolynomialDecay):
    """end_lr + (learning_rate - end_lr) * (1 - t / decay_steps) ** power, then `end_lr`.

    Args:
        learning_rate: The learning rate at the start.
        decay_steps: The length of the decay.
        end_lr: The learning rate at its end. It must be written if `learning_rate` is not above the default.
        power: The exponent. 1 gives a line.
        cycle: At the end, make the decay longer by `decay_steps`, so that the learning rate jumps up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.PolynomialDecay(1.0, 10, end_lr=0, power=2).lr_at(5)
        0.25
    """

    def __init__(
        self,
        learning_rate: Rate,
        decay_steps: Length,
        end_lr: Rate = 0.0001,
        power: Positive = 1.0,
        cycle: bool = False,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(learning_rate, end_lr, "end_lr")
        decay = curves.Polynomial(learning_rate, end_lr, decay_steps, power)
        super().__init__(curves.Stretch(decay, decay_steps) if cycle else decay, learning_rate, last_epoch, verbose)


@checked_arguments
class LinearWarmup(Scheduler, lr.LinearWarmup):
    """A line from `start_lr` to `end_lr`, then `learning_rate`: a number, or a schedule from its own start.

    Args:
        learning_rate: A number or a schedule, for after the warm-up.
        warmup_steps: The length of the warm-up.
        start_lr: The learning rate at the start of the warm-up.
        end_lr: The learning rate at the end of the warm-up.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LinearWarmup(1.0, 10, start_lr=0, end_lr=1.0).lr_at(5)
        0.5
    """

    def __init__(
        self,
        learning_rate: Schedule,
        warmup_steps: WarmupLength,
        start_lr: Rate,
        end_lr: Rate,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        rest = nested_argument(self, "learning_rate", last_epoch, warmup_steps)
        curve = curves.warm_up(start_lr, end_lr, warmup_steps, rest.curve)
        super().__init__(curve, start_lr, last_epoch, verbose, moved(rest.plateaus, warmup_steps))


@checked_arguments
class ExponentialDecay(Scheduler, lr.ExponentialDecay):
    """learning_rate * gamma ** t.

    Args:
        learning_rate: The learning rate at the start.
        gamma: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.ExponentialDecay(1.0, gamma=0.5).lr_at(2)
        0.25
    """

    def __init__(self, learning_rate: Rate, gamma: Share, last_epoch: LastEpoch = -1, verbose: bool = False) -> None:
        super().__init__(curves.Exponential(learning_rate, gamma), learning_rate, last_epoch, verbose)


@checked_arguments
class MultiStepDecay(Scheduler, lr.MultiStepDecay):
    """learning_rate * gamma ** (the number of milestones reached).

    Args:
        learning_rate: The learning rate at the start.
        milestones: The steps at which the learning rate changes, in increasing order.
        gamma: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.MultiStepDecay(1.0, [10, 20], gamma=0.5).lr_at(25)
        0.25
    """

    def __init__(
        self,
        learning_rate: Rate,
        milestones: Boundaries,
        gamma: Share = 0.1,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        super().__init__(curves.step_decay(learning_rate, gamma, milestones), learning_rate, last_epoch, verbose)


@checked_arguments
class StepDecay(Scheduler, lr.StepDecay):
    """learning_rate * gamma ** floor(t / step_size).

    Args:
        learning_rate: The learning rate at the start.
        step_size: The steps between two changes.
        gamma: As in the formula.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.StepDecay(1.0, 10, gamma=0.5).lr_at(25)
        0.25
    """

    def __init__(
        self,
        learning_rate: Rate,
        step_size: Length,
        gamma: Share = 0.1,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        curve = curves.Staircase(curves.Exponential(learning_rate, gamma), step_size)
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class LambdaDecay(Scheduler, lr.LambdaDecay):
    """learning_rate * lr_lambda(t).

    Args:
        learning_rate: The learning rate at the start.
        lr_lambda: A Python function of the step.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LambdaDecay(1.0, lambda t: 1 / (1 + t)).lr_at(3)
        0.25
    """

    def __init__(
        self, learning_rate: Rate, lr_lambda: Function, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        super().__init__(user_curves.FromFunction(lr_lambda, learning_rate), learning_rate, last_epoch, verbose)


@checked_arguments
class MultiplicativeDecay(Scheduler, lr.MultiplicativeDecay):
    """learning_rate * lr_lambda(1) * ... * lr_lambda(t).

    Args:
        learning_rate: The learning rate at the start.
        lr_lambda: A Python function of the step.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.MultiplicativeDecay(1.0, lambda t: 0.5).lr_at(2)
        0.25
    """

    def __init__(
        self, learning_rate: Rate, lr_lambda: Function, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        curve = user_curves.Recurrence(learning_rate, partial(_times_factor, lr_lambda))
        super().__init__(curve, learning_rate, last_epoch, verbose)


def _times_factor(factor: Callable[[int], float], step: int, previous: float) -> float:
    return previous * factor(step)


@checked_arguments
class LinearLR(Scheduler, lr.LinearLR):
    """learning_rate times a line from `start_factor` to `end_factor` in `total_steps`.

    Args:
        learning_rate: What the factors multiply.
        total_steps: The length of the line.
        start_factor: The factor at the start.
        end_factor: The factor from `total_steps` on.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.LinearLR(1.0, 10, start_factor=0.5).lr_at(5)
        0.75
    """

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        start_factor: Share = 1.0 / 3,
        end_factor: Share = 1.0,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        curve = curves.Linear(learning_rate * start_factor, learning_rate * end_factor, total_steps)
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class ReduceOnPlateau(Scheduler, lr.ReduceOnPlateau):
    """Multiplies the learning rate by `factor` when more than `patience` metrics in a row bring no improvement.

    Args:
        learning_rate: The learning rate at the start.
        mode: Whether a better metric is lower (`min`) or higher (`max`). If it is not written, `Run` and the trainers
            take it from their metric.
        factor: The share of the learning rate that stays.
        patience: How many metrics without improvement are allowed.
        threshold: The least change that counts as an improvement.
        threshold_mode: Whether that is relative to the best metric (`rel`) or absolute (`abs`).
        cooldown: How many metrics to ignore after a change.
        min_lr: The lowest learning rate.
        epsilon: A change of the learning rate that is not above this is not made.

    Example:
        >>> from paddle_lr import custom_lr
        >>> scheduler = custom_lr.ReduceOnPlateau(1.0, factor=0.5, patience=0)
        >>> scheduler.observe(2.0)
        >>> scheduler.observe(3.0)
        >>> scheduler()
        0.5
    """

    def __init__(
        self,
        learning_rate: Rate,
        mode: Literal["min", "max"] = "min",
        factor: Share = 0.1,
        patience: Count = 10,
        threshold: NonNegative = 1e-4,
        threshold_mode: Literal["rel", "abs"] = "rel",
        cooldown: Count = 0,
        min_lr: Rate = 0,
        epsilon: NonNegative = 1e-8,
        verbose: bool = False,
    ) -> None:
        plateau = Plateau(
            learning_rate,
            factor,
            floor=min_lr,
            smallest_change=epsilon,
            maximize=mode == "max",
            threshold=threshold,
            relative=threshold_mode == "rel",
            patience=patience,
            cooldown=cooldown,
            is_direction_written="mode" not in self._unwritten,
        )
        super().__init__(plateau, learning_rate, -1, verbose, [Listener(plateau)])

    def step(self, metrics: Any = None, epoch: Optional[int] = None) -> None:  # type: ignore[override]
        """As in Paddle, the first argument is a metric. Without one, only the clock advances."""
        if metrics is not None:
            self.observe(metrics)
        Scheduler.step(self, epoch)
