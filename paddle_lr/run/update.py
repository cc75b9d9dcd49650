"""From the summed gradients to the new weights: reduce, unscale, take the norm, clip and step."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import paddle

from ..distributed import ranks
from ..optim import sparse
from ..optim.apply_update import clear_gradients, finish_update, first_not_finite, step_optimizer
from ..optim.settings.table import name_in, updater_of
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.fleet import is_expert
from ..paddle_internals.gradients import LARGEST_NORM, gradient_of, zero_gradient
from ..paddle_internals.optimizers import clip_of, innermost, replaced
from ..paddle_internals.scalers import is_scaling, report_overflow, scale_of, unscale
from .reducers import DataParallel, Hybrid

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


def update_weights(
    reducer: DataParallel, scaler: Any, parameters: Parameters, used: Parameters, loss: float
) -> Outcome:
    """Make one update, or skip it on all ranks. `used` are the parameters that have a gradient on some rank."""
    optimizer = reducer.optimizer
    scaler = scaler if is_scaling(scaler) else None
    if ranks.are_connected():
        _reduce(reducer, [parameter for parameter in used if not is_expert(parameter)])
    if scaler:
        _unscale(reducer, scaler, parameters)
    norm = _norm(reducer, parameters)
    # Without a clip, the square of a larger gradient would leave infinity in the optimizer's state.
    limit = LARGEST_NORM if clip_of(innermost(optimizer)) is None else math.inf
    if not norm < limit:
        return _skip(reducer, scaler, loss, norm)
    with _clipping_by(optimizer, norm, parameters), reducer.stepping():
        is_applied = step_optimizer(optimizer, scaler)
    finish_update(optimizer, is_applied)
    return Outcome(is_applied, loss, norm)


def _reduce(reducer: DataParallel, parameters: Parameters) -> None:
    for parameter in parameters:
        gradient = gradient_of(parameter)
        if gradient is None:
            zero_gradient(parameter)
        elif gradient.is_selected_rows():
            name = name_in(reducer.optimizer, parameter)
            raise sparse.refusal(name, "Run cannot average over the ranks", "use one rank")
    reducer.average(parameters)


def _unscale(reducer: DataParallel, scaler: Any, parameters: Parameters) -> None:
    optimizer = reducer.optimizer
    gradients = reducer.gradients(parameters)
    with_sparse = sparse.sparse_parameters(list(gradients.items()))
    if with_sparse:
        raise sparse.refusal(name_in(optimizer, with_sparse[0]), "GradScaler cannot unscale", "train without a scaler")
    if not reducer.is_plain:
        unscale(scaler, optimizer, gradients.values())
        return
    for parameter in set(parameters_of(optimizer)).difference(parameters):
        parameter.clear_gradient(False)  # A frozen one's overflow would skip the update on its rank alone.
    scaler.unscale_(optimizer)


def _norm(reducer: DataParallel, parameters: Parameters) -> float:
    """Return the norm of all gradients, the same on all ranks. A fused optimizer takes it in one launch."""
    gradients = reducer.gradients(parameters)
    updater = updater_of(reducer.optimizer)
    if updater and not updater.is_combined and not isinstance(reducer, Hybrid) and not any(map(is_expert, parameters)):
        norm = updater.first_member.norm_of(list(gradients.values()))
        if norm is not None:
            return norm
    return math.sqrt(reducer.squared_norm(gradients, parameters))


def _clipping_by(optimizer: Any, norm: float, parameters: Parameters) -> AbstractContextManager[None]:
    """Hand the norm to the updater, so that its clip need not compute it again."""
    updater = updater_of(optimizer)
    covers_all = all(getattr(parameter, "need_clip", True) for parameter in parameters)
    if updater and updater.table.has_one_norm and covers_all:
        return replaced(updater, {"known_norm": norm})
    return nullcontext()


def _skip(reducer: DataParallel, scaler: Any, loss: float, norm: float) -> Outcome:
    optimizer = reducer.optimizer
    culprit = max(ranks.from_every_rank(first_not_finite(optimizer)), key=len)
    if not scaler:
        clear_gradients(optimizer)
        return Outcome(False, loss, norm, culprit)
    may_be_overflow = math.isfinite(loss) and scaler.is_use_dynamic_loss_scaling() and scale_of(scaler) > 1
    report_overflow(scaler)
    with reducer.stepping():
        finish_update(optimizer, step_optimizer(optimizer, scaler))
    return Outcome(False, loss, norm, culprit, may_be_overflow)
