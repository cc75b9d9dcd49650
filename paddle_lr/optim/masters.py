"""Float32 master weights in Paddle's optimizers, and in those of users."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import paddle

from ..paddle_internals import accumulators
from ..paddle_internals.dtypes import is_half
from ..paddle_internals.gradients import widened_on_cpu
from ..paddle_internals.ops import cast, widened
from ..paddle_internals.optimizers import Gradients, Mixin, replaced
from ..paddle_internals.sharding import resident
from . import state as named_state
from .settings.table import Table
from .traits import Traits
from .writes import Edits


class MasterWeights(Mixin):
    """Keeps each master in line with its weight, and updates it where the optimizer's own op would not.

    Paddle's ops on a CPU ignore a master or refuse 16 bits, and a user's update knows of none. For those, the
    parameter is its master while the op runs.
    """

    _parameter_table: Table
    _traits: Traits
    _multi_precision: bool
    # Whether the class makes masters, and keeps its state under their names, as Paddle's do.
    _makes_masters = True

    @cached_property
    def _edits(self) -> dict[str, Edits]:
        return {}

    def _current_master(self, tensor: paddle.Tensor) -> paddle.Tensor | None:
        """The master of a parameter or a slice, with all that has been written to that since the last update."""
        master = self._master_weights.get(tensor.name) if self._multi_precision else None
        if master is not None and resident(master).shape == resident(tensor).shape and is_half(tensor):
            self._edits_of(tensor).update_master(resident(master), resident(tensor))
        return master

    def _edits_of(self, tensor: paddle.Tensor) -> Edits:
        name = tensor.name
        if name not in self._edits:
            self._edits[name] = Edits(self._parameter_table.parameter_for(tensor))
        return self._edits[name]

    def _with_masters(self, pairs: Gradients) -> list[paddle.Tensor]:
        masters = self._master_weights if self._multi_precision else None
        return [tensor for tensor, _ in pairs if tensor.name in masters] if masters else []

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        if not (self._multi_precision and paddle.in_dynamic_mode()) or isinstance(params_grads, dict):
            return super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)
        if not self._master_weights and not any(_may_be_half(tensor) for tensor, _ in params_grads):
            with replaced(self, {"_multi_precision": False}):  # Or Paddle would ask for each dtype five times.
                return super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)
        for tensor in self._with_masters(params_grads):
            self._current_master(tensor)
        result = super()._apply_optimize(loss, startup_program, widened_on_cpu(params_grads), *args, **kwargs)
        for tensor in self._with_masters(params_grads):
            self._edits_of(tensor).settle(resident(tensor))
        return result

    def _create_accumulators(self, block: Any, parameters: Iterable[paddle.Tensor]) -> None:
        if not (self._multi_precision and paddle.in_dynamic_mode()) or isinstance(parameters, dict):
            return super()._create_accumulators(block, parameters)
        masters, parameters = self._master_weights, list(parameters)
        halves = [
            tensor for tensor in filter(_may_be_half, parameters) if tensor.name not in masters and is_half(tensor)
        ]
        for tensor in halves:
            accumulators.add_master(self, tensor, moves_state=self._makes_masters)
        for tensor in parameters if masters else ():
            if tensor.name in masters and tensor.dtype == paddle.float32:  # The model has been cast back.
                accumulators.drop_master(self, tensor)
        with ExitStack() as stack:
            for tensor in () if self._makes_masters else parameters:
                if (master := self._current_master(tensor)) is not None:
                    stack.enter_context(widened(tensor, master, is_updated=False))
            super()._create_accumulators(block, parameters)
        for tensor in halves:
            if tensor.place.is_cpu_place() and not tensor.is_dist():
                accumulators.widen_state(self, masters[tensor.name])

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        if not self._master_weights or not paddle.in_dynamic_mode() or isinstance(param_and_grad, dict):
            return super()._append_optimize_op(block, param_and_grad)
        parameter, gradient = param_and_grad
        master = self._current_master(parameter)
        is_left_to_op = self._makes_masters and not self._traits.overrides_op and not parameter.place.is_cpu_place()
        if master is None or is_left_to_op or parameter.is_dist():
            return super()._append_optimize_op(block, param_and_grad)
        find_state = self._get_accumulator_master
        by_master = {"_get_accumulator_master": lambda slot, _: find_state(slot, master)}
        with widened(parameter, master, is_updated=True), replaced(self, by_master if self._makes_masters else {}):
            return super()._append_optimize_op(block, (parameter, cast(gradient, "float32")))

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A state without masters has other keys and dtypes, so Paddle's own method would refuse it."""
        state_dict = named_state.with_tensors(state_dict)
        named = {tensor.name: tensor for tensor in accumulators.parameters_of(self)} if self._parameter_list else {}
        lacks_masters = self._multi_precision and not state_dict.get(named_state.MASTERS)
        if lacks_masters and any(is_half(tensor) and not tensor.stop_gradient for tensor in named.values()):
            named_state.load(self, named, state_dict)
        else:
            super().set_state_dict({key: state_dict[key] for key in state_dict if key != named_state.TRAINING_WEIGHTS})
            named_state.restore_training_weights(state_dict, named.values())
        self._edits.clear()  # Loaded masters may be of other weights.


def _may_be_half(tensor: paddle.Tensor) -> bool:
    """This is quicker than asking for the dtype."""
    return tensor.is_dist() or tensor.element_size() == 2
