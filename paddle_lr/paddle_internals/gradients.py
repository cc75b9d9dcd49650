"""Gradients between the backward pass and the update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import paddle
from paddle import _C_ops
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from .ops import filled, scale_in_place, sum_of_squares

_WIDE = (paddle.float32, paddle.float64)


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Under `MixPrecisionLayer` that is `main_grad`. `grad` is several times slower than `_grad_ivar`."""
    return getattr(parameter, "main_grad", None) if (own := parameter._grad_ivar()) is None else own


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
    """Of all together, with one wait for the device. A sparse gradient may list a row several times."""
    squares = defaultdict(list)
    for tensor in tensors:
        if tensor.is_selected_rows():
            tensor = _C_ops.merge_selected_rows(tensor)._get_tensor_from_selected_rows()
        square = sum_of_squares(tensor if tensor.dtype in _WIDE else tensor.astype("float32"))
        squares[square.dtype].append(square)
    return sum((_C_ops.add_n(own).item() for own in squares.values()), 0.0)


def scale_gradient(gradient: paddle.Tensor, factor: float) -> None:
    """In place. The op takes no sparse gradient, but the tensor of its rows shares their memory."""
    scale_in_place(gradient._get_tensor_from_selected_rows() if gradient.is_selected_rows() else gradient, factor)


def average_over_ranks(parameters: Sequence[paddle.Tensor]) -> None:
    """In large buckets, as Paddle does it after `no_sync`. The same parameters must have gradients on all ranks."""
    fused_allreduce_gradients(list(parameters), None)


@contextmanager
def outside_auto_cast() -> Iterator[None]:
    """Entering `auto_cast(enable=False)` takes as long as a small update, so only if there is one to leave."""
    if paddle.base.framework._dygraph_tracer()._amp_level == paddle.base.core.AmpLevel.O0:
        yield
    else:
        with paddle.amp.auto_cast(enable=False):
            yield
