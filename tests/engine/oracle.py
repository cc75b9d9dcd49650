"""Each rule in NumPy and float64, straight from its definition. A step takes a state, and changes it."""

import numpy as np


def adam_direction(g, state, beta1, beta2, epsilon, amsgrad=False):
    t = state["t"] = state.get("t", 0) + 1
    m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * g
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    if amsgrad:
        v = state["highest"] = np.maximum(state.get("highest", 0), v)
    return m / (1 - beta1**t) / (np.sqrt(v / (1 - beta2**t)) + epsilon)


def adamw(w, g, state, lr, weight_decay, **others):
    return (1 - lr * weight_decay) * w - lr * adam_direction(g, state, **others)


def adam(w, g, state, lr, weight_decay, **others):
    return w - lr * adam_direction(g + weight_decay * w, state, **others)


def sgd(w, g, state, lr, weight_decay):
    return w - lr * (g + weight_decay * w)


def momentum(w, g, state, lr, weight_decay, momentum, use_nesterov=False, rescale_grad=1.0):
    g = g * rescale_grad + weight_decay * w
    v = state["v"] = momentum * state.get("v", 0) + g
    return w - lr * (g + momentum * v if use_nesterov else v)


def lamb(w, g, state, lr, weight_decay, always_adapt, **others):
    u = adam_direction(g, state, **others) + weight_decay * w
    adapts = (always_adapt or weight_decay) and np.any(w) and np.any(u)
    return w - lr * (np.sqrt(np.sum(w * w) / np.sum(u * u)) if adapts else 1) * u


def lion(w, g, state, lr, weight_decay, beta1, beta2):
    m = state.get("m", 0)
    state["m"] = beta2 * m + (1 - beta2) * g
    return (1 - lr * weight_decay) * w - lr * np.sign(beta1 * m + (1 - beta1) * g)


def lars(w, g, state, lr, weight_decay, exclude_1d, **others):
    w, state["v"] = lars_step(w, g, state.get("v", 0), lr=lr, decay=weight_decay, adapt=not exclude_1d, **others)
    return w


def schedule_free(w, g, state, lr, weight_decay, beta1, beta2, epsilon):
    """With `x` stored, as in the paper. It also counts a step without a gradient."""
    t, peak = state["t"], state["peak"] = state.get("t", 0) + 1, max(state.get("peak", 0), lr)
    total = state["total"] = state.get("total", 0) + peak**2
    if g is None:
        return w
    v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * g * g
    z = state["z"] = state.get("z", w) - lr * (g / (np.sqrt(v / (1 - beta2**t)) + epsilon) + weight_decay * w)
    share = peak**2 / total if total else 0
    x = state["x"] = (1 - share) * state.get("x", w) + share * z
    return beta1 * x + (1 - beta1) * z


def muon(w, g, state, lr, weight_decay, momentum, nesterov, adjust_lr, **adam):
    if w.ndim < 2:
        return adamw(w, g, state, lr, weight_decay, **{key[5:]: value for key, value in adam.items()})
    if w.ndim == 3:  # A stack of experts.
        each = state.setdefault("experts", [{} for _ in w])
        return np.stack([muon(*expert, lr, weight_decay, momentum, nesterov, adjust_lr) for expert in zip(w, g, each)])
    m = state["m"] = momentum * state.get("m", 0) + (1 - momentum) * g
    x = (momentum * m + (1 - momentum) * g if nesterov else m).reshape(len(w), -1)
    x = x / max(np.linalg.norm(x), 1e-7)
    left, values, right = np.linalg.svd(x, full_matrices=False)  # The iteration acts on each singular value alone.
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    x = left * values @ right
    inputs, outputs = x.shape if w.ndim == 2 else x.shape[::-1]
    k = max(1, outputs / inputs) ** 0.5 if adjust_lr == "original" else 0.2 * max(x.shape) ** 0.5
    return (1 - lr * weight_decay) * w - lr * k * x.reshape(w.shape)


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
