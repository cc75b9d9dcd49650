"""The saved state of our optimizers. As in Paddle's, it is keyed by the parameters' generated names."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import paddle

from ...config.errors import shown
from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.ops import as_array, copy_to
from ...paddle_internals.sharding import may_be_sliced, resident
from ..state import MASTERS, by_parameter, without_aliases
from .buckets import ParameterState

_MASTER = "master"
Saved = Mapping[paddle.Tensor, Mapping[str, Any]]


def dump(slots: Collection[ParameterState]) -> dict[str, Any]:
    _check_names(slots)
    state: dict[str, Any] = {}
    for slot in slots:
        rule, prefix = slot.rule, slot.whole.name
        if rule.copies:
            slot.take_up_writes()
        if slot.has_moved and slot.master is not None:
            state.setdefault(MASTERS, {})[prefix] = slot.master
            if rule.is_paddles:  # Paddle finds the moments by the name of the master weight.
                prefix = slot.master.name = f"{prefix}_fp32_master_0"
        dtype = "float32" if rule.is_paddles and dtype_of(slot.whole) != "float64" else "float64"
        numbers = [paddle.to_tensor([number], dtype, paddle.CPUPlace()) for number in slot.numbers]
        named = (*zip(rule.formula.states, slot.states if slot.has_moved else ()), *zip(rule.numbers, numbers))
        state |= {f"{prefix}_{name}_0": tensor for name, tensor in named}
    return state


def sorted_by_parameter(state: Mapping[str, Any], slots: Collection[ParameterState]) -> Saved:
    _check_names(slots)
    by_name = {slot.whole.name: slot for slot in slots}
    try:
        found = by_parameter(without_aliases(state), {name: name for name in by_name})
    except ValueError as error:
        raise ValueError(
            f"the state is for other parameters or another optimizer: {error}. "
            "Build the model and the optimizer as in the saved run"
        ) from None
    return {by_name[name].whole: own for name, own in found.items()}


def staged(saved: Saved, slots: Collection[ParameterState]) -> Callable[[], None]:
    """Check a state. Nothing changes until the result is called, which copies it one tensor at a time."""
    for slot in slots:
        _check(saved.get(slot.whole, {}), slot)

    def commit() -> None:
        for slot in slots:
            own, place = saved.get(slot.whole, {}), resident(slot.whole).place
            slot.restore([], None, ())  # The old state goes first, so that the device never has both.
            slot.restore(
                [copy_to(own[name], place) for name in slot.rule.formula.states if name in own],
                copy_to(own[_MASTER], place) if _MASTER in own else None,
                tuple(float(as_array(own[name]).item()) for name in slot.rule.numbers if name in own),
            )

    return commit


def _check_names(slots: Collection[ParameterState]) -> None:
    for name, count in Counter(slot.whole.name for slot in slots).items():
        if count > 1:
            raise ValueError(f"{count} parameters have the name {name}, so their states cannot be told apart")


def _check(saved: Mapping[str, Any], slot: ParameterState) -> None:
    rule, given = slot.rule, saved.keys() - {_MASTER}
    needed = {*rule.formula.states, *rule.numbers}
    if given and given != needed and not (rule.counts_idle_steps and given == set(rule.numbers)):
        raise slot.refusal(
            f"has the state {shown(sorted(given))}, but this optimizer keeps {shown(sorted(needed))}; "
            "to change the optimizer, load only the model, with optimizer=None"
        )
    for name in saved:
        shape = list(saved[name].shape)
        if name in rule.numbers and math.prod(shape) != 1:
            raise slot.refusal(f"has one number as its {name}, but the state has the shape {shape}")
        # The length of a slice is checked at the first update.
        if (
            name not in rule.numbers
            and shape != slot.whole.shape
            and not (len(shape) == 1 and may_be_sliced(slot.whole))
        ):
            raise slot.refusal(f"has the shape {list(slot.whole.shape)}, but its state has {shape}")
