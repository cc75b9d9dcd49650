"""A section's `ema`: it moves with each update of the optimizer, and is a part of its state."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import paddle

from ...paddle_internals.fleet import shards_the_optimizer
from ...paddle_internals.optimizers import Mixin
from ..combined import members_of
from ..engine.optimizer import RuleOptimizer
from ..named_state import EMA_SLOTS
from .ema import Average
from .swapped import require_own_weights

_AVERAGE, _UPDATES = EMA_SLOTS
_KEY = re.compile(rf"(.+?)_(?:fp32_master_\d+_)?({_AVERAGE}|{_UPDATES})_\d+")


class Averaging(Mixin):
    """For any optimizer. The average starts before the first update, so weights may be loaded after the build."""

    _average: Average
    _has_applied = False

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """LBFGS, and a user's own `step`, may update without `_apply_optimize`."""
        self._has_applied = False
        self._start_average()
        result = super().step(*args, **kwargs)
        if not self._has_applied:
            self._advance_average()
        return result

    def _apply_optimize(self, *args: Any, **kwargs: Any) -> Any:
        self._start_average()
        result = super()._apply_optimize(*args, **kwargs)
        self._has_applied = True
        self._advance_average()
        return result

    def _start_average(self) -> None:
        require_own_weights(self._average.tensors, "make an update")
        if shards_the_optimizer():
            raise ValueError("`ema` does not work under sharding; remove it from the section")
        self._average.start(self._weight_of)

    def _advance_average(self) -> None:
        if not self._get_auxiliary_var("found_inf"):
            self._average.advance(self._weight_of)

    def _weight_of(self, tensor: paddle.Tensor) -> paddle.Tensor:
        for own in members_of(self).values() or [self]:
            if isinstance(own, RuleOptimizer):
                master = own._slots[tensor].master if tensor in own._slots else None
            else:
                master = getattr(own, "_master_weights", {}).get(tensor.name)
            if master is not None:
                return master
        return tensor

    def _state_without_ema(self) -> dict[str, Any]:
        return super().state_dict()

    def state_dict(self) -> dict[str, Any]:
        require_own_weights(self._average.tensors, "save the optimizer")
        state = dict(self._state_without_ema())
        for tensor, average in self._average.averages():
            state[f"{tensor.name}_{_AVERAGE}_0"] = average
            state[f"{tensor.name}_{_UPDATES}_0"] = paddle.to_tensor(
                [self._average.updates], "float64", paddle.CPUPlace()
            )
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        by_name = {parameter.name: parameter for _, parameter, _ in self._parameter_table.rows}
        own: dict[paddle.Tensor, dict[str, Any]] = {}
        for key, value in state_dict.items():
            if (match := _KEY.fullmatch(key)) and match[1] in by_name:
                own.setdefault(by_name[match[1]], {})[match[2]] = value
        taken = {id(value) for slots in own.values() for value in slots.values()}  # `Model.load` adds second keys.
        rest = {key: value for key, value in state_dict.items() if id(value) not in taken}
        commit = self._staged_average(own, has_other_state=len(rest) > 1)
        super().set_state_dict(rest)
        commit()

    load_state_dict = set_state_dict

    def _staged_average(
        self, saved: Mapping[paddle.Tensor, Mapping[str, Any]], has_other_state: bool
    ) -> Callable[[], None]:
        if any(slots.keys() != {_AVERAGE, _UPDATES} for slots in saved.values()):
            raise ValueError(f"the state must have both `{_AVERAGE}` and `{_UPDATES}` for a parameter, or neither")
        if has_other_state and not saved:
            warnings.warn("the saved state has no `ema`, so the average starts anew at the weights", stacklevel=2)
        updates = max((int(slots[_UPDATES].item()) for slots in saved.values()), default=0)
        return self._average.staged({tensor: slots[_AVERAGE] for tensor, slots in saved.items()}, updates)
