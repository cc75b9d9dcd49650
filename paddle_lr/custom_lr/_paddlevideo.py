"""PaddleVideo's schedulers. Their lengths count epochs, and an epoch is `num_iters` ticks, or one without it."""

from typing import Optional

from ..config.durations import Boundaries, EpochBoundaries, Epochs, WarmupEpochs
from ..config.errors import argument
from ..config.values import LastEpoch, NonNegative, PositiveCount, Rate, Rates, Share, exact
from ..schedules import curves
from ..schedules.scheduler import Scheduler, checked_arguments
from ._paddle import PiecewiseDecay, piecewise_curve


class _CountsEpochs(Scheduler):
    def _set_clock(self, num_iters: Optional[int]) -> None:
        self.num_iters = num_iters
        self.iter_step = num_iters is not None

    def _ticks(self, epochs: float) -> float:
        return float(exact(epochs) * (self.num_iters or 1))


def _ramp_onto(curve: curves.Curve, start: float, length: float) -> curves.Curve:
    """Return a line from `start` that meets `curve` at `length`. The curve's clock runs during the ramp."""
    return curves.chain(curves.Linear(start, curve.at(length), length), curves.Piece(length, curve, 0))


@checked_arguments
class CustomWarmupCosineDecay(_CountsEpochs):
    """A cosine from `cosine_base_lr` to 0 at `max_epoch`, joined by a line from `warmup_start_lr`.

    Args:
        warmup_start_lr: The learning rate at the start of the warm-up.
        warmup_epochs: The length of the warm-up, in epochs.
        cosine_base_lr: The top of the cosine, at epoch 0.
        max_epoch: The length of the cosine, in epochs.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CustomWarmupCosineDecay(0.0, 2, 1.0, max_epoch=10, num_iters=10).lr_at(50)
        0.5
    """

    def __init__(
        self,
        warmup_start_lr: Rate,
        warmup_epochs: WarmupEpochs,
        cosine_base_lr: Rate,
        max_epoch: Epochs,
        num_iters: Optional[PositiveCount] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._set_clock(num_iters)
        decay = curves.Cosine(cosine_base_lr, 0.0, self._ticks(max_epoch), waves=True)
        curve = _ramp_onto(decay, warmup_start_lr, self._ticks(warmup_epochs))
        super().__init__(curve, cosine_base_lr, last_epoch, verbose)


@checked_arguments
class CustomWarmupPiecewiseDecay(_CountsEpochs):
    """`step_base_lr * lrs[k]` from epoch `steps[k]`, joined by a line from `warmup_start_lr`.

    Args:
        warmup_start_lr: The learning rate at the start of the warm-up.
        warmup_epochs: The length of the warm-up, in epochs.
        step_base_lr: What `lrs` multiply.
        lrs: A factor for each of `steps`.
        gamma: Not used, as in PaddleVideo.
        steps: The first epoch of each factor, starting with 0. It is required.
        max_epoch: Only checks `steps`.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CustomWarmupPiecewiseDecay(0.0, 2, 1.0, [1, 0.5], steps=[0, 5], num_iters=10).lr_at(50)
        0.5
    """

    def __init__(
        self,
        warmup_start_lr: Rate,
        warmup_epochs: WarmupEpochs,
        step_base_lr: Rate,
        lrs: Rates,
        gamma: Optional[NonNegative] = None,
        steps: Optional[EpochBoundaries] = None,
        max_epoch: Optional[Epochs] = None,
        num_iters: Optional[PositiveCount] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        # `steps` has a default only because it follows `gamma`, which users must be able to leave out.
        if not steps or steps[0] != 0:
            raise argument("steps").error("must list the first epoch of each of lrs, starting with 0")
        if len(lrs) < len(steps):
            raise argument("lrs").error(f"{len(steps)} steps need {len(steps)} lrs, but there are {len(lrs)}")
        if len(lrs) > len(steps):
            argument("lrs").warn(
                f"only the first {len(steps)} are used, one for each of steps; remove the others", "extra-values"
            )
        if gamma is not None:
            argument("gamma").warn("has no effect; lrs holds the factors, so remove it", "no-effect")
        if max_epoch is not None and steps[-1] >= max_epoch:
            argument("steps").warn(
                f"epoch {steps[-1]} is not reached before max_epoch, {max_epoch}; move it earlier, or remove it",
                "late-boundary",
            )
        self._set_clock(num_iters)
        boundaries = tuple(map(self._ticks, steps[1:]))
        rates = tuple(step_base_lr * factor for factor in lrs)
        decay = curves.Piecewise(boundaries, rates)
        # PaddleVideo's first tick is at warmup_start_lr even without a warm-up.
        curve = _ramp_onto(decay, warmup_start_lr, self._ticks(warmup_epochs) or 1)
        super().__init__(curve, step_base_lr, last_epoch, verbose)


@checked_arguments
class CustomPiecewiseDecay(PiecewiseDecay, _CountsEpochs):
    """`PiecewiseDecay` for `iter_step: true`. Unlike the rest of its family, its boundaries count updates.

    Args:
        boundaries: The steps at which the learning rate changes, in increasing order.
        values: The learning rates: one more than there are boundaries.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CustomPiecewiseDecay([10], [1.0, 0.1], num_iters=5).lr_at(10)
        0.1
    """

    def __init__(
        self,
        boundaries: Boundaries,
        values: Rates,
        num_iters: Optional[PositiveCount] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        Scheduler.__init__(self, piecewise_curve(boundaries, values), values[0], last_epoch, verbose)
        if num_iters is None:
            argument("boundaries").warn(
                "count epochs here; set iter_step: true to count updates as PaddleVideo does", "units"
            )
        self._set_clock(num_iters)


@checked_arguments
class CustomWarmupCosineStepDecay(_CountsEpochs):
    """A cosine of the whole epoch, times a line from `warmup_ratio` to 1 over `warmup_iters` *epochs*.

    Args:
        warmup_iters: The length of the warm-up, in epochs despite its name.
        warmup_ratio: The factor at the start of the warm-up.
        min_lr: The learning rate at the end of the decay.
        base_lr: The top of the cosine.
        max_epoch: The length of the cosine, in epochs.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CustomWarmupCosineStepDecay(2, base_lr=1.0, max_epoch=10, num_iters=10).lr_at(55)
        0.5
    """

    def __init__(
        self,
        warmup_iters: WarmupEpochs,
        warmup_ratio: Share = 0.1,
        min_lr: Rate = 0,
        base_lr: Rate = 3e-5,
        max_epoch: Epochs = 30,
        last_epoch: LastEpoch = -1,
        num_iters: Optional[PositiveCount] = None,
        verbose: bool = False,
    ) -> None:
        self._set_clock(num_iters)
        decay = curves.Staircase(curves.Cosine(base_lr, min_lr, float(max_epoch), waves=True), num_iters or 1)
        curve = curves.Product(decay, curves.Linear(warmup_ratio, 1.0, self._ticks(warmup_iters)))
        super().__init__(curve, base_lr, last_epoch, verbose)


@checked_arguments
class CustomWarmupAdjustDecay(_CountsEpochs):
    """`step_base_lr * (epoch + 1) / warmup_epochs`, then `step_base_lr` times `lr_decay_rate` at each boundary.

    Args:
        step_base_lr: The learning rate after the warm-up.
        warmup_epochs: The length of the warm-up, in epochs.
        lr_decay_rate: The factor at each boundary.
        boundaries: The epochs at which the learning rate changes.
        num_iters: The updates in an epoch. A builder supplies it.

    Example:
        >>> from paddle_lr import custom_lr
        >>> custom_lr.CustomWarmupAdjustDecay(1.0, 2, 0.5, [5], num_iters=10).lr_at(50)
        0.5
    """

    def __init__(
        self,
        step_base_lr: Rate,
        warmup_epochs: WarmupEpochs,
        lr_decay_rate: Share,
        boundaries: EpochBoundaries,
        num_iters: Optional[PositiveCount] = None,
        last_epoch: LastEpoch = -1,
        verbose: bool = False,
    ) -> None:
        self._set_clock(num_iters)
        curve = curves.step_decay(step_base_lr, lr_decay_rate, [self._ticks(epoch) for epoch in boundaries])
        if warmup_epochs:
            first = step_base_lr / warmup_epochs
            length = self._ticks(warmup_epochs)
            curve = curves.chain(curves.Linear(first, step_base_lr + first, length), curves.Piece(length, curve, 0))
        super().__init__(curve, step_base_lr, last_epoch, verbose)
