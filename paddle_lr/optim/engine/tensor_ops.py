"""The default step, on Paddle's ops. Small tensors of one shape are stacked, and large ones are split."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import paddle

from ...paddle_internals import ops
from .buckets import Bucket, ParameterState
from .in_place import Bound

# Smaller blocks lose more to the cost of each op than they gain from the cache.
_BLOCK_ELEMENTS = 2**19
_SMALL_ELEMENTS = 2**13
_STACK_ELEMENTS = 2**18
_FEWEST_STACKED = 4


def prove(state: ParameterState) -> None:
    is_unguarded = state.kind.layout.parameter == "bfloat16" and state.master is None
    if is_unguarded and state.parameter.place.is_cpu_place() and cpu_truncates_to_bfloat16():
        raise state.refusal(
            "would shrink at every step, as this Paddle truncates to bfloat16; leave multi_precision on"
        )


@cache
def cpu_truncates_to_bfloat16() -> bool:
    return paddle.to_tensor([0.9999], "float32", paddle.CPUPlace()).astype("bfloat16").astype("float32").item() < 1


def step(buckets: Sequence[Bucket]) -> None:
    for bucket in buckets:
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
                if len(chosen) < _FEWEST_STACKED:
                    alone += chosen
                else:
                    _step_stacked(bucket.part(chosen))
        if alone:
            _step_each(bucket.part(alone))


def squares(bucket: Bucket) -> np.ndarray:
    """Return a row for each tensor, with the squares of the two norms that its trust ratio needs."""
    return paddle.stack(_squares_of_each(bucket), 1).numpy()


def _step_stacked(bucket: Bucket) -> None:
    """Update the tensors as rows of one matrix. That leaves one op for each tensor, which writes its weight."""
    coefficients, states, gradients = bucket
    layout = bucket.kind.layout
    programs = bucket.kind.formula.programs
    shape = [len(states), *states[0].shape]
    weights = [state.master if layout.has_master else state.parameter for state in states]
    columns = (weights, gradients, *zip(*[state.slots for state in states]))
    tensors = [ops.cast(ops.stacked_rows(column), layout.real) for column in columns]
    if bucket.adapts:
        (measured,) = Bound(programs["measure"], coefficients)(*tensors)
        coefficients = coefficients._replace(rate=_trusted_rates(bucket, *map(ops.row_squares, (tensors[0], measured))))
    weight, *stacked = Bound(programs["update"], coefficients, may_overwrite=True)(*tensors)
    for state, new in zip(states, ops.unstacked(ops.cast(weight, layout.parameter), shape)):
        ops.overwrite(state.parameter, new)
    if layout.has_master:
        for state, new in zip(states, ops.unstacked(weight, shape)):
            ops.overwrite(state.master, new)
    for state, *new_tensors in zip(states, *[ops.unstacked(rows, shape) for rows in stacked]):
        state.slots = new_tensors


def _step_each(bucket: Bucket) -> None:
    coefficients, states, gradients = bucket
    programs = bucket.kind.formula.programs
    if not bucket.adapts:
        updates: Any = [Bound(programs["update"], coefficients, may_overwrite=True)] * len(states)
    else:
        rates = _trusted_rates(bucket, *_squares_of_each(bucket))
        updates = Bound(programs["update"], coefficients._replace(rate=rates), may_overwrite=True).split()
    for state, gradient, update in zip(states, gradients, updates):
        _update(update, state, gradient)


def _trusted_rates(bucket: Bucket, weight_squares: paddle.Tensor, other_squares: paddle.Tensor) -> paddle.Tensor:
    trust = Bound(bucket.kind.formula.programs["trust"], bucket.coefficients)
    return trust(weight_squares.sqrt(), other_squares.sqrt())[0]


def _squares_of_each(bucket: Bucket) -> list[paddle.Tensor]:
    measure = Bound(bucket.kind.formula.programs["measure"], bucket.coefficients)
    pairs = [_squares(measure, state, gradient) for state, gradient in zip(bucket.states, bucket.gradients)]
    return [paddle.concat(column) for column in zip(*pairs)]


def _squares(measure: Bound, state: ParameterState, gradient: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    weight = state.weight()
    is_one_pass = not state.kind.formula.programs["measure"].steps and gradient.dtype == weight.dtype
    parts: Any = [[weight, gradient, *state.slots]] if is_one_pass else _blocks(state, weight, gradient)
    blocks = [ops.sum_of_squares(measure(*part)[0]) for part in parts]
    return ops.sum_of_squares(weight), blocks[0] if len(blocks) == 1 else paddle.add_n(blocks)


def _update(update: Bound, state: ParameterState, gradient: paddle.Tensor) -> None:
    weight = state.weight()
    for block in _blocks(state, weight, gradient):
        for old, new in zip((block[0], *block[2:]), update(*block)):
            if new is not old:
                ops.overwrite(old, new)
    if weight is not state.parameter:
        ops.overwrite(state.parameter, weight.astype(state.parameter.dtype))


def _blocks(state: ParameterState, weight: paddle.Tensor, gradient: paddle.Tensor) -> Iterator[list[paddle.Tensor]]:
    """Yield matching views that stay in a CPU's cache for all passes of an update. A GPU prefers few launches."""
    is_split = state.size > 2 * _BLOCK_ELEMENTS and weight.place.is_cpu_place()
    height = max(1, _BLOCK_ELEMENTS * state.shape[0] // state.size) if is_split else 0
    starts = range(0, state.shape[0], height) if is_split else [0]
    layout = state.kind.layout
    for first in starts:
        block = [weight, gradient, *state.slots]
        if is_split:
            block = [ops.rows_of(tensor, first, min(first + height, state.shape[0])) for tensor in block]
        if layout.gradient != layout.real:
            block[1] = block[1].astype(layout.real)
        yield block
