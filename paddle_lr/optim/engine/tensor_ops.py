"""The default step, on Paddle's ops. Small tensors of one shape are stacked, and large ones are split."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import paddle

from ...paddle_internals import ops
from .buckets import Bucket
from .in_place import Bound, op_count
from .parameter_state import ParameterState
from .survey import are_same

# Smaller blocks lose more to the cost of each op than they gain from the cache.
_BLOCK_ELEMENTS = 2**19
_SMALL_ELEMENTS = 2**13
_STACK_ELEMENTS = 2**18
_FEWEST_STACKED = 4
_OPS_OF_A_SHORT_RULE = 4


def prove(bucket: Bucket) -> None:
    state = bucket.states[0]
    is_unguarded = bucket.layout.parameter == "bfloat16" and state.master is None
    if is_unguarded and state.parameter.place.is_cpu_place() and cpu_truncates_to_bfloat16():
        raise state.refusal(
            "would shrink at every step, as this Paddle truncates to bfloat16; leave multi_precision on"
        )


@cache
def cpu_truncates_to_bfloat16() -> bool:
    return paddle.to_tensor([0.9999], "float32", paddle.CPUPlace()).astype("bfloat16").astype("float32").item() < 1


def step(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
        fewest = _fewest_stacked(bucket)
        by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
        alone: list[int] = []
        for index, state in enumerate(bucket.states):
            if state.shape and state.size <= _SMALL_ELEMENTS:
                by_shape[tuple(state.shape)].append(index)
            else:
                alone.append(index)
        for shape, indices in by_shape.items():
            height = _STACK_ELEMENTS // math.prod(shape)
            for first in range(0, len(indices), height):
                chosen = indices[first : first + height]
                if len(chosen) < fewest:
                    alone += chosen
                else:
                    _step_stacked(bucket.part(chosen))
        if alone:
            _step_each(bucket.part(alone))


def _fewest_stacked(bucket: Bucket) -> int:
    """Each stack finds its own trust ratios, which takes more ops than a few tensors of a short rule have in all."""
    is_short = op_count(bucket.formula.programs["update"], bucket.formula.width) <= _OPS_OF_A_SHORT_RULE
    return _FEWEST_STACKED * (8 if bucket.adapts and is_short else 1)


def squares(bucket: Bucket) -> np.ndarray:
    """Return a row for each tensor, with the squares of the two norms that its trust ratio needs."""
    return paddle.stack(_squares_of_each(bucket), 1).numpy()


def first_results(bucket: Bucket) -> paddle.Tensor:
    """Update only the slots of tensors of one shape, and return the formula's first results as the rows of a matrix.

    That result must not be a new value of the weight.
    """
    formula, layout, coefficients, states, gradients = bucket
    update = Bound(formula.programs["update"], coefficients, may_overwrite=True)
    weights = [state.master if layout.has_master else state.parameter for state in states]
    columns = (weights, gradients, *zip(*[state.slots for state in states]))
    needs_weight = formula.programs["update"].reads(formula.width)

    def rows_of(column: Sequence[paddle.Tensor]) -> paddle.Tensor:
        return ops.cast(column[0] if len(column) == 1 else ops.stacked_rows(column), layout.real)

    others = list(map(rows_of, columns[1:]))
    result, *new_slots = update(rows_of(weights) if needs_weight else None, *others)
    for slots, new in zip(columns[2:], new_slots):
        if new is not slots[0]:
            for slot, values in zip(slots, ops.unstacked(new, [len(states), *states[0].shape])):
                ops.overwrite(slot, values)
    return ops.reshaped(result, [len(states), -1])


def _step_stacked(bucket: Bucket) -> None:
    """Update the tensors as rows of one matrix. That leaves one op for each tensor, which writes its weight."""
    formula, layout, coefficients, states, gradients = bucket
    programs = formula.programs
    shape = [len(states), *states[0].shape]
    weights = [state.master if layout.has_master else state.parameter for state in states]
    slots = _stacked_slots(states) if formula.states else []
    tensors = [*(ops.cast(ops.stacked_rows(column), layout.real) for column in (weights, gradients)), *slots]
    if bucket.adapts:
        (measured,) = Bound(programs["measure"], coefficients)(*tensors)
        coefficients = coefficients._replace(rate=_trusted_rates(bucket, *map(ops.row_squares, (tensors[0], measured))))
    weight, *stacked = Bound(programs["update"], coefficients, may_overwrite=True)(*tensors)
    for state, new in zip(states, ops.unstacked(ops.cast(weight, layout.parameter), shape)):
        ops.overwrite(state.parameter, new)
    if layout.has_master:
        for state, new in zip(states, ops.unstacked(weight, shape)):
            ops.overwrite(state.master, new)
    if stacked and not (states[0].stacks is slots and are_same(stacked, slots)):
        for state, new_slots in zip(states, zip(*[ops.unstacked(rows, shape) for rows in stacked])):
            state.slots = list(new_slots)
            state.stacks = []
        states[0].stacks = stacked


def _stacked_slots(states: Sequence[ParameterState]) -> list[paddle.Tensor]:
    """Return a matrix for each slot. If the slots are still views of the last update's matrices, return those."""
    columns = list(zip(*[state.slots for state in states]))
    stacks = states[0].stacks
    if stacks and all(map(_are_rows_of, columns, stacks)):
        return stacks
    return list(map(ops.stacked_rows, columns))


