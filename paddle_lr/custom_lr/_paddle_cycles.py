"""Paddle's schedulers that rise again, in closed form. `t` is the number of ticks so far."""

import math
from typing import Literal, Optional

from paddle.optimizer import lr

from ..config.durations import Length
from ..config.errors import argument
from ..config.values import Function, LastEpoch, Positive, PositiveCount, Rate, Share, exact
from ..schedules import curves, user_curves
from ..schedules.scheduler import Scheduler, checked_arguments


@checked_arguments
class CosineAnnealingDecay(Scheduler, lr.CosineAnnealingDecay):
    """eta_min + (learning_rate - eta_min) * (1 + cos(pi * t / T_max)) / 2, which rises again past `T_max`.

    Args:
        learning_rate: The learning rate at the start.
        T_max: The length of the decay.
        eta_min: The lowest learning rate.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CosineAnnealingDecay(1.0, T_max=10).lr_at(5)
        0.5
    """

    def __init__(
        self, learning_rate: Rate, T_max: Length, eta_min: Rate = 0, last_epoch: LastEpoch = -1, verbose: bool = False
    ) -> None:
        self._check_end_rate(learning_rate, eta_min, "eta_min")
        super().__init__(curves.Cosine(learning_rate, eta_min, T_max, waves=True), learning_rate, last_epoch, verbose)


@checked_arguments
class CosineAnnealingWarmRestarts(Scheduler, lr.CosineAnnealingWarmRestarts):
    """Cosine decays to `eta_min`, each `T_mult` times as long as the one before (Loshchilov and Hutter, 2017).

    Args:
        learning_rate: The learning rate at the start.
        T_0: The length of the first decay.
        T_mult: A whole number.
        eta_min: The lowest learning rate.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CosineAnnealingWarmRestarts(1.0, T_0=10).lr_at(15)
        0.5
    """

    _takes_fractional_epochs = True

    def __init__(
        self,
        learning_rate: Rate,
        T_0: Length,
        T_mult: PositiveCount = 1,
        eta_min: Rate = 0,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._check_end_rate(learning_rate, eta_min, "eta_min")
        curve = curves.cosine_restarts(learning_rate, eta_min, T_0, T_mult)
        super().__init__(curve, learning_rate, last_epoch, verbose)


@checked_arguments
class OneCycleLR(Scheduler, lr.OneCycleLR):
    """One rise to `max_learning_rate`, and one fall to `end_learning_rate` (Smith and Topin, 2019).

    Args:
        max_learning_rate: The peak.
        total_steps: The length of the rise and the fall together.
        divide_factor: The start is the peak divided by this.
        end_learning_rate: The learning rate at the end. It must be written if the peak is not above the default.
        phase_pct: The share of `total_steps` that the rise takes.
        anneal_strategy: The shape of the rise and the fall.
        three_phase: First fall back to the start, as fast as the rise.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.OneCycleLR(1.0, 100).lr_at(29)
        1.0
    """

    def __init__(
        self,
        max_learning_rate: Rate,
        total_steps: Length,
        divide_factor: Positive = 25.0,
        end_learning_rate: Rate = 0.0001,
        phase_pct: Share = 0.3,
        anneal_strategy: Literal["cos", "linear"] = "cos",
        three_phase: bool = False,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        if three_phase and phase_pct >= 0.5:
            raise argument("phase_pct").error(f"must be below 0.5 with three_phase, got {phase_pct}")
        self._check_end_rate(max_learning_rate, end_learning_rate, "end_learning_rate")
        initial = max_learning_rate / divide_factor
        peak = float(exact(phase_pct) * exact(total_steps) - 1)
        corners = [(0.0, initial), (peak, max_learning_rate), (total_steps - 1, end_learning_rate)]
        if three_phase:
            corners.insert(2, (2 * peak, initial))
        shape = curves.Cosine if anneal_strategy == "cos" else curves.Linear
        pieces = []
        for (first, start), (last, end) in zip(corners, corners[1:]):
            pieces.append(curves.Piece(math.floor(first) + 1, shape(start, end, last - first), first))
        rise, *falls = pieces
        super().__init__(curves.chain(rise.curve, *falls), initial, last_epoch, verbose)


@checked_arguments
class CyclicLR(Scheduler, lr.CyclicLR):
    """Triangles between two learning rates (Smith, 2017).

    Args:
        base_learning_rate: The bottom of each triangle.
        max_learning_rate: The top of the first.
        step_size_up: The length of a rise.
        step_size_down: The length of a fall. By default, that of a rise.
        mode: `triangular2` halves each next height, and `exp_range` multiplies it by `exp_gamma ** t`.
        exp_gamma: For `exp_range`.
        scale_fn: A Python function that gives the factor of the height, in place of `mode`.
        scale_mode: Whether that function gets the number of the cycle, or of the step.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CyclicLR(0.0, 1.0, step_size_up=10).lr_at(15)
        0.5
    """

    def __init__(
        self,
        base_learning_rate: Rate,
        max_learning_rate: Rate,
        step_size_up: Length,
        step_size_down: Optional[Length] = None,
        mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
        exp_gamma: Share = 1.0,
        scale_fn: Optional[Function] = None,
        scale_mode: Literal["cycle", "iterations"] = "cycle",
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        down = step_size_down or step_size_up
        height: curves.Curve
        if scale_fn is not None and scale_mode == "cycle":
            height = curves.Staircase(user_curves.FromFunction(scale_fn, offset=1), step_size_up + down)
        elif scale_fn is not None:
            height = user_curves.FromFunction(scale_fn)
        elif mode == "triangular2":
            height = curves.Staircase(curves.Exponential(1.0, 0.5), step_size_up + down)
        elif mode == "exp_range":
            height = curves.Exponential(1.0, exp_gamma)
        else:
            height = curves.Constant(1.0)
        if scale_fn is not None and mode != "triangular":
            argument("mode").warn("has no effect beside scale_fn; keep one of them", "no-effect")
        if scale_fn is None and scale_mode == "iterations" and mode != "exp_range":
            argument("scale_mode").warn("has no effect without scale_fn; remove it", "no-effect")
        if exp_gamma != 1 and mode != "exp_range":
            argument("exp_gamma").warn("has no effect unless mode is exp_range; remove it", "no-effect")
        curve = curves.Triangles(base_learning_rate, max_learning_rate, step_size_up, down, height)
        super().__init__(curve, base_learning_rate, last_epoch, verbose)
