"""An optimizer's state as slots of its parameters, and the one translation to and from Paddle's flat keys.

A flat key is a parameter's generated name and a slot, as in `linear_0.w_0_moment1_0`.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np
import paddle

from ..config.errors import shown
from ..paddle_internals import accumulators
from ..paddle_internals.dtypes import as_array, dtype_of, is_half, widened_array
from ..paddle_internals.sharding import fill, parameter_name

SCHEDULER = "LR_Scheduler"
NAME_TABLE = "StructuredToParameterName@@"
MASTERS = "master_weights"
# Where the saved model has the averaged weights, the optimizer's state has the others under this key.
TRAINING_WEIGHTS = "training_weights"
_OTHER_KEYS = (SCHEDULER, NAME_TABLE, MASTERS, TRAINING_WEIGHTS)
MASTER = "master"
# The count stands beside each average, so any part of a state has it, in any trainer's format.
EMA_SLOTS = ("ema", "ema_updates")
# The number of updates of a compact optimizer, which its random bits depend on. It also stands beside each state.
COMPACT_UPDATES = "compact_updates"
_SLOT = re.compile(r"(?:fp32_master_\d+_)?(.+)_\d+")
_EMA_KEY = re.compile(rf"(.+?)_(?:fp32_master_\d+_)?({'|'.join(EMA_SLOTS)})_\d+")

Commit = Callable[[], None]
# For each parameter, its tensors by slot: `moment1`, `velocity`, `master` and so on.
NamedState = dict[str, dict[str, Any]]
TensorState = dict[paddle.Tensor, dict[str, Any]]
_Key = TypeVar("_Key")


class SlotKind(Enum):
    ELEMENTS = "a value for each element, on the parameter's device"
    NUMBER = "one number for the whole parameter, on the host"


class Slot(NamedTuple):
    """One entry of a parameter's state."""

    name: str
    kind: SlotKind
    dtype: str


def call_all(commits: Iterable[Commit]) -> None:
    for commit in commits:
        commit()


def flattened(state: TensorState, beside_masters: Collection[paddle.Tensor] = ()) -> dict[str, Any]:
    """Give a state Paddle's keys. The slots of `beside_masters` are named after their master weights, as Paddle's."""
    flat_state: dict[str, Any] = {}
    for parameter, slots in state.items():
        prefix = parameter.name
        if MASTER in slots:
            flat_state.setdefault(MASTERS, {})[prefix] = slots[MASTER]
            if parameter in beside_masters:
                prefix = slots[MASTER].name = f"{prefix}_fp32_master_0"
        flat_state |= {f"{prefix}_{slot}_0": tensor for slot, tensor in slots.items() if slot != MASTER}
    return flat_state


def by_parameter(flat_state: Mapping[str, Any], generated_names: Mapping[str, str]) -> NamedState:
    """Sort a `state_dict()` by parameter. `generated_names` maps structural names to those like `linear_0.w_0`."""
    owners = {parameter_name(generated): name for name, generated in reversed(list(generated_names.items()))}
    state: NamedState = defaultdict(dict)
    for generated, master in flat_state.get(MASTERS, {}).items():
        name, _ = _parse_key(f"{generated}_{MASTER}_0", owners)
        state[name][MASTER] = master
    for key, value in flat_state.items():
        if key not in _OTHER_KEYS and _is_array(value):
            name, slot = _parse_key(key, owners)
            state[name][slot] = value
    return dict(state)


def by_tensor(flat_state: Mapping[str, Any], tensors: Collection[paddle.Tensor]) -> TensorState:
    """Sort a `state_dict()` by the tensors whose generated names are in its keys."""
    require_distinct_names(tensors)
    by_name = {tensor.name: tensor for tensor in tensors}
    try:
        state = by_parameter(_without_aliases(flat_state), {name: name for name in by_name})
    except ValueError as error:
        raise ValueError(
            f"the state is for other parameters or another optimizer: {error}. "
            "Build the model and the optimizer as in the saved run"
        ) from None
    return {by_name[name]: slots for name, slots in state.items()}


def require_distinct_names(tensors: Iterable[paddle.Tensor]) -> None:
    for name, count in Counter(tensor.name for tensor in tensors).items():
        if count > 1:
            raise ValueError(f"{count} parameters have the name {name}, so their states cannot be told apart")


def _parse_key(key: str, owners: Mapping[str, str]) -> tuple[str, str]:
    """Return the parameter and the slot of a flat key."""
    head = key = parameter_name(key)
    while head := head.rpartition("_")[0]:
        if head in owners and (slot := _SLOT.fullmatch(key, len(head) + 1)):
            return owners[head], slot[1]
    raise ValueError(f"the optimizer's state has {shown(key)}, which belongs to no parameter of the model")


