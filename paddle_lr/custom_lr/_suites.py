"""Schedules of Paddle's vision suites that no class of Paddle's own can state. They count updates."""

import math
from typing import Optional

from ..config.durations import Length, WarmupLength
from ..config.values import LastEpoch, Positive, Rate, Share
from ..schedules import curves
from ..schedules.adapters import Schedule, nested_argument
from ..schedules.scheduler import Scheduler, checked_arguments
from ._paddle import warn_if_rising


@checked_arguments
class WarmupOverlay(Scheduler):
    """peak * (start_factor + (1 - start_factor) * (t / warmup_steps) ** power), then `learning_rate` at t.

    `learning_rate` is a number, or a schedule whose clock runs during the warm-up. `peak` is by default its first rate.
    """

    iter_step = True

    def __init__(
        self,
        learning_rate: Schedule,
        warmup_steps: WarmupLength,
        start_factor: Share = 0.0,
        power: Positive = 1.0,
        peak: Optional[Rate] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        rest = nested_argument(self, "learning_rate", last_epoch, 0)
        peak = rest._curve.at(0) if peak is None else peak
        ramp = curves.Power(peak * start_factor, peak, warmup_steps, power)
        curve = curves.chain(ramp, curves.Piece(warmup_steps, rest._curve, 0))
        super().__init__(curve, peak, last_epoch, verbose, rest._plateaus)


@checked_arguments
class WarmupCosinePlateau(Scheduler):
    """The ramp of `WarmupOverlay`, then a cosine to `min_lr`, which holds for the last `plateau_steps`.

    Past `total_steps`, the rate of the last step before it holds.
    """

    iter_step = True

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        warmup_steps: WarmupLength = 0,
        start_factor: Share = 0.0,
        power: Positive = 1.0,
        min_lr: Rate = 0.0,
        plateau_steps: WarmupLength = 0,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        warn_if_rising(learning_rate, min_lr, "min_lr")
        decay = curves.Cosine(learning_rate, min_lr, total_steps - plateau_steps - warmup_steps)
        last = decay.at(total_steps - 1 - warmup_steps) if total_steps > warmup_steps else learning_rate
        curve = curves.chain(
            curves.Power(learning_rate * start_factor, learning_rate, warmup_steps, power),
            curves.Piece(warmup_steps, decay, warmup_steps),
            curves.Piece(max(warmup_steps, total_steps - plateau_steps), curves.Constant(last), 0),
        )
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class CosineFixmatch(Scheduler):
    """A line from 0, then learning_rate * max(0, cos(pi * num_cycles * p)), where p reaches 1 at `total_steps`."""

    iter_step = True

    def __init__(
        self,
        learning_rate: Rate,
        total_steps: Length,
        warmup_steps: WarmupLength = 0,
        num_cycles: Positive = 7 / 16,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        wave = curves.Cosine(learning_rate, -learning_rate, max(1, total_steps - warmup_steps) / num_cycles, waves=True)
        curve = curves.warm_up(0.0, learning_rate, warmup_steps, curves.NotNegative(wave))
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class TwoStepCosine(Scheduler):
    """learning_rate * (1 + cos(pi * t / T)) / 2, where T is `T_max1` until t has passed it, and then `T_max2`."""

    iter_step = True

    def __init__(
        self, learning_rate: Rate, T_max1: Length, T_max2: Length, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        second = curves.Piece(math.floor(T_max1) + 1, curves.Cosine(learning_rate, 0.0, T_max2, waves=True), 0)
        curve = curves.chain(curves.Cosine(learning_rate, 0.0, T_max1), second)
        super().__init__(curve, learning_rate, last_epoch, verbose)
