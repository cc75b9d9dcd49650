"""Paddle hands bfloat16 to NumPy as uint16."""

from typing import Any

import numpy as np
import paddle


def dtype_of(value: Any) -> str:
    """Return the name of the dtype of a tensor or an array."""
    return str(value.dtype).removeprefix("paddle.").replace("uint16", "bfloat16")


def is_half(value: Any) -> bool:
    return dtype_of(value) in ("float16", "bfloat16")


def widest_dtype(place: Any) -> str:
    """Most custom devices have no float64."""
    return "float64" if place.is_cpu_place() or place.is_gpu_place() else "float32"


def numbers_of(tensor: paddle.Tensor) -> np.ndarray:
    """Return the values as an array. bfloat16 becomes float32, where `numpy()` would give its bits."""
    return (tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor).numpy()


def widened_array(array: np.ndarray) -> np.ndarray:
    """Return a 16-bit array as float32, and any other as it is."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array