def plain_values(flat_state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a user's optimizer keeps beside its tensors, such as a counter."""
    return {key: value for key, value in flat_state.items() if key not in _OTHER_KEYS and not _is_array(value)}


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def for_merging(flat_state: Mapping[str, Any], owner: str, merged: Mapping[str, Any]) -> dict[str, Any]:
    """Prepare the state of the optimizer that the group `owner` chose for being added to `merged`."""
    plain = plain_values(flat_state)
    state = {f"{owner}/{key}" if key in plain else key: value for key, value in flat_state.items() if key != MASTERS}
    if flat_state.get(MASTERS):
        state[MASTERS] = {**merged.get(MASTERS, {}), **flat_state[MASTERS]}
    return state


def with_tensors(flat_state: Mapping[str, Any]) -> dict[str, Any]:
    """If a state has master weights, `paddle.Model.load` gives each tensor as a name and an array. Undo that."""
    tensors: dict[int, paddle.Tensor] = {}

    def converted(value: Any) -> Any:
        if not (isinstance(value, tuple) and list(map(type, value)) == [str, np.ndarray]):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = paddle.to_tensor(value[1])
            tensors[id(value)].name = value[0]
        return tensors[id(value)]

    masters = {name: converted(master) for name, master in flat_state.get(MASTERS, {}).items()}
    return {key: masters if key == MASTERS else converted(value) for key, value in flat_state.items()}


def _without_aliases(flat_state: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the second key that `paddle.Model.load` adds for every tensor."""
    first_keys = {id(value): key for key, value in reversed(list(flat_state.items()))}
    return {key: value for key, value in flat_state.items() if first_keys[id(value)] == key or not _is_array(value)}


def split_averages(
    flat_state: Mapping[str, Any], parameters: Iterable[paddle.Tensor]
) -> tuple[TensorState, dict[str, Any]]:
    """Return the slots of `ema`, and the flat state without them."""
    by_name = {parameter.name: parameter for parameter in parameters}
    averages: TensorState = {}
    for key, value in flat_state.items():
        match = _EMA_KEY.fullmatch(key)
        if match and match[1] in by_name:
            averages.setdefault(by_name[match[1]], {})[match[2]] = value
    taken = {id(value) for slots in averages.values() for value in slots.values()}  # `Model.load` adds second keys.
    return averages, {key: value for key, value in flat_state.items() if id(value) not in taken}


def averages_and_others(
    state: Mapping[_Key, Mapping[str, Any]],
) -> tuple[dict[_Key, dict[str, Any]], dict[_Key, dict[str, Any]]]:
    """Divide a state into the slots of `ema` and all others."""
    averages: dict[_Key, dict[str, Any]] = {}
    others: dict[_Key, dict[str, Any]] = {}
    for parameter, slots in state.items():
        for slot, value in slots.items():
            part = averages if slot in EMA_SLOTS else others
            part.setdefault(parameter, {})[slot] = value
    return averages, others


def without_averages(state: TensorState) -> TensorState:
    averages, others = averages_and_others(state)
    if averages:
        warnings.warn(
            "the saved state has an average of the weights, which is dropped: there is no `ema`. "
            "Write `ema` in the section to keep it",
            stacklevel=2,
        )
    return others


def without_compact_count(slots: Mapping[str, Any]) -> dict[str, Any]:
    return {slot: value for slot, value in slots.items() if slot != COMPACT_UPDATES}


def is_compact(flat_state: Mapping[str, Any]) -> bool:
    return any(str(key).endswith(f"_{COMPACT_UPDATES}_0") for key in flat_state)


def stage_accumulators(
    optimizer: Any, plain_class: Any, state: TensorState, name_of: Callable[[paddle.Tensor], str]
) -> Commit:
    """Check a state for one of Paddle's optimizers, by letting a copy of it make its own."""
    state = {tensor: without_compact_count(slots) for tensor, slots in state.items()}
    scratch = accumulators.with_state_for(optimizer, list(state))
    made = by_parameter(plain_class.state_dict(scratch), {tensor.name: tensor.name for tensor in state})
    for tensor, slots in state.items():
        _check_accumulators(name_of(tensor), slots, made.get(tensor.name, {}), plain_class)

    def commit() -> None:
        for tensor, slots in state.items():
            for slot, value in slots.items():
                target = made[tensor.name][slot]
                if dtype_of(value) != dtype_of(target):
                    value = widened_array(as_array(value)).astype(dtype_of(target))
                fill(target, value)
        accumulators.adopt(optimizer, scratch)

    return commit


def _check_accumulators(name: str, saved: Mapping[str, Any], needed: Mapping[str, Any], plain_class: type) -> None:
    # A compact run, or one without master weights, continues with them. They start at the weights; its state widens.
    if needed.keys() not in (saved.keys(), {*saved, MASTER}):
        raise ValueError(
            f"{name} has the state {sorted(saved)}, but {plain_class.__name__} keeps {sorted(needed)}; "
            "to change the optimizer, load only the model, with optimizer=None"
        )
    for slot, value in saved.items():
        target = needed[slot]
        if list(value.shape) != list(target.shape):
            raise ValueError(f"the {slot} of {name} has the shape {list(value.shape)}, not {list(target.shape)}")
        may_widen = not is_half(target) and (dtype_of(value) == "bfloat16" or (MASTER in needed and is_half(value)))
        if dtype_of(value) != dtype_of(target) and not may_widen:
            raise ValueError(f"the {slot} of {name} is {dtype_of(value)}, not {dtype_of(target)}")


def stage_plain_values(optimizer: Any, plain_class: Any, saved: Mapping[str, Any]) -> Commit:
    """Check values that are no tensors. Only a user's own `set_state_dict` knows where they go."""
    if plain_class.set_state_dict is paddle.optimizer.Optimizer.set_state_dict:
        refuse_plain_values(plain_class, saved)

    def commit() -> None:
        if saved:
            plain_class.set_state_dict(optimizer, {**plain_class.state_dict(optimizer), **saved})
            accumulators.forget_loaded_state(optimizer)

    return commit


def refuse_plain_values(optimizer_class: type, saved: Mapping[str, Any]) -> None:
    if saved:
        raise ValueError(
            f"the optimizer's state has {shown(list(saved))}, "
            f"which {optimizer_class.__name__} has no set_state_dict for"
        )
