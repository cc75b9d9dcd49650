"""Dtypes, and tensors as arrays. Paddle hands bfloat16 to NumPy as uint16."""

import math
from typing import Any

import numpy as np
import paddle

_MOST_PADDING = 4096  # Bytes.


def dtype_of(value: Any) -> str:
    """Return the name of the dtype of a tensor or an array."""
    return str(value.dtype).removeprefix("paddle.").replace("uint16", "bfloat16")


def is_half(value: Any) -> bool:
    return dtype_of(value) in ("float16", "bfloat16")


def widest_dtype(place: Any) -> str:
    """Most custom devices have no float64."""
    return "float64" if place.is_cpu_place() or place.is_gpu_place() else "float32"


def as_array(value: Any) -> np.ndarray:
    """Return a tensor's values as a new array, and any other value as an array.

    For a view, such as a sharded parameter, `numpy()` would copy the whole buffer and keep that copy.
    """
    if not paddle.is_tensor(value):
        return np.asarray(value)
    if not _may_be_view(value) or not _fits_numpy(value):
        return value.numpy()
    return np.asarray(_Memory(value.detach().contiguous()._copy_to(paddle.CPUPlace(), True), is_read_only=False))


def read_only_array(tensor: paddle.Tensor) -> np.ndarray:
    """Return a view where there can be one. `numpy()` always copies, and DLPack differs between the versions."""
    if _fits_numpy(tensor) and tensor.place.is_cpu_place() and tensor.is_contiguous():
        return np.asarray(_Memory(tensor, is_read_only=True))
    return as_array(tensor)


class _Memory:
    """This shows NumPy a CPU tensor's bytes, and keeps the tensor alive."""

    def __init__(self, tensor: paddle.Tensor, *, is_read_only: bool) -> None:
        self._tensor = tensor
        dtype = np.dtype(dtype_of(tensor).replace("bfloat16", "uint16"))
        layout = {"shape": tuple(tensor.shape), "typestr": dtype.str, "data": (tensor.data_ptr(), is_read_only)}
        self.__array_interface__ = {**layout, "version": 3}


def _fits_numpy(tensor: paddle.Tensor) -> bool:
    return dtype_of(tensor) in ("bfloat16", "float16", "float32", "float64") and 0 not in tensor.shape


def _may_be_view(tensor: paddle.Tensor) -> bool:
    if tensor.is_dist() or not tensor.is_dense() or not tensor._is_initialized():
        return False
    if not hasattr(tensor, "_holder_size"):  # Paddle 2 cannot tell.
        return True
    return tensor._holder_size() > math.prod(tensor.shape) * tensor.element_size() + _MOST_PADDING


def numbers_of(tensor: paddle.Tensor) -> np.ndarray:
    """Return the values as an array. bfloat16 becomes float32, where `numpy()` would give its bits."""
    return as_array(tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor)


def widened_array(array: np.ndarray) -> np.ndarray:
    """Return a 16-bit array as float32, and any other as it is."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array
