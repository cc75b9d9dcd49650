"""How the CPU kernels read and write each dtype."""

from __future__ import annotations

from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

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


# Numba widens all integer arithmetic to 64 bits, which would halve the lanes. So these two are written for LLVM.
@intrinsic
def _cut_to_bfloat16(_: Any, value: Any, nudge: Any) -> Any:
    """Add a `nudge` below 2**16 to the bits of a float32, and cut off the lower half."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, nudge = arguments
        word = nudge.type
        upper = builder.lshr(builder.add(builder.bitcast(value, word), nudge), word(16))
        bits = builder.select(builder.fcmp_unordered("uno", value, value), word(0x7FC0), upper)
        return builder.trunc(bits, context.get_value_type(numba.uint16))

    return numba.uint16(numba.float32, numba.uint32), generate


@intrinsic
def mixed(_: Any, number: Any) -> Any:
    """Return 32 bits that look random. The shifts and factors are those of Chris Wellons's hash `lowbias32`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (bits,) = arguments
        word = bits.type
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, word(shift))), word(factor))
        return bits

    return numba.uint32(numba.uint32), generate


@numba.njit
def _to_bfloat16(value: Any) -> Any:
    return _cut_to_bfloat16(np.float32(value), 0x7FFF + ((np.float32(value).view(np.uint32) >> 16) & 1))


@cache
def encoder(dtype: str, is_compact: bool, result: int) -> Any:
    """Return a function from a formula's result number `result` and an element's random bits, to the stored value."""
    encode = STORAGE[dtype][2]
    if not (is_compact and dtype == "bfloat16"):
        return numba.njit(lambda value, _: encode(value))
    factor = np.uint32(DRAW_FACTORS[result])
    return numba.njit(lambda value, bits: _cut_to_bfloat16(np.float32(value), np.uint32(bits * factor) >> 16))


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
