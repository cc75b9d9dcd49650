"""A section's `ema`: it moves with each update of the optimizer, and is a part of its state."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from ..distributed import ranks
from ..paddle_internals.accumulators import is_under_shard_optimizer
from ..paddle_internals.ops import as_array
from ..paddle_internals.optimizers import Mixin
from ..paddle_internals.sharding import may_be_sliced, slice_name
from .average import Average
from .combined import updater_of
from .engine.optimizer import RuleOptimizer
from .state import EMA_SLOTS, TRAINING_WEIGHTS, with_tensors
from .swapping import require_training_weights
from .traits import traits_of

_AVERAGE, _UPDATES = EMA_SLOTS
_KEY = re.compile(rf"(.+?)_(?:fp32_master_\d+_)?({_AVERAGE}|{_UPDATES})_\d+")


class Averaging(Mixin):
    """For any optimizer. The average starts before the first update, so weights may be loaded after the build."""

    _average: Average
    _has_applied = False

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """LBFGS, and a user's own `step`, may update without `_apply_optimize`."""
        self._has_applied = False
        if (
            not ranks.are_connected()
            or traits_of(type(self)).overrides_step
            or isinstance(self, paddle.optimizer.LBFGS)
        ):
            self._start_average(None)
        result = super().step(*args, **kwargs)
        if not self._has_applied:
            self._advance_average()
        return result

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        # Only the gradients tell which parameters a rank updates. Until its first one, a weight is its own average.
        self._start_average([tensor for tensor, _ in params_grads] if ranks.are_connected() else None)
        self._has_applied = True
        result = super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)
        self._advance_average()
        return result

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        """`shard_optimizer` calls only this and the next."""
        if is_under_shard_optimizer(self):
            require_training_weights([param_and_grad[0]], "make an update")
            self._average.start([param_and_grad[0]], self._master_of)
        return super()._append_optimize_op(block, param_and_grad)

    def _finish_update(self, block: Any, parameters_and_grads: Any) -> None:
        super()._finish_update(block, parameters_and_grads)
        if is_under_shard_optimizer(self):
            self._average.start(self._average.statistics)
            self._advance_average()

    def _start_average(self, tensors: list[paddle.Tensor] | None) -> None:
        average = self._average
        require_training_weights(average.tensors, "make an update")
        if tensors is None:
            average.start_all(self._master_of)
        else:
            average.start([*tensors, *average.statistics], self._master_of)
        average.follow_model()

    def _advance_average(self) -> None:
        if not self._get_auxiliary_var("found_inf"):
            self._average.advance(self._master_of)

    def _master_of(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        member = updater_of(self, parameter)
        # Sharding makes master weights even for an optimizer that does not use them.
        if not member._multi_precision:
            return None
        if may_be_sliced(parameter) and not isinstance(member, RuleOptimizer):  # Each update sees every slice.
            return member._master_weights.get(parameter.name, member._master_weights.get(slice_name(parameter.name)))
        return member._current_master(parameter)

    def _state_without_ema(self) -> dict[str, Any]:
        return super().state_dict()

    def state_dict(self) -> dict[str, Any]:
        require_training_weights(self._average.tensors, "save the optimizer")
        state = dict(self._state_without_ema())
        for tensor, average in self._average.averages():
            state[f"{tensor.name}_{_AVERAGE}_0"] = average
            state[f"{tensor.name}_{_UPDATES}_0"] = paddle.to_tensor(
                [self._average.updates], "float64", paddle.CPUPlace()
            )
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state_dict = with_tensors(state_dict)
        by_name = {parameter.name: parameter for _, parameter, _ in self._parameter_table.rows}
        own: dict[paddle.Tensor, dict[str, Any]] = {}
        for key, value in state_dict.items():
            if (match := _KEY.fullmatch(key)) and match[1] in by_name:
                own.setdefault(by_name[match[1]], {})[match[2]] = value
        taken = {id(value) for slots in own.values() for value in slots.values()}  # `Model.load` adds second keys.
        rest = {key: value for key, value in state_dict.items() if id(value) not in taken}
        commit = self._staged_average(own, has_other_state=len(rest.keys() - {TRAINING_WEIGHTS}) > 1)
        super().set_state_dict(rest)
        commit()

    load_state_dict = set_state_dict

    def _staged_average(
        self, saved: Mapping[paddle.Tensor, Mapping[str, Any]], has_other_state: bool
    ) -> Callable[[], None]:
        if any(slots.keys() != {_AVERAGE, _UPDATES} for slots in saved.values()):
            raise ValueError(f"the state must have both `{_AVERAGE}` and `{_UPDATES}` for a parameter, or neither")
        if has_other_state and not saved:
            warnings.warn(
                "the saved state has no `ema`, so the average starts anew at the weights; "
                "expect it to cover only the updates from here on",
                stacklevel=2,
            )
        updates = max((int(as_array(slots[_UPDATES]).item()) for slots in saved.values()), default=0)
        return self._average.staged({tensor: slots[_AVERAGE] for tensor, slots in saved.items()}, updates)
