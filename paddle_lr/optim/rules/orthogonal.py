"""Muon's update of matrices: a pass for the direction, the Newton-Schulz iteration, and a pass for the weight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import paddle

from ...paddle_internals import ops
from ..engine import proof, tensor_ops
from ..engine.buckets import Bucket
from ..engine.fused import FusedStep
from ..kernels.arguments import Shared
from ..kernels.formula import Formula, Value

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_SMALLEST_NORM = 1e-7
# A GPU prefers few launches. On the CPU, a batch that stays in the cache needs no fresh memory either.
_BATCH_ELEMENTS = 2**24
_BATCH_ELEMENTS_ON_CPU = 2**18


class Coefficients(NamedTuple):
    """The direction is a mix of the new momentum and the gradient, times `rate`.

    Where a kernel `adapts`, it makes `rate` the inverse of that mix's norm. The last four are for the later passes.
    """

    rate: Any
    momentum: Any
    momentum_share: Any
    gradient_share: Any
    adapts: Any
    ns_steps: Any
    is_stack: Any
    step_size: Any
    kept_share: Any


class _Step(NamedTuple):
    rate: Any
    kept_share: Any


def _direction(c: Coefficients, w: Value, g: Value, m: Value) -> tuple[Value, Value]:
    m = c.momentum * m + (1 - c.momentum) * g
    return (c.rate * c.momentum_share) * m + (c.rate * c.gradient_share) * g, m


# Its first result does not go to the weight.
DIRECTION = Formula(
    Coefficients,
    ("momentum",),
    _direction,
    measure=lambda *given: _direction(*given)[0],
    trust=lambda c, _, norm: 1 / norm.maximum(_SMALLEST_NORM),
)
_STEP = Formula(_Step, (), lambda c, w, direction: (c.kept_share * w - c.rate * direction,))


def prove(bucket: Bucket, dtype: str, has_average: bool) -> None:
    proof.prove(_first_pass(bucket, dtype))
    proof.prove(_last_pass(bucket, dtype), has_average)


def step(bucket: Bucket, dtype: str, kernels: FusedStep | None, shared: Shared) -> None:
    """Update matrices of one shape, with the iteration in `dtype`."""
    c = bucket.coefficients
    shape = bucket.states[0].shape
    for batch in _batches(bucket):
        count = len(batch.states)
        x = _fused_directions(batch, dtype, kernels, shared) if kernels else tensor_ops.first_results(batch)
        x = ops.reshaped(x, [-1, *shape[1:]] if c.is_stack else [count, shape[0], -1])
        if not kernels or c.is_stack:  # A kernel divides by the norm of a whole tensor.
            x = ops.cast(_normalized(x), dtype)
        x = _orthogonalized(x, c.ns_steps)
        last_pass = _last_pass(batch, dtype)
        if kernels:
            kernels.step_from(x, last_pass, shared)
        else:
            tensor_ops.step([last_pass._replace(gradients=ops.unstacked(x, [count, *shape]))])


def _batches(bucket: Bucket) -> Iterator[Bucket]:
    first = bucket.states[0]
    elements = _BATCH_ELEMENTS_ON_CPU if first.parameter.place.is_cpu_place() else _BATCH_ELEMENTS
    height = max(1, elements // first.size)
    indices = range(len(bucket.states))
    for start in indices[::height]:
        yield bucket.part(indices[start : start + height])


def _first_pass(bucket: Bucket, dtype: str) -> Bucket:
    output = bucket.layout.real if bucket.coefficients.is_stack else dtype
    return bucket._replace(layout=bucket.layout._replace(output=output))


def _last_pass(bucket: Bucket, dtype: str) -> Bucket:
    coefficients = _Step(bucket.coefficients.step_size, bucket.coefficients.kept_share)
    return Bucket(_STEP, bucket.layout._replace(gradient=dtype), coefficients, bucket.states, bucket.gradients)


def _fused_directions(batch: Bucket, dtype: str, kernels: FusedStep, shared: Shared) -> paddle.Tensor:
    batch = _first_pass(batch, dtype)
    rows = ops.uninitialized(batch.gradients[0], [len(batch.states), batch.states[0].size], batch.layout.output)
    kernels.step_into(rows, batch, shared)
    return rows


def _normalized(x: paddle.Tensor) -> paddle.Tensor:
    """Divide each matrix of a batch by its norm."""
    norms = paddle.concat([ops.sum_of_squares(matrix) for matrix in x.unbind()]).sqrt()
    factors = norms.maximum(ops.filled(norms, _SMALLEST_NORM)).reciprocal()
    return ops.reshaped(ops.times_rows(ops.reshaped(x, [len(norms), -1]), ops.reshaped(factors, [-1, 1])), x.shape)


def _orthogonalized(x: paddle.Tensor, steps: int) -> paddle.Tensor:
    """Return each matrix of a batch, whose norm is at most 1, with its singular values moved close to 1."""
    a, b, c = _NEWTON_SCHULZ
    is_tall = x.shape[1] > x.shape[2]
    for _ in range(steps):
        gram = paddle.matmul(x, x, transpose_x=is_tall, transpose_y=not is_tall)  # Over the long side.
        factor = ops.plus_product(b, gram, c, gram, gram)
        x = ops.plus_product(a, x, 1.0, *((x, factor) if is_tall else (factor, x)))
    return x
