"""Ops that Paddle's public functions lack, or wrap in too much."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
import xxhash
from paddle import _C_ops

# Our loader wraps the collate function, and `paddle.io` does not export its default one.
from paddle.io.dataloader.collate import default_collate_fn as default_collate_fn

from .dtypes import as_array, dtype_of, read_only_array


def filled(like: paddle.Tensor, value: float, *, shape: Any = None, dtype: Any = None) -> paddle.Tensor:
    """Return a constant tensor on the device of `like`. `paddle.full` and `full_like` use the current device."""
    if dtype is None:
        dtype = like.dtype
    elif isinstance(dtype, str):
        dtype = getattr(paddle, dtype)
    return _C_ops.full(like.shape if shape is None else shape, float(value), dtype, like.place)


def uninitialized(like: paddle.Tensor, shape: list[int], dtype: Any) -> paddle.Tensor:
    return _C_ops.empty(shape, getattr(paddle, dtype), like.place)


def reshaped(tensor: paddle.Tensor, shape: list[int]) -> paddle.Tensor:
    """Return a tensor that shares the memory, without the public function's checks."""
    return _C_ops.reshape(tensor, shape)


def plus_product(beta: float, base: paddle.Tensor, alpha: float, left: paddle.Tensor, right: paddle.Tensor) -> Any:
    """Return `beta * base + alpha * left @ right` for batches of matrices, with no temporary."""
    if hasattr(_C_ops, "baddbmm") and base.element_size() < 8:  # Paddle 2 lacks it, and its factors are float32.
        return paddle.baddbmm(base, left, right, beta=beta, alpha=alpha)
    total = _C_ops.add_(scaled(paddle.matmul(left, right), alpha / beta, True), base)
    return scaled(total, beta, True)


def cast(tensor: paddle.Tensor, dtype: str) -> paddle.Tensor:
    """Cast only if the dtype differs. Paddle 2.6 makes a copy even if it is the same."""
    wanted = getattr(paddle, dtype)
    return tensor if tensor.dtype == wanted else _C_ops.cast(tensor, wanted)


def cast_array(array: np.ndarray, dtype: str) -> np.ndarray:
    """Cast an array, and round as a tensor would. NumPy has no bfloat16."""
    return array if dtype_of(array) == dtype else paddle.to_tensor(array, place=paddle.CPUPlace()).astype(dtype).numpy()


def copy_of(tensor: paddle.Tensor) -> paddle.Tensor:
    return _C_ops.assign(tensor.detach())


