"""An optimizer's state by the structural names of its parameters, which do not depend on the order of creation."""

from __future__ import annotations

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..paddle_internals import accumulators
from ..paddle_internals.dtypes import dtype_of, is_half, widened_array
from ..paddle_internals.ops import as_array
from ..paddle_internals.optimizers import WholeStepOptimizer, has_ema, scheduler_of
from ..paddle_internals.sharding import all_parameters, fill, parameter_name
from ..paddle_internals.trainer import loading_model

SCHEDULER = "LR_Scheduler"
NAME_TABLE = "StructuredToParameterName@@"
MASTERS = "master_weights"
# Where the saved model has the averaged weights, the optimizer's state has the others under this key.
TRAINING_WEIGHTS = "training_weights"
_OTHER_KEYS = (SCHEDULER, NAME_TABLE, MASTERS, TRAINING_WEIGHTS)
# The count stands beside each average, so any part of a state has it, in any trainer's format.
EMA_SLOTS = ("ema", "ema_updates")
_SLOT = re.compile(r"(?:fp32_master_\d+_)?(.+)_\d+")

# For each parameter, its tensors by slot: `moment1`, `velocity`, `master` and so on.
State = dict[str, dict[str, Any]]


def by_parameter(state_dict: Mapping[str, Any], generated_names: Mapping[str, str]) -> State:
    """Sort a `state_dict()` by parameter. `generated_names` maps structural names to those like `linear_0.w_0`."""
    owners = {parameter_name(generated): name for name, generated in reversed(list(generated_names.items()))}
    state: State = defaultdict(dict)
    for generated, master in state_dict.get(MASTERS, {}).items():
        state[_owner(f"{generated}_master_0", owners)[0]]["master"] = master
    for key, value in state_dict.items():
        if key not in _OTHER_KEYS and _is_array(value):
            name, slot = _owner(key, owners)
            state[name][slot] = value
    return dict(state)


