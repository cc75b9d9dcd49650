"""Gradients between the backward pass and the update."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from .ops import filled, scale_in_place, scaled, sum_of_squares

_WIDE = (paddle.float32, paddle.float64)
# The square of a larger norm overflows float32. After this factor, that of any finite tensor fits.
LARGEST_NORM = 1.8e19
_SHRINKING = 2.0**-84


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Return the gradient, which is `main_grad` under `MixPrecisionLayer`."""
    gradient = parameter._grad_ivar()  # `grad` is several times slower.
    return getattr(parameter, "main_grad", None) if gradient is None else gradient


def has_main_gradient(parameter: paddle.Tensor) -> bool:
    return hasattr(parameter, "main_grad")


def set_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    if has_main_gradient(parameter):
        parameter.main_grad = gradient
        return
    parameter.clear_gradient(False)
    if gradient is not None:
        parameter.grad = gradient
        parameter._unset_fake_empty()  # Or the next backward pass would replace it, and not add to it.


def zero_gradient(parameter: paddle.Tensor) -> None:
    set_gradient(parameter, filled(parameter, 0, dtype="float32" if has_main_gradient(parameter) else None))


def squared_norm(tensors: Iterable[paddle.Tensor]) -> float:
    """Return the squared norm of all tensors together, with one wait for the device.

    It is finite whenever their float32 elements are.
    """
    tensors = list(tensors)
    total = _sum_of_all_squares(map(_summable, tensors))
    if total == math.inf:
        total = _sum_of_all_squares(scaled(_summable(tensor), _SHRINKING, False) for tensor in tensors) / _SHRINKING**2
    return total


def _summable(tensor: paddle.Tensor) -> paddle.Tensor:
    if tensor.is_selected_rows():  # It may list a row several times.
        tensor = _C_ops.merge_selected_rows(tensor)._get_tensor_from_selected_rows()
    return tensor if tensor.dtype in _WIDE else tensor.astype("float32")


def _sum_of_all_squares(tensors: Iterable[paddle.Tensor]) -> float:
    squares = defaultdict(list)
    for square in map(sum_of_squares, tensors):
        squares[square.dtype].append(square)
    return sum((_C_ops.add_n(same_dtype).item() for same_dtype in squares.values()), 0.0)


def widened_on_cpu(pairs: Sequence[tuple[paddle.Tensor, Any]]) -> list[tuple[paddle.Tensor, Any]]:
    """Give 16-bit gradients as float32 where Paddle has few ops for them."""
    return [
        (parameter, gradient.astype("float32") if _is_half_on_cpu(gradient) else gradient)
        for parameter, gradient in pairs
    ]


def _is_half_on_cpu(gradient: paddle.Tensor | None) -> bool:
    return (
        gradient is not None and gradient.is_dense() and gradient.element_size() == 2 and gradient.place.is_cpu_place()
    )


def scale_gradient(gradient: paddle.Tensor, factor: float) -> None:
    """Scale in place. The op takes no sparse gradient, but the tensor of its rows shares their memory."""
    scale_in_place(gradient._get_tensor_from_selected_rows() if gradient.is_selected_rows() else gradient, factor)


def average_over_ranks(parameters: Sequence[paddle.Tensor]) -> None:
    """Average the gradients in large buckets, as Paddle does after `no_sync`.

    The same parameters must have gradients on all ranks.
    """
    fused_allreduce_gradients(list(parameters), None)


@contextmanager
def outside_auto_cast() -> Iterator[None]:
    """Turn `auto_cast` off only if it is on: entering `auto_cast(enable=False)` takes as long as a small update."""
    if paddle.base.framework._dygraph_tracer()._amp_level == paddle.base.core.AmpLevel.O0:
        yield
    else:
        with paddle.amp.auto_cast(enable=False):
            yield
