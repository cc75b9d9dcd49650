"""Filling an optimizer's state at once. `set_state_dict` fills it at the first step, by generated names."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper


def parameters_of(optimizer: Any) -> list[paddle.Tensor]:
    entries = optimizer._parameter_list
    return [p for entry in entries for p in (entry["params"] if isinstance(entry, dict) else [entry])]


def with_new_state(optimizer: Any, parameters: Iterable[paddle.Tensor]) -> Any:
    """A shallow copy that has initial state for just these parameters. `adopt` makes that the optimizer's."""
    scratch = copy.copy(optimizer)
    scratch._accumulators, scratch._accumulators_holder, scratch._opti_name_list = defaultdict(dict), {}, []
    for name, value in vars(optimizer).items():
        if name == "_master_weights":
            scratch._master_weights = {}
        elif name.startswith("_already_create_accumulat"):  # The versions spell it differently.
            setattr(scratch, name, set())
        elif isinstance(value, dict) and any(str(key).startswith("FP32_") for key in value):
            # The lists of `use_multi_tensor`, which it fills again when they are empty.
            setattr(scratch, name, {key: lists and [[] for _ in lists] for key, lists in value.items()})
    scratch.helper = LayerHelper(type(optimizer).__name__)
    with paddle.no_grad():
        scratch._create_accumulators(paddle.base.framework.default_main_program().global_block(), list(parameters))
    return scratch


def adopt(optimizer: Any, scratch: Any) -> None:
    vars(optimizer).update(vars(scratch))
