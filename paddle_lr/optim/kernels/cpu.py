"""The fused step on the CPU, with Numba. See `arguments` for what it takes. Nothing here imports Paddle."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from .arguments import ADAPT, DECAY, GRADIENT, MASTER, MOMENTUM, PARAMETER, RATE, SIZE, VELOCITY, Layout, Rule

_INFINITY = 0x7F800000
_EXPONENT_SHIFT = (127 - 15) << 23  # The difference between the exponent biases of float32 and float16.


def step(rule: Rule, layout: Layout, tensors: np.ndarray, settings: np.ndarray) -> None:
    _kernel(layout)(tensors, settings, float(rule.eta), float(rule.epsilon), float(rule.rescale_grad), rule.trust_clip)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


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
        magnitude = np.uint32((size << 13) | _INFINITY if size >= 0x7C00 else (size << 13) + _EXPONENT_SHIFT).view(
            np.float32
        )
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


_STORAGE: dict[str, tuple[Any, Any, Any]] = {
    "float32": (np.float32, _unchanged, _unchanged),
    "float64": (np.float64, _unchanged, _unchanged),
    "float16": (np.uint16, _from_float16, _to_float16),
    "bfloat16": (np.uint16, _from_bfloat16, _to_bfloat16),
}


@cache
def _kernel(layout: Layout) -> Any:
    real, has_master = _STORAGE[layout.real][0], layout.has_master
    parameter_type, _, encode_parameter = _STORAGE[layout.parameter]
    weight_type, decode_weight, encode_weight = _STORAGE[layout.real if has_master else layout.parameter]
    gradient_type, decode_gradient, _ = _STORAGE[layout.gradient]
    weight_column = MASTER if has_master else PARAMETER

    # Reassociation lets the sums use vector lanes. Their order is still fixed when the code is compiled.
    @numba.njit(fastmath={"reassoc", "contract"})
    def norms(weights: Any, gradients: Any) -> tuple[float, float]:
        weight_squares = gradient_squares = np.float64(0)
        for i in range(len(weights)):
            weight, gradient = np.float64(decode_weight(weights[i])), np.float64(decode_gradient(gradients[i]))
            weight_squares += weight * weight
            gradient_squares += gradient * gradient
        return math.sqrt(weight_squares), math.sqrt(gradient_squares)

    # A tensor is updated right after its norms are taken, while it is still in the cache.
    @numba.njit(nogil=True, error_model="numpy")
    def kernel(tensors: Any, settings: Any, eta: float, epsilon: float, rescale: float, trust_clip: bool) -> None:
        for row in range(len(tensors)):
            size = tensors[row, SIZE]
            parameters = numba.carray(_pointer(tensors[row, PARAMETER]), size, parameter_type)
            weights = numba.carray(_pointer(tensors[row, weight_column]), size, weight_type)
            gradients = numba.carray(_pointer(tensors[row, GRADIENT]), size, gradient_type)
            velocities = numba.carray(_pointer(tensors[row, VELOCITY]), size, real)
            rate, decay = settings[row, RATE], settings[row, DECAY]
            if settings[row, ADAPT]:
                weight_norm, gradient_norm = norms(weights, gradients)
                trust = 1.0
                if weight_norm != 0 and gradient_norm != 0:
                    trust = eta * weight_norm / (gradient_norm * rescale + decay * weight_norm + epsilon)
                rate = min(trust, rate) if trust_clip else rate * trust
            momentum, gradient_factor = real(settings[row, MOMENTUM]), real(rate * rescale)
            weight_factor = real(rate * decay)
            for i in range(size):
                weight, gradient = decode_weight(weights[i]), real(decode_gradient(gradients[i]))
                velocity = momentum * velocities[i] + gradient_factor * gradient + weight_factor * weight
                velocities[i] = velocity
                weights[i] = encode_weight(weight - velocity)
                if has_master:
                    parameters[i] = encode_parameter(weight - velocity)

    return kernel
