"""What surrounds each update: the checks before it, and the count for the checks of a hand-written loop."""

from __future__ import annotations

from typing import Any

from ..paddle_internals import fleet
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.optimizers import Gradients, Mixin, scheduler_of
from ..paddle_internals.sharding import parameter_name
from ..schedules.loop_watch import BATCHES
from .averaging.swapped import SWAPPED, require_own_weights
from .table import table_of


class Counting(Mixin):
    """For an optimizer. One that is a part of another leaves the counting to that."""

    _is_part = False
    # A gradient that is not zero has then been applied already, and a checkpoint does not lose it.
    _is_uncleared = False
    # From a load until the next update.
    _has_unsharded_state = False

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        require_own_weights(parameters_of(self) if SWAPPED else (), "make an update")
        if not self._is_part and not isinstance(params_grads, dict):
            self._check_slices(params_grads)
        result = super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)
        self._is_uncleared = True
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
        self._is_uncleared = False
        super().clear_grad(*args, **kwargs)


def count_update(optimizer: Any, is_skipped: bool) -> None:
    BATCHES.updates += 1
    scheduler = scheduler_of(optimizer)
    if watch := getattr(scheduler, "_watch", None):
        watch.saw_update(scheduler, optimizer, is_skipped)
