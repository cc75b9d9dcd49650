"""The saved state of LARS. As in Paddle's optimizers, it is keyed by the parameters' names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import chain
from typing import Any

import paddle

from ...config.errors import shown
from .slot import Slot

SCHEDULER = "LR_Scheduler"
_MASTERS = "master_weights"


def _keys(slot: Slot) -> tuple[str, str]:
    return f"{slot.parameter.name}_velocity_0", f"{slot.parameter.name}_previous_rate_0"


def _check_names(slots: Collection[Slot]) -> None:
    for name, count in Counter(slot.parameter.name for slot in slots).items():
        if count > 1:
            raise ValueError(f"{count} parameters have the name {name}, so their states cannot be told apart")


def dump(slots: Collection[Slot]) -> dict[str, Any]:
    _check_names(slots)
    state: dict[str, Any] = {}
    for slot in slots:
        if slot.velocity is not None:
            previous_rate = paddle.to_tensor([slot.previous_rate], "float64", paddle.CPUPlace())
            state.update(zip(_keys(slot), (slot.velocity, previous_rate)))
        if slot.master is not None:
            state.setdefault(_MASTERS, {})[slot.parameter.name] = slot.master
    return state


def keyed_by_name(saved: Mapping[paddle.Tensor, Mapping[str, Any]]) -> dict[str, Any]:
    """A state as `dump` gives it, from each parameter's `velocity`, `previous_rate` and `master`."""
    state = {f"{p.name}_{key}_0": value for p, own in saved.items() for key, value in own.items() if key != "master"}
    return state | {_MASTERS: {p.name: own["master"] for p, own in saved.items() if "master" in own}}


def read(state: Mapping[str, Any], slots: Collection[Slot]) -> list[tuple[Any, Any, float]]:
    """The arguments of each slot's `restore`, as copies. Changes nothing."""
    _check_names(slots)
    masters = state.get(_MASTERS, {})
    known = {SCHEDULER, _MASTERS, "StructuredToParameterName@@", *chain.from_iterable(map(_keys, slots))}
    # `paddle.Model.load` adds that table of names, and a second key for every tensor.
    loaded = {id(value) for key, value in state.items() if key in known}
    foreign = {key for key, value in state.items() if id(value) not in loaded}
    foreign |= set(masters).difference(slot.parameter.name for slot in slots)
    if foreign:
        raise ValueError(f"the state is for other parameters or another optimizer: it has {shown(sorted(foreign))}")
    restored = []
    for slot in slots:
        velocity, previous_rate = map(state.get, _keys(slot))
        if (velocity is None) != (previous_rate is None):
            raise ValueError(f"the state must have both of {_keys(slot)} or neither; is it another optimizer's?")
        rate = 0.0 if previous_rate is None else float(previous_rate.item())
        restored.append((_copy(velocity, slot), _copy(masters.get(slot.parameter.name), slot), rate))
    return restored


def _copy(saved: Any, slot: Slot) -> paddle.Tensor | None:
    if saved is None:
        return None
    if list(saved.shape) != list(slot.parameter.shape):
        raise slot.refusal(f"has the shape {list(slot.parameter.shape)}, but its state has {list(saved.shape)}")
    # From NumPy, so that the copy never shares memory with another optimizer's state.
    return paddle.to_tensor(saved.numpy() if paddle.is_tensor(saved) else saved, place=slot.parameter.place)
