"""LARS in NumPy and float64, straight from its definition. Nothing here imports Paddle."""

import numpy as np


def lars_step(w, g, v, *, lr, momentum, decay, adapt, eta, epsilon=0.0, rescale_grad=1.0, trust_clip=False):
    w, g, v = (np.asarray(array, "float64") for array in (w, g, v))
    trust = 1.0
    if adapt:
        w_norm, g_norm = np.sqrt(np.sum(w * w)), np.sqrt(np.sum(g * g))
        if w_norm and g_norm:
            trust = eta * w_norm / (g_norm * rescale_grad + decay * w_norm + epsilon)
        if trust_clip and lr:
            trust = min(trust / lr, 1)
    v = momentum * v + lr * trust * (g * rescale_grad + decay * w)
    return w - v, v


def stored(values, dtype):
    """`values` rounded to `dtype`, as a kernel sees them. NumPy has no bfloat16, so that is its bits."""
    if dtype != "bfloat16":
        return np.asarray(values, dtype)
    fraction, exponent = np.frexp(np.asarray(values, "float64"))
    rounded = np.ldexp(np.rint(fraction * 256), exponent - 8).astype("float32")
    return (rounded.view("uint32") >> 16).astype("uint16")


def widened(array):
    return (
        (array.astype("uint32") << 16).view("float32").astype("float64")
        if array.dtype == "uint16"
        else array.astype("float64")
    )


TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}
