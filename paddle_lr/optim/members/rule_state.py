"""Save, check and load the state that one of our rules keeps for each parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import paddle

from ...config.errors import shown
from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.ops import as_array, copy_to
from ...paddle_internals.sharding import local_tensor, may_be_sliced
from ..engine.buckets import ParameterState
from ..state import MASTER, Commit, SlotKind, TensorState


def saved_slots(state: ParameterState) -> dict[str, paddle.Tensor]:
    if state.rule.copies:
        state.take_up_writes()
    slots = {}
    if state.has_moved:
        if state.master is not None:
            slots[MASTER] = state.master
        slots.update(zip(state.rule.formula.states, state.slots))
    number_slots = [slot for slot in state.rule.slots(dtype_of(state.whole)) if slot.kind is SlotKind.NUMBER]
    for slot, number in zip(number_slots, state.numbers):
        slots[slot.name] = paddle.to_tensor([number], slot.dtype, paddle.CPUPlace())
    return slots


def stage_states(saved: TensorState, states: Mapping[paddle.Tensor, ParameterState]) -> Commit:
    """Check a state. Nothing changes until the result is called, which copies it one tensor at a time."""
    for parameter, state in states.items():
        _check_saved(saved.get(parameter, {}), state)

    def commit() -> None:
        for parameter, state in states.items():
            slots = saved.get(parameter, {})
            place = local_tensor(parameter).place
            state.restore([], None, ())  # The old state goes first, so that the device never has both.
            state.restore(
                [copy_to(slots[name], place) for name in state.rule.formula.states if name in slots],
                copy_to(slots[MASTER], place) if MASTER in slots else None,
                tuple(float(as_array(slots[name]).item()) for name in state.rule.numbers if name in slots),
            )

    return commit


def _check_saved(saved: Mapping[str, Any], state: ParameterState) -> None:
    rule = state.rule
    kinds = {slot.name: slot.kind for slot in rule.slots(dtype_of(state.whole))}
    given = saved.keys() - {MASTER}
    has_only_idled = rule.counts_idle_steps and given == set(rule.numbers)
    if given and given != kinds.keys() and not has_only_idled:
        raise state.refusal(
            f"has the state {shown(sorted(given))}, but this optimizer keeps {shown(sorted(kinds))}; "
            "to change the optimizer, load only the model, with optimizer=None"
        )
    for name, value in saved.items():
        shape = list(value.shape)
        may_be_slice = len(shape) == 1 and may_be_sliced(state.whole)  # Its length is checked at the first update.
        if kinds.get(name) is SlotKind.NUMBER:
            if math.prod(shape) != 1:
                raise state.refusal(f"has one number as its {name}, but the state has the shape {shape}")
        elif shape != state.whole.shape and not may_be_slice:
            raise state.refusal(f"has the shape {list(state.whole.shape)}, but its state has {shape}")
