"""What surrounds each update: the checks before it, and the count for the checks of a hand-written loop."""

from __future__ import annotations

from typing import Any

import paddle

from ..paddle_internals import fleet
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.gradients import gradient_of
from ..paddle_internals.listening import ClearListener
from ..paddle_internals.optimizers import Gradients, Mixin, has_stepped, scheduler_of
from ..paddle_internals.sharding import parameter_name
from .settings.statistics import refuse_held_statistics
from .settings.table import table_of
from .swapping import SWAPPED, require_training_weights


class AppliedGradient(ClearListener):
    """One gradient of the last update, which tells whether that update's gradients are still there."""

    def __init__(self, parameter: paddle.Tensor) -> None:
        super().__init__([parameter])
        self._version = self._present_version()

    def _present_version(self) -> int | None:
        gradient = gradient_of(self._parameters[0])
        return gradient.inplace_version if gradient is not None and gradient.is_dense() else None

    @property
    def is_still_there(self) -> bool:
        return not self.has_cleared and self._present_version() == self._version


class Counting(Mixin):
    """For an optimizer. One that is a part of another leaves the counting to that."""

    _is_part = False
    _has_checked_statistics = False
    _last_gradient: AppliedGradient | None = None
    # From a load until the next update.
    _has_unsharded_state = False

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        require_training_weights(parameters_of(self) if SWAPPED else (), "make an update")
        if not self._is_part and not isinstance(params_grads, dict):
            self._check_slices(params_grads)
            if not self._has_checked_statistics and (table := table_of(self)):
                refuse_held_statistics(table)
            self._has_checked_statistics = True
        result = super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)
        if isinstance(params_grads, list) and params_grads and paddle.in_dynamic_mode():
            self._last_gradient = AppliedGradient(params_grads[0][0])
        if not self._is_part and not isinstance(params_grads, dict):  # Paddle's parameter groups come one by one.
            count_update(self, bool(self._get_auxiliary_var("found_inf")))
        return result

    def _check_slices(self, pairs: Gradients) -> None:
        if self._has_unsharded_state and any(parameter_name(own.name) != own.name for own, _ in pairs):
            raise ValueError(
                "the checkpoint was loaded before group_sharded_parallel divided the parameters, so their slices have "
                "no optimizer state; call load_checkpoint after it"
            )
        self._has_unsharded_state = False
        if fleet.sharding_option("split_param"):
            rows = table.rows if (table := table_of(self)) else ()
            fleet.prepare_new_slices((own for own, _ in pairs), (row.parameter for row in rows))

    def clear_grad(self, *args: Any, **kwargs: Any) -> None:
        self._last_gradient = None
        super().clear_grad(*args, **kwargs)


def count_update(optimizer: Any, is_skipped: bool) -> None:
    scheduler = scheduler_of(optimizer)
    if watch := getattr(scheduler, "loop_watch", None):
        watch.saw_update(scheduler, optimizer, is_skipped)


def waits_for_update(optimizer: Any) -> bool | None:
    """Whether any present gradients are for the next update. None if it cannot be told that they are not the last's."""
    if vars(optimizer).get("_is_in_run"):  # A `Run` keeps the loader at its last update, so those batches come again.
        return False
    if isinstance(optimizer, Counting):
        return optimizer._last_gradient is None or not optimizer._last_gradient.is_still_there
    return True if vars(optimizer).get("_is_cleared_with_update") or not has_stepped(optimizer) else None
