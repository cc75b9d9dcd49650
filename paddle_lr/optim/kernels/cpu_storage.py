"""How the CPU kernels read and write each dtype."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numba
import numpy as np

from .arguments import DRAW_FACTORS

_INFINITY = 0x7F800000
_EXPONENT_SHIFT = (127 - 15) << 23  # The difference between the exponent biases of float32 and float16.


# Numba has no 16-bit floats on the CPU, so they are stored as integers. `_to_...` rounds to nearest, ties to even.
@numba.njit
def _unchanged(value: Any) -> Any:
    return value


@numba.njit
def _from_bfloat16(bits: Any) -> Any:
    return np.uint32(bits << 16).view(np.float32)


@numba.njit
def _cut_to_bfloat16(value: Any, nudge: Any) -> Any:
    """Add a `nudge` below 2**16 to the bits, and cut off the lower half."""
    bits = np.uint32(np.float32(value).view(np.uint32) + np.uint32(nudge))
    return np.uint16(0x7FC0) if math.isnan(value) else np.uint16(bits >> 16)


@numba.njit
def _to_bfloat16(value: Any) -> Any:
    return _cut_to_bfloat16(value, 0x7FFF + ((np.float32(value).view(np.uint32) >> 16) & 1))


@numba.njit
def mixed(number: Any) -> Any:
    """Return 32 bits that look random. The shifts and factors are those of Chris Wellons's hash `lowbias32`."""
    bits = np.uint32(number)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * np.uint32(0x7FEB352D))
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@cache
def encoder(dtype: str, is_compact: bool, result: int) -> Any:
    """Return a function from a formula's result number `result` and an element's random bits, to the stored value."""
    encode = STORAGE[dtype][2]
    if not (is_compact and dtype == "bfloat16"):
        return numba.njit(lambda value, _: encode(value))
    factor = np.uint32(DRAW_FACTORS[result])
    return numba.njit(lambda value, bits: _cut_to_bfloat16(value, np.uint32(bits * factor) >> np.uint32(16)))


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
