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
    if _may_be_view(value):
        value = value.detach().contiguous()._copy_to(paddle.CPUPlace(), True)
    return value.numpy()


def _may_be_view(tensor: paddle.Tensor) -> bool:
    if not tensor.is_dense() or not tensor._is_initialized():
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
