"""Filling an optimizer's state at once. `set_state_dict` fills it at the first step, by generated names."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    """Paddle takes either groups or tensors, by the first entry."""
    entries = optimizer._parameter_list
    if entries and isinstance(entries[0], dict):
        return [parameter for group in entries for parameter in group["params"]]
    return list(entries)


def with_state_for(optimizer: Any, parameters: Sequence[paddle.Tensor]) -> Any:
    """Return a shallow copy with state for just these parameters. `adopt` makes that the optimizer's.

    It shares the tensors that the optimizer already has for them, and only the others are new.
    """
    scratch = copy.copy(optimizer)
    names = {parameter.name for parameter in parameters}
    all_masters = vars(optimizer).get("_master_weights", {})
    masters = {name: master for name, master in all_masters.items() if name in names}
    owners = names | {master.name for master in masters.values()}
    scratch._accumulators = defaultdict(dict)
    for slot, by_owner in optimizer._accumulators.items():
        kept = {owner: tensor for owner, tensor in by_owner.items() if owner in owners}
        if kept:
            scratch._accumulators[slot] = kept
    scratch._accumulators_holder = {}
    scratch._opti_name_list = []
    for name, value in vars(optimizer).items():
        if name == "_master_weights":
            scratch._master_weights = masters
        elif name.startswith("_already_create_accumulat"):  # The versions spell it differently.
            setattr(scratch, name, value & names)
        elif isinstance(value, dict) and any(str(key).startswith("FP32_") for key in value):
            # The lists of `use_multi_tensor`, which it fills again when they are empty.
            setattr(scratch, name, {key: lists and [[] for _ in lists] for key, lists in value.items()})
    scratch.helper = LayerHelper(type(optimizer).__name__)
    creator = scratch
    if is_under_shard_optimizer(optimizer):  # That wrapper places the state, and has no attributes of its own.
        creator = object.__new__(paddle.distributed.auto_parallel.api._ShardOptimizer)
        vars(creator)["_inner_opt"] = scratch
    with paddle.no_grad():
        creator._create_accumulators(paddle.base.framework.default_main_program().global_block(), list(parameters))
    return scratch


def add_master(optimizer: Any, parameter: paddle.Tensor, moves_state: bool) -> None:
    """Give a parameter a master weight, and with `moves_state` move its state to the master's name.

    Paddle makes a master only with a parameter's first state, and keeps that state under the master's name.
    """
    master = optimizer._create_master_weight(parameter)
    if moves_state:
        _move_state(optimizer, parameter.name, master.name)


def drop_master(optimizer: Any, parameter: paddle.Tensor) -> None:
    master = optimizer._master_weights.pop(parameter.name)
    _move_state(optimizer, master.name, parameter.name)


def widen_state(optimizer: Any, master: paddle.Tensor) -> None:
    """Cast the 16-bit state of a master weight to float32.

    ASGD and Rprop keep their state in the 16 bits of the parameter, which their op on a master cannot read.
    """
    for by_owner in optimizer._accumulators.values():
        state = by_owner.get(master.name)
        if state is not None and state.element_size() == 2:
            by_owner[master.name] = state.astype("float32")
            by_owner[master.name].name = state.name


def _move_state(optimizer: Any, old_owner: str, new_owner: str) -> None:
    for by_owner in optimizer._accumulators.values():
        if old_owner in by_owner:
            state = by_owner.pop(old_owner)
            by_owner[new_owner] = state
            state.name = new_owner + state.name.removeprefix(old_owner)


def is_under_shard_optimizer(optimizer: Any) -> bool:
    return "_shard_fn" in vars(optimizer)


def adopt(optimizer: Any, scratch: Any) -> None:
    vars(optimizer).update(vars(scratch))


def forget_loaded_state(optimizer: Any) -> None:
    """Drop what `set_state_dict` has left. Paddle would look there for each parameter that has no state yet."""
    optimizer._accumulators_holder = {}