def _are_rows_of(tensors: Sequence[paddle.Tensor], matrix: paddle.Tensor) -> bool:
    height, width = matrix.shape
    stride = width * matrix.element_size()
    first = matrix.data_ptr()
    return list(map(paddle.Tensor.data_ptr, tensors)) == list(range(first, first + height * stride, stride))


def _slots(bucket: Bucket, state: ParameterState) -> list[paddle.Tensor]:
    """Return the slots that the bucket's formula works on. The last pass of a rule with several has none."""
    return state.slots if bucket.formula.states else []


def _step_each(bucket: Bucket) -> None:
    formula, _, coefficients, states, gradients = bucket
    programs = formula.programs
    if not bucket.adapts:
        updates: Any = [Bound(programs["update"], coefficients, may_overwrite=True)] * len(states)
    else:
        rates = _trusted_rates(bucket, *_squares_of_each(bucket))
        updates = Bound(programs["update"], coefficients._replace(rate=rates), may_overwrite=True).split()
    for state, gradient, update in zip(states, gradients, updates):
        _update(update, state, [gradient, *_slots(bucket, state)])


def _trusted_rates(bucket: Bucket, weight_squares: paddle.Tensor, other_squares: paddle.Tensor) -> paddle.Tensor:
    trust = Bound(bucket.formula.programs["trust"], bucket.coefficients)
    return trust(weight_squares.sqrt(), other_squares.sqrt())[0]


def _squares_of_each(bucket: Bucket) -> list[paddle.Tensor]:
    program = bucket.formula.programs["measure"]
    layout = bucket.layout
    if program.outputs == (bucket.formula.width + 1,) and layout.gradient == layout.real:  # It is the gradient itself.
        squares_of: Any = lambda _, gradient: ops.sum_of_squares(gradient)  # noqa: E731
    else:
        squares_of = partial(_measured_squares, Bound(program, bucket.coefficients))
    pairs = [
        (ops.sum_of_squares(state.weight()), squares_of(state, gradient))
        for state, gradient in zip(bucket.states, bucket.gradients)
    ]
    return [ops.concatenated(column) for column in zip(*pairs)]


def _measured_squares(measure: Bound, state: ParameterState, gradient: paddle.Tensor) -> paddle.Tensor:
    blocks = _blocks(state, [state.weight(), gradient, *state.slots])
    squares = [ops.sum_of_squares(measure(*block)[0]) for block in blocks]
    return squares[0] if len(squares) == 1 else paddle.add_n(squares)


def _update(update: Bound, state: ParameterState, others: list[paddle.Tensor]) -> None:
    """`others` are the gradient and the slots."""
    weight = state.weight()
    for block in _blocks(state, [weight, *others]):
        results = update(*block)
        del block[1]
        for old, new in zip(block, results):
            if new is not old:
                ops.overwrite(old, new)
    if weight is not state.parameter:
        ops.overwrite(state.parameter, weight.astype(state.parameter.dtype))


def _blocks(state: ParameterState, tensors: list[paddle.Tensor]) -> Iterable[list[paddle.Tensor]]:
    """Return matching views that stay in a CPU's cache for all passes of an update. A GPU prefers few launches.

    `tensors` are the weight, the gradient and the slots.
    """
    blocks: Iterable[list[paddle.Tensor]] = [tensors]
    if state.size > 2 * _BLOCK_ELEMENTS and tensors[0].place.is_cpu_place():
        rows = state.shape[0]
        height = max(1, _BLOCK_ELEMENTS * rows // state.size)
        bounds = ((first, min(first + height, rows)) for first in range(0, rows, height))
        blocks = ([ops.rows_of(tensor, *ends) for tensor in tensors] for ends in bounds)
    if tensors[1].element_size() == tensors[0].element_size():
        return blocks
    return ([weight, ops.cast(gradient, state.layout.real), *slots] for weight, gradient, *slots in blocks)
