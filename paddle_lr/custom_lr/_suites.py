"""Schedules of Paddle's vision suites that no class of Paddle's own can state. They count updates."""

import math
from typing import Optional

from ..config.durations import Epochs, Length, WarmupLength
from ..config.values import LastEpoch, Positive, PositiveCount, Rate, Share
from ..schedules import curves
from ..schedules.adapters import Schedule, nested_argument
from ..schedules.scheduler import Scheduler, checked_arguments


@checked_arguments
class WarmupOverlay(Scheduler):
    """peak * (start_factor + (1 - start_factor) * (t / warmup_steps) ** power), then `learning_rate` at t.

    Args:
        learning_rate: A number, or a schedule. It counts the steps of the warm-up too.
        warmup_steps: The length of the warm-up.
        start_factor: The share of the peak at which the warm-up starts.
        power: The exponent. 1 gives a line.
        peak: By default, the first value of `learning_rate`.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.WarmupOverlay(custom_lr.StepDecay(1.0, 20, gamma=0.5), warmup_steps=10).lr_at(20)
        0.5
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
        peak = rest.curve.at(0) if peak is None else peak
        ramp = curves.Power(peak * start_factor, peak, warmup_steps, power)
        curve = curves.chain(ramp, curves.Piece(warmup_steps, rest.curve, 0))
        super().__init__(curve, peak, last_epoch, verbose, rest.plateaus)


@checked_arguments
class WarmupCosinePlateau(Scheduler):
    """The warm-up of `WarmupOverlay`, then a cosine to `min_lr`, where it stays for the last `plateau_steps`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the whole schedule. Its last learning rate stays after that.
        warmup_steps: The length of the warm-up.
        start_factor: The share of the peak at which the warm-up starts.
        power: The exponent of the warm-up.
        min_lr: The learning rate at the end of the decay.
        plateau_steps: The length of the flat end.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.WarmupCosinePlateau(1.0, 100, min_lr=0.5, plateau_steps=20).lr_at(90)
        0.5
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
        self._check_end_rate(learning_rate, min_lr, "min_lr")
        decay = curves.Cosine(learning_rate, min_lr, total_steps - plateau_steps - warmup_steps)
        last = decay.at(total_steps - 1 - warmup_steps) if total_steps > warmup_steps else learning_rate
        curve = curves.chain(
            curves.Power(learning_rate * start_factor, learning_rate, warmup_steps, power),
            curves.Piece(warmup_steps, decay, warmup_steps),
            curves.Piece(max(warmup_steps, total_steps - plateau_steps), curves.Constant(last), 0),
        )
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class YOLOv5LRDecay(Scheduler):
    """The warm-up of `WarmupOverlay`, then learning_rate * ((1 - e / max_epochs) * (1 - min_lr_ratio) + min_lr_ratio).

    As in PaddleYOLO, e is the number of finished epochs less one, except that 2 becomes 3. The learning rate of the
    last epoch stays.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        max_epochs: The length of the schedule in epochs, with the warm-up.
        min_lr_ratio: As in the formula.
        warmup_steps: The length of the warm-up.
        start_factor: The share of the peak at which the warm-up starts.
        power: The exponent of the warm-up.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.YOLOv5LRDecay(1.0, max_epochs=8, min_lr_ratio=0, num_iters=10).lr_at(55)
        0.5
    """

    iter_step = True

    def __init__(
        self,
        learning_rate: Rate,
        max_epochs: Epochs,
        min_lr_ratio: Share = 0.01,
        warmup_steps: WarmupLength = 0,
        start_factor: Share = 0.0,
        power: Positive = 1.0,
        num_iters: Optional[PositiveCount] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self.num_iters = num_iters
        floor = learning_rate * min_lr_ratio
        epochs = float(max_epochs)
        line = curves.Linear(learning_rate + (learning_rate - floor) / epochs, floor, epochs + 1)
        levels = [curves.Piece(3, curves.Constant(line.at(4)), 0), curves.Piece(4, line, 0)]
        last = curves.Constant(curves.chain(line, *levels).at(math.ceil(epochs) - 1))
        stairs = curves.Staircase(curves.chain(line, *levels, curves.Piece(epochs, last, 0)), num_iters or 1)
        ramp = curves.Power(learning_rate * start_factor, learning_rate, warmup_steps, power)
        curve = curves.chain(ramp, curves.Piece(math.floor(warmup_steps) + 1, stairs, 0))
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class CosineFixmatch(Scheduler):
    """A line from 0, then learning_rate * max(0, cos(pi * num_cycles * p)), where p reaches 1 at `total_steps`.

    Args:
        learning_rate: The learning rate at the end of the warm-up.
        total_steps: The length of the schedule, with the warm-up.
        warmup_steps: The length of the warm-up.
        num_cycles: As in the formula. The default is that of FixMatch (Sohn et al., 2020).

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CosineFixmatch(1.0, 110, warmup_steps=10).lr_at(5)
        0.5
    """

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
    """learning_rate * (1 + cos(pi * t / T)) / 2, where T is `T_max1` until t has passed it, and then `T_max2`.

    Args:
        learning_rate: The learning rate at the start.
        T_max1: The length of the first cosine.
        T_max2: The length of the second, counted from step 0.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.TwoStepCosine(1.0, 10, 40).lr_at(20)
        0.5
    """

    iter_step = True

    def __init__(
        self, learning_rate: Rate, T_max1: Length, T_max2: Length, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        second = curves.Piece(math.floor(T_max1) + 1, curves.Cosine(learning_rate, 0.0, T_max2, waves=True), 0)
        curve = curves.chain(curves.Cosine(learning_rate, 0.0, T_max1), second)
        super().__init__(curve, learning_rate, last_epoch, verbose)
