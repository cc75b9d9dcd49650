"""Save, check and load the state that one of our rules keeps for each parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import paddle

from ...config.errors import shown
from ...paddle_internals.dtypes import as_array, dtype_of
from ...paddle_internals.ops import cast, copy_to
from ...paddle_internals.sharding import local_tensor, may_be_sliced
from ..engine.parameter_state import ParameterState, layout_of
from ..state import COMPACT_UPDATES, MASTER, Commit, SlotKind, TensorState, without_compact_count


def saved_slots(state: ParameterState, updates: int) -> dict[str, paddle.Tensor]:
    if state.rule.formula.copies:
        state.take_up_writes()
    slots = {}
    if state.has_moved:
        if state.master is not None:
            slots[MASTER] = state.master
        slots.update(zip(state.rule.formula.states, state.slots))
        if state.is_compact:
            slots[COMPACT_UPDATES] = paddle.to_tensor([updates], "float64", paddle.CPUPlace())
    number_slots = [slot for slot in state.rule.slots(dtype_of(state.whole)) if slot.kind is SlotKind.NUMBER]
    for slot, number in zip(number_slots, state.numbers):
        slots[slot.name] = paddle.to_tensor([number], slot.dtype, paddle.CPUPlace())
    return slots


def stage_states(saved: TensorState, states: Mapping[paddle.Tensor, ParameterState]) -> Commit:
    """Check a state. Nothing changes until the result is called, which copies it one tensor at a time."""
    for parameter, state in states.items():
        _check_saved(without_compact_count(saved.get(parameter, {})), state)

    def commit() -> None:
        for parameter, state in states.items():
            _restore(state, saved.get(parameter, {}))

    return commit


def saved_updates(saved: TensorState) -> int:
    """Return the number of updates that a compact state has. Any other state has 0."""
    counts = (slots[COMPACT_UPDATES] for slots in saved.values() if COMPACT_UPDATES in slots)
    return max((int(as_array(count).item()) for count in counts), default=0)


def _restore(state: ParameterState, saved: Mapping[str, Any]) -> None:
    formula = state.rule.formula
    place = local_tensor(state.whole).place
    layout = layout_of(state.whole, state.whole, True, state.is_compact)
    state.restore([], None, ())  # The old state goes first, so that the device never has both.
    slots = []
    for name, dtype in zip(formula.states, layout.state_dtypes(formula)):
        if name in saved:
            slot = copy_to(saved[name], place)
            slots.append(cast(slot, dtype) if "bfloat16" in (dtype, dtype_of(slot)) else slot)
    takes_master = MASTER in saved and (layout.has_master or not state.is_compact)
    numbers = tuple(float(as_array(saved[name]).item()) for name in state.rule.numbers if name in saved)
    state.restore(slots, copy_to(saved[MASTER], place) if takes_master else None, numbers)
    state.progress.has_moved |= COMPACT_UPDATES in saved  # SGD has nothing else.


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