def alias_of(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return another tensor with the same memory. It keeps that memory whatever happens to the first."""
    alias = paddle.Tensor()
    alias.get_tensor()._share_data_with(tensor.get_tensor())
    return alias


def concatenated(vectors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    return _C_ops.concat(list(vectors), 0)


def joined(tensors: Sequence[paddle.Tensor], dtype: str) -> paddle.Tensor:
    """Return the elements of all tensors in one new vector."""
    return concatenated([flattened(cast(tensor, dtype)) for tensor in tensors])


def flattened(tensor: paddle.Tensor) -> paddle.Tensor:
    dimensions = tensor.ndim
    if dimensions == 0:  # To reshape one number, Paddle would launch a copy.
        return _C_ops.unsqueeze(tensor, [0])
    return tensor if dimensions == 1 else _C_ops.reshape(tensor, [-1])


def divided(vector: paddle.Tensor, shapes: Sequence[list[int]]) -> list[paddle.Tensor]:
    """Undo `joined`."""
    parts = _C_ops.split(vector, list(map(math.prod, shapes)), 0)
    return list(map(_C_ops.reshape, parts, shapes))


def uploaded(numbers: Sequence[float], like: paddle.Tensor, dtype: str) -> paddle.Tensor:
    """Return a vector on the device of `like`. `paddle.to_tensor` would wait for all that the device has to do."""
    vector = uninitialized(like, [len(numbers)], dtype)
    _C_ops.assign_value_(vector, [len(numbers)], vector.dtype, list(map(float, numbers)), like.place)
    return vector


def copy_to(value: Any, place: Any) -> paddle.Tensor:
    """Copy a tensor or an array through NumPy, so that the copy never shares memory with it."""
    return paddle.to_tensor(as_array(value), place=place)


def on_current_device(tensor: paddle.Tensor) -> paddle.Tensor:
    """Move a tensor that is on the CPU to the current device."""
    if not tensor.place.is_cpu_place() or paddle.get_device() == "cpu":
        return tensor
    return tensor._copy_to(paddle.framework._current_expected_place(), True)


def fill_from(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """Overwrite the tensor's first elements in place. `set_value` would move it to the current device."""
    if array.size:
        target = tensor if array.size == math.prod(tensor.shape) else rows_of(tensor, 0, array.size)
        target.get_tensor().set(array.reshape(target.shape), _typed(tensor.place))


def _typed(place: Any) -> Any:
    """Return the place as the class of its kind of device, which is all that `set` takes."""
    if place.is_cpu_place():
        return paddle.CPUPlace()
    if place.is_gpu_place():
        return paddle.CUDAPlace(place.gpu_device_id())
    return paddle.framework._current_expected_place()


def elementwise(op: str, is_in_place: bool) -> Callable[..., paddle.Tensor]:
    """Return the op without the public function's checks. Only the common ops are in place in every version."""
    return getattr(_C_ops, f"{op}_" if is_in_place and op in ("add", "subtract", "sqrt") else op)


def scaled(tensor: paddle.Tensor, factor: float, is_in_place: bool) -> paddle.Tensor:
    return (_C_ops.scale_ if is_in_place else _C_ops.scale)(tensor, float(factor), 0.0, True)


def stacked_rows(tensors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Return a new matrix, with a row for each tensor. They have one shape."""
    return _C_ops.reshape_(_C_ops.concat(list(tensors), 0), [len(tensors), -1])


def unstacked(rows: paddle.Tensor, shape: list[int]) -> list[paddle.Tensor]:
    """Split a matrix into a tensor for each row. `shape` starts with the number of rows. The results may be views."""
    return _C_ops.unbind(_C_ops.reshape(rows, shape), 0)


def row_squares(rows: paddle.Tensor) -> paddle.Tensor:
    """Return a column with each row's sum of squares.

    On the CPU a product is several times faster than a sum; a GPU may round its factors.
    """
    if not rows.place.is_cpu_place():
        return (rows * rows).sum(1, keepdim=True)
    vectors = _C_ops.reshape(rows, [rows.shape[0], 1, -1])
    return _C_ops.reshape(_C_ops.matmul(vectors, vectors, False, True), [-1, 1])


def times_rows(rows: paddle.Tensor, factors: paddle.Tensor) -> paddle.Tensor:
    """Multiply the rows by `factors`, which is a column or one number.

    On the CPU a product of matrices is three times faster than a broadcast.
    """
    if not factors.ndim or not rows.place.is_cpu_place():
        return _C_ops.multiply(rows, factors)
    shape = [rows.shape[0], 1, -1]
    product = _C_ops.matmul(_C_ops.reshape(factors, shape), _C_ops.reshape(rows, shape), False, False)
    return _C_ops.reshape_(product, rows.shape)


def current_stream(gpu: int) -> int:
    """Return the stream's handle in CUDA. `paddle.device.cuda.current_stream` is deprecated."""
    return paddle.device.current_stream(paddle.CUDAPlace(gpu)).stream_base.cuda_stream


# `linalg.norm`, `p_norm` and `dot` are several percent off on tens of millions of float32 elements.
sum_of_squares = _C_ops.squared_l2_norm


def scale_in_place(tensor: paddle.Tensor, factor: float) -> None:
    """`Tensor.scale_` takes longer to check its arguments than a small tensor takes to scale."""
    _C_ops.scale_(tensor, factor, 0.0, True)


def fill_in_place(tensor: paddle.Tensor, value: float) -> None:
    """`Tensor.fill_` takes longer to check its arguments than a small tensor takes to fill."""
    _C_ops.fill_(tensor, value)


def subtract_multiple(tensor: paddle.Tensor, other: paddle.Tensor, factor: paddle.Tensor) -> paddle.Tensor:
    """Compute `tensor -= factor * other`, and return `tensor`.

    Only SGD's op does it in one pass, with no temporary and `factor` on the device.
    """
    _C_ops.sgd_(tensor, factor, other, None, False)
    return tensor


def plus_multiple(tensor: paddle.Tensor, factor: float, other: paddle.Tensor) -> paddle.Tensor:
    """Return `tensor + factor * other`, with the ops of `L2Decay` but not its checks. `tensor` may be sparse."""
    return _C_ops.add_n([tensor, _C_ops.scale(other, factor, 0.0, True)])


def overwrite(tensor: paddle.Tensor, source: paddle.Tensor) -> None:
    """Copy `source` into `tensor` on the device. `set_value` goes through the host."""
    _C_ops.assign_out_(source, tensor)


@contextmanager
def widened(parameter: paddle.Tensor, master: paddle.Tensor, is_updated: bool) -> Iterator[None]:
    """Let a 16-bit parameter be its float32 master. If it `is_updated` meanwhile, it takes the new values."""
    narrow = filled(parameter, 0, shape=[1])
    narrow.get_tensor()._share_data_with(parameter.get_tensor())
    parameter.get_tensor()._share_data_with(master.get_tensor())
    try:
        yield
        if parameter.data_ptr() != master.data_ptr():  # The update has given it new memory.
            overwrite(master, parameter.detach())
    finally:
        parameter.get_tensor()._share_data_with(narrow.get_tensor())
    if is_updated:
        overwrite(parameter, master.astype(parameter.dtype))


def dense(gradient: paddle.Tensor, parameter: paddle.Tensor) -> paddle.Tensor:
    """Return an embedding's sparse gradient as a dense one. Few other ops take a sparse one."""
    with paddle.no_grad():
        return _C_ops.add_n([gradient, filled(parameter, 0, dtype=gradient.dtype)])


def rows_of(tensor: paddle.Tensor, first: int, stop: int) -> paddle.Tensor:
    """Return a view. Whether `tensor[first:stop]` is one depends on a flag."""
    return tensor._slice(first, stop)


def on_host(value: Any) -> np.ndarray:
    return np.require(read_only_array(value) if paddle.is_tensor(value) else value, requirements="C")


def checksum_of(tensor: paddle.Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(on_host(tensor).reshape(-1).view(np.uint8).data)


def elements_at(tensor: paddle.Tensor, positions: np.ndarray) -> paddle.Tensor:
    """Return a copy of the elements at these flat positions."""
    vector = flattened(tensor.detach())
    if vector.element_size() == 2 and vector.place.is_cpu_place():  # There the op takes no 16 bits.
        vector = cast(vector, "float32")
    return _C_ops.index_select(vector, paddle.to_tensor(positions, place=vector.place), 0)
