"""How the CPU kernels read and write each dtype."""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

_INFINITY = 0x7F800000
_EXPONENT_SHIFT = (127 - 15) << 23  # The difference between the exponent biases of float32 and float16.


# Numba has no 16-bit floats on the CPU, so they are stored as integers. Both encoders round to nearest, ties to even.
@numba.njit
def _unchanged(value: Any) -> Any:
    return value


@numba.njit
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@numba.njit
def _to_bfloat16(value: Any) -> Any:
    bits = np.int64(np.float32(value).view(np.uint32))
    return np.uint16(0x7FC0 if math.isnan(value) else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@numba.njit
def _from_float16(bits: Any) -> Any:
    size = np.int64(bits) & 0x7FFF
    if size < 0x400:
        magnitude = np.float32(size * 2.0**-24)
    else:
        wide = (size << 13) | _INFINITY if size >= 0x7C00 else (size << 13) + _EXPONENT_SHIFT
        magnitude = np.uint32(wide).view(np.float32)
    return -magnitude if bits & 0x8000 else magnitude


@numba.njit
def _to_float16(value: Any) -> Any:
    bits = np.int64(np.float32(value).view(np.uint32))
    size = bits & 0x7FFFFFFF
    if size > _INFINITY:
        half = 0x7E00
    elif abs(value) < 2.0**-14:
        half = np.int64(np.rint(abs(value) * 2.0**24))  # type: ignore[assignment]
    else:
        half = min(0x7C00, (size - _EXPONENT_SHIFT + 0xFFF + ((size >> 13) & 1)) >> 13)  # type: ignore[assignment]
    return np.uint16(half | ((bits >> 16) & 0x8000))


# The type in memory, its decoder and its encoder.
STORAGE: dict[str, tuple[Any, Any, Any]] = {
    "float32": (np.float32, _unchanged, _unchanged),
    "float64": (np.float64, _unchanged, _unchanged),
    "float16": (np.uint16, _from_float16, _to_float16),
    "bfloat16": (np.uint16, _from_bfloat16, _to_bfloat16),
}
