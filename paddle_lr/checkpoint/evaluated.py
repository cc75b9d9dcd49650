"""The weights that a saved run evaluates: its averages, or else its master weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from ..distributed.parts import Part
from ..optim.average import EMA
from ..optim.rules import schedule_free
from ..optim.state import EMA_SLOTS
from ..optim.writes import master_for
from ..paddle_internals.dtypes import as_array, widened_array
from .protocol import Commit, Component, Saved, nothing
from .stored import Stored
from .weights import Weights

_AVERAGE = EMA_SLOTS[0]
_SCHEDULE_FREE_SLOTS = {*schedule_free.FORMULA.states, "beta1"}


class AveragedNames(Component):
    """For each `EMA` in `state`, a mapping from its names for the tensors that it averages to the checkpoint's."""

    is_per_stage = True

    def __init__(self, weights: Weights, holders: Mapping[str, Any]) -> None:
        self._names = {tensor: name for name, tensor in weights.tensors.items()}
        self._averages = {key: holder for key, holder in holders.items() if isinstance(holder, EMA)}

    def dump(self) -> Saved:
        return Saved({key: self._names_for(ema) for key, ema in self._averages.items()})

    def _names_for(self, ema: EMA) -> dict[str, str]:
        started = ema.state_dict()["averages"]
        return {name: self._names[ema.named[name]] for name in started if ema.named[name] in self._names}

    def check(self, saved: Saved | None) -> Commit:
        return nothing


def evaluated_model(components: Mapping[str, Saved], averaged: bool) -> Saved:
    """Return the component `model`, with each array in the most exact form that the checkpoint has.

    Its state gains `is_averaged`.
    """
    model = components["model"]
    run = components.get("run")
    is_averaged = averaged and not (run and "best" in run.state)  # That has the very weights that were scored.
    better: dict[str, Any] = {}
    for name in sorted(components):
        if name.startswith("optimizer"):
            better |= _from_optimizer(model, components[name], is_averaged)
    if is_averaged and all(isinstance(array, _Master) for array in better.values()):
        better |= _from_separate_ema(model, components)
    state = {**model.state, "is_averaged": not all(isinstance(array, _Master) for array in better.values())}
    return model._replace(state=state, arrays={**model.arrays, **better})


def _from_optimizer(model: Saved, optimizer: Saved, is_averaged: bool) -> dict[str, Any]:
    state: dict[str, dict[str, Stored]] = defaultdict(dict)
    for key, array in optimizer.arrays.items():
        slot, _, name = key.partition("/")
        if name in model.arrays:
            state[name][slot] = array
    masters = {name: _Master(model.arrays[name], slots["master"]) for name, slots in state.items() if "master" in slots}
    if not is_averaged:
        return masters
    weights = {**model.arrays, **masters}
    averages: dict[str, Any] = {name: slots[_AVERAGE] for name, slots in state.items() if _AVERAGE in slots}
    implied = {
        name: _ScheduleFree(weights[name], slots["z"], slots["beta1"])
        for name, slots in state.items()
        if slots.keys() >= _SCHEDULE_FREE_SLOTS
    }
    return {**masters, **(averages or implied)}


def _from_separate_ema(model: Saved, components: Mapping[str, Saved]) -> dict[str, Stored]:
    """Return the averages of the first `EMA` in `state` that covers some of the model."""
    for key, names in components["averaged_names"].state.items():
        averages = averages_in(components[key])
        for ema_name, name in names.items():
            if ema_name not in averages or averages[ema_name].shape != model.arrays[name].shape:
                raise ValueError(f"each rank has only a part of the EMA in its {key}; pass averaged=False")
        if names:
            return {name: averages[ema_name] for ema_name, name in names.items()}
    return {}


def averages_in(saved: Saved) -> dict[str, Stored]:
    """Return the averages in the packed `state_dict` of an `EMA`, without reading them. Any other state has none."""
    items = _packed_items(saved.state)
    if [key for key, _ in items] != ["updates", "averages"]:
        return {}
    _, packed_averages = items[1]
    averages = {}
    for name, value in _packed_items(packed_averages):
        if isinstance(value, dict) and "tensor" in value:
            averages[name] = saved.arrays[value["tensor"]]
    return averages


def _packed_items(tree: Any) -> list[Any]:
    """Return the items of a packed mapping. Any other packed value has none."""
    return tree.get("dict", []) if isinstance(tree, dict) else []


class _Derived:
    """A weight that is computed from stored tensors, and is read like a `Stored`."""

    weight: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    def read(self, part: Part) -> np.ndarray:
        raise NotImplementedError

    def elements(self) -> np.ndarray:
        return self.read(Part.whole(self.shape))


@dataclass
class _Master(_Derived):
    weight: Stored
    master: Stored

    def read(self, part: Part) -> np.ndarray:
        master = paddle.to_tensor(self.master.read(part), place=paddle.CPUPlace())
        weight = paddle.to_tensor(self.weight.read(part), place=paddle.CPUPlace())
        # The weight may have been set after its master's last update.
        return as_array(master_for(weight, master))


@dataclass
class _ScheduleFree(_Derived):
    weight: Any
    z: Stored
    beta1: Stored

    def read(self, part: Part) -> np.ndarray:
        beta1 = self.beta1.elements().item()
        return schedule_free.averaged(widened_array(self.weight.read(part)), self.z.read(part), beta1)
