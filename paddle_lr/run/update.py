"""From the summed gradients to the new weights: reduce, take the norm, unscale, clip and step.

The host waits for the device once, for all that it must know to decide on the update.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import paddle

from ..distributed import ranks
from ..optim import sparse
from ..optim.apply_update import clear_gradients, finish_update, first_not_finite, step_optimizer
from ..optim.engine.survey import Survey, need_clip_of
from ..optim.settings.table import name_in, updated_by, updater_of
from ..paddle_internals import scalers
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.gradients import LARGEST_NORM, SHRINKING, take_gradient
from ..paddle_internals.ops import scale_in_place
from ..paddle_internals.optimizers import Gradients, clip_of, innermost, replaced
from .readout import read_together
from .reducers import Reducer
from .running_statistics import RunningStatistics
from .window import Window

Parameters = list[paddle.Tensor]


class Outcome(NamedTuple):
    """`loss` and `norm` are None if no batch of the window counted.

    After a skip, `culprit` names the gradient that was not finite. With `may_be_overflow`, a lower scale may help.
    """

    is_applied: bool
    loss: float | None = None
    norm: float | None = None
    culprit: str = ""
    may_be_overflow: bool = False
    is_spike: bool = False

    @property
    def reason_to_skip(self) -> str:
        if self.norm is None:
            return "no samples"
        if self.is_spike:
            return "spike"
        return "overflow" if self.may_be_overflow else "not finite"


def update_weights(
    reducer: Reducer,
    window: Window,
    scaler: Any,
    statistics: RunningStatistics,
    is_spike: Callable[[float], bool] | None,
) -> Outcome:
    """Make one update, or skip it on all ranks. `is_spike` is asked about each finite norm."""
    optimizer = reducer.optimizer
    parameters = updated_by(optimizer)
    scaler = scaler if scalers.is_scaling(scaler) else None
    sums = reducer.reduce(window, parameters)
    gradients = reducer.gradients(parameters)
    flags, keep_finite = statistics.check()
    scales = [scalers.scale_tensor_of(scaler)] if scaler else []
    numbers, squares, are_finite, read_scales = read_together(sums, reducer.squares(gradients), flags, scales)
    keep_finite(are_finite)
    totals = reducer.settle(window, parameters, numbers)
    if not totals.total_count:
        return Outcome(False)
    if not reducer.has_gradients(gradients):
        raise ValueError("the loss depends on no parameter that this Run trains; compute it with the Run's model")
    loss = totals.loss_sum / totals.total_count
    scale = math.prod(read_scales)
    norm = math.sqrt(sum(squares))
    if totals.is_norm_stale or norm == math.inf:
        norm = _measure_again(reducer, parameters)
    # Before unscaling, so that the scaler never hears of this update.
    if is_spike and scale and math.isfinite(norm / scale) and is_spike(norm / scale):
        clear_gradients(optimizer)
        statistics.undo_window()
        return Outcome(False, loss, norm / scale, is_spike=True)
    if scaler:
        norm = _unscale(reducer, scaler, parameters, norm, scale)
    # Without a clip, the square of a larger gradient would leave infinity in the optimizer's state.
    limit = LARGEST_NORM if clip_of(innermost(optimizer)) is None else math.inf
    if not norm < limit:
        return _skip(reducer, scaler, loss, norm, scale)
    # Unscaling and the ranks' flags may have replaced or removed gradients.
    is_unchanged = scaler is None and totals.are_gradients_kept
    with _handing_over(optimizer, norm, gradients, is_unchanged), reducer.stepping():
        is_applied = step_optimizer(optimizer, scaler)
    finish_update(optimizer, is_applied)
    return Outcome(is_applied, loss, norm)


def _measure_again(reducer: Reducer, parameters: Parameters) -> float:
    """Return the norm of the gradients, with another wait. It is finite whenever their elements are."""
    gradients = reducer.gradients(parameters)
    squares = sum(*read_together(reducer.squares(gradients)))
    if squares == math.inf:
        squares = sum(*read_together(reducer.squares(gradients, are_shrunk=True))) / SHRINKING**2
    return math.sqrt(squares)


def _unscale(reducer: Reducer, scaler: Any, parameters: Parameters, scaled_norm: float, scale: float) -> float:
    """Divide the gradients by the scale, and return their norm."""
    optimizer = reducer.optimizer
    gradients = reducer.gradients(parameters)
    with_sparse = sparse.sparse_parameters(gradients)
    if with_sparse:
        raise sparse.refusal(name_in(optimizer, with_sparse[0]), "GradScaler cannot unscale", "train without a scaler")
    if not scale or not math.isfinite(scaled_norm):
        return scaled_norm if scale else math.nan
    if reducer.is_plain:
        if len(parameters) < len(parameters_of(optimizer)):
            for parameter in set(parameters_of(optimizer)).difference(parameters):
                take_gradient(parameter)  # After a frozen one's overflow, the scaler's op may give only zeros.
        scaler.unscale_(optimizer)  # This is one op for all, but knows neither `main_grad` nor slices.
    else:
        for _, gradient in gradients:
            scale_in_place(gradient, 1 / scale)
    scalers.report(scaler, optimizer, has_overflow=False)
    # A scale below 1 has made the gradients larger, perhaps too large for their dtype.
    return scaled_norm / scale if scale >= 1 else _measure_again(reducer, parameters)


def _handing_over(optimizer: Any, norm: float, gradients: Gradients, are_current: bool) -> AbstractContextManager[None]:
    """Tell the updater what it would otherwise find out again."""
    updater = updater_of(optimizer)
    if updater is None:
        return nullcontext()
    survey = gradients if isinstance(gradients, Survey) else None  # Under fleet, a rank has only some of them.
    need_clip = survey.need_clip if survey else need_clip_of(updated_by(optimizer))
    known_norm = norm if updater.table.has_one_norm and all(need_clip) else None
    reaches_updater = optimizer is updater.optimizer and getattr(optimizer.step, "hides_no_wrapper", False)
    known_gradients = survey if are_current and reaches_updater else None
    return replaced(updater, {"known_norm": known_norm, "known_gradients": known_gradients})


def _skip(reducer: Reducer, scaler: Any, loss: float, norm: float, scale: float) -> Outcome:
    optimizer = reducer.optimizer
    culprit = max(ranks.from_every_rank(first_not_finite(optimizer)), key=len)
    if not scaler:
        clear_gradients(optimizer)
        return Outcome(False, loss, norm, culprit)
    may_be_overflow = math.isfinite(loss) and scaler.is_use_dynamic_loss_scaling() and scale > 1
    scalers.report(scaler, optimizer, has_overflow=True)
    with reducer.stepping():
        finish_update(optimizer, step_optimizer(optimizer, scaler))
    return Outcome(False, loss, norm, culprit, may_be_overflow)