def plain_values(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """What a user's optimizer keeps beside its tensors, such as a counter."""
    return {key: value for key, value in state_dict.items() if key not in _OTHER_KEYS and not _is_array(value)}


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def with_tensors(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """If a state has master weights, `paddle.Model.load` gives each of its tensors as a name and an array."""
    tensors: dict[int, paddle.Tensor] = {}

    def converted(value: Any) -> Any:
        if not (isinstance(value, tuple) and list(map(type, value)) == [str, np.ndarray]):
            return value
        if id(value) not in tensors:
            tensors[id(value)] = paddle.to_tensor(value[1])
            tensors[id(value)].name = value[0]
        return tensors[id(value)]

    masters = {name: converted(master) for name, master in state_dict.get(MASTERS, {}).items()}
    return {key: masters if key == MASTERS else converted(value) for key, value in state_dict.items()}


def without_aliases(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """`paddle.Model.load` adds a second key for every tensor."""
    first_keys = {id(value): key for key, value in reversed(list(state_dict.items()))}
    return {key: value for key, value in state_dict.items() if first_keys[id(value)] == key or not _is_array(value)}


def restore_training_weights(state_dict: Mapping[str, Any], parameters: Iterable[paddle.Tensor]) -> None:
    """They replace the averaged weights that a `paddle.Model` has loaded, so it must now evaluate with the average."""
    saved = state_dict.get(TRAINING_WEIGHTS, {})
    for parameter in parameters if saved else ():
        if parameter.name in saved:
            fill(parameter, saved[parameter.name])
    if saved and (model := loading_model()):
        from .averaged_model import use_averages_in

        use_averages_in(model)


def load(optimizer: Any, named: Mapping[str, paddle.Tensor], state_dict: Mapping[str, Any]) -> None:
    """Do what `set_state_dict` does, except for `ema`. A state that does not fit is refused, and nothing changes."""
    scheduler, state_dict = scheduler_of(optimizer), with_tensors(state_dict)
    if scheduler is not None and SCHEDULER not in state_dict:
        raise ValueError(
            f"the state has no {SCHEDULER}, but this optimizer follows a scheduler; "
            "load it under a constant learning rate"
        )
    state = by_parameter(without_aliases(state_dict), {name: parameter.name for name, parameter in named.items()})
    commits = [staged(optimizer, named, state, with_ema=False), staged_plain_values(optimizer, state_dict)]
    if scheduler is not None:
        scheduler.set_state_dict(state_dict[SCHEDULER])
    call_all(commits)
    restore_training_weights(state_dict, named.values())


def staged_plain_values(optimizer: Any, state_dict: Mapping[str, Any]) -> Callable[[], None]:
    """For after the tensors are loaded. Only a user's own `set_state_dict` knows where these values go."""
    saved = plain_values(state_dict)
    if not saved:
        return lambda: None
    if hasattr(optimizer, "_staged_plain_values"):
        return optimizer._staged_plain_values(saved)
    cls: Any = vars(type(optimizer)).get("_plain_class", type(optimizer))
    if isinstance(optimizer, WholeStepOptimizer) or cls.set_state_dict is paddle.optimizer.Optimizer.set_state_dict:
        raise ValueError(
            f"the optimizer's state has {shown(list(saved))}, which {cls.__name__} has no set_state_dict for"
        )

    def commit() -> None:
        cls.set_state_dict(optimizer, {**cls.state_dict(optimizer), **saved})
        accumulators.forget_loaded_state(optimizer)

    return commit


def _owner(key: str, owners: Mapping[str, str]) -> tuple[str, str]:
    head = key = parameter_name(key)
    while head := head.rpartition("_")[0]:
        if head in owners and (slot := _SLOT.fullmatch(key, len(head) + 1)):
            return owners[head], slot[1]
    raise ValueError(f"the optimizer's state has {shown(key)}, which belongs to no parameter of the model")


def staged(
    optimizer: Any, named: Mapping[str, paddle.Tensor], state: State, with_ema: bool = True
) -> Callable[[], None]:
    """Check `state`, and give the function that copies it into the optimizer. Until then, nothing changes.

    Under sharding, `named` has the tensors that the optimizer is given. A value may be a tensor, an array, or anything
    else with a `shape` and a `dtype` that NumPy can read and slice.
    """
    held = {parameter_name(own.name) for own in all_parameters(optimizer)}
    rest = _only(state, lambda slot: slot not in EMA_SLOTS)
    if foreign := [n for n in state if n not in named or (n in rest and parameter_name(named[n].name) not in held)]:
        raise ValueError(f"there is state for {shown(foreign)}, which this optimizer does not update")
    if not (with_ema and has_ema(optimizer)):
        return _staged_without_ema(optimizer, named, without_averages(state))
    averages = {named[name]: own for name, own in _only(state, EMA_SLOTS.__contains__).items()}
    return partial(
        call_all, [_staged_without_ema(optimizer, named, rest), optimizer._staged_average(averages, bool(rest))]
    )


def without_averages(state: Mapping[Any, Mapping[str, Any]]) -> dict[Any, dict[str, Any]]:
    if _only(state, EMA_SLOTS.__contains__):
        warnings.warn(
            "the saved state has an average of the weights, which is dropped: there is no `ema`. "
            "Write `ema` in the section to keep it",
            stacklevel=2,
        )
    return _only(state, lambda slot: slot not in EMA_SLOTS)


def call_all(commits: Iterable[Callable[[], None]]) -> None:
    for commit in commits:
        commit()


def _only(state: Mapping[Any, Mapping[str, Any]], is_wanted: Callable[[str], bool]) -> dict[Any, dict[str, Any]]:
    parts = {name: {slot: own for slot, own in slots.items() if is_wanted(slot)} for name, slots in state.items()}
    return {name: slots for name, slots in parts.items() if slots}


def _staged_without_ema(optimizer: Any, named: Mapping[str, paddle.Tensor], state: State) -> Callable[[], None]:
    if isinstance(optimizer, WholeStepOptimizer):
        return optimizer._staged({named[name]: slots for name, slots in state.items()})
    scratch = accumulators.with_state_for(optimizer, [named[name] for name in state])
    own_state = scratch._state_without_ema() if has_ema(scratch) else scratch.state_dict()
    targets = by_parameter(own_state, {name: named[name].name for name in state})
    for name, slots in state.items():
        needed = sorted(targets.get(name, {}))
        # A run without master weights goes on with them. They start at the weights, and its state becomes float32.
        gains_master = "master" in needed and "master" not in slots
        if sorted([*slots, "master"] if gains_master else slots) != needed:
            raise ValueError(
                f"{name} has the state {sorted(slots)}, but {type(optimizer).__name__} keeps {needed}; "
                "to change the optimizer, load only the model, with optimizer=None"
            )
        for slot, value in slots.items():
            target = targets[name][slot]
            if list(value.shape) != list(target.shape):
                raise ValueError(f"the {slot} of {name} has the shape {list(value.shape)}, not {list(target.shape)}")
            if dtype_of(value) != dtype_of(target) and not ("master" in needed and is_half(value)):
                raise ValueError(f"the {slot} of {name} is {dtype_of(value)}, not {dtype_of(target)}")

    def commit() -> None:
        for name, slots in state.items():
            for slot, value in slots.items():
                target = targets[name][slot]
                fill(target, value if dtype_of(value) == dtype_of(target) else widened_array(as_array(value)))
        accumulators.adopt(optimizer, scratch)
        vars(optimizer).pop("_edits", None)  # Loaded masters may be of other weights.

    return commit
