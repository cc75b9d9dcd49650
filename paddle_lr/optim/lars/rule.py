"""The trust ratio, on Paddle tensors."""

from __future__ import annotations

import paddle

from ...config import values
from ...config.errors import argument
from ...paddle_internals.ops import filled
from ..kernels.arguments import Rule


def multi_lars(
    lrs: paddle.Tensor,
    weights_sum_sq: paddle.Tensor,
    grads_sum_sq: paddle.Tensor,
    wds: paddle.Tensor,
    *,
    eta: float,
    eps: float,
    rescale_grad: float = 1.0,
) -> paddle.Tensor:
    """`lrs * eta * |w| / (|g| * rescale_grad + wds * |w| + eps)` for many tensors, or `lrs` where a norm is 0.

    The four inputs have one shape and one device. The result is float64 if any of them is, else float32.
    """
    inputs = {"lrs": lrs, "weights_sum_sq": weights_sum_sq, "grads_sum_sq": grads_sum_sq, "wds": wds}
    for name, tensor in inputs.items():
        if not paddle.is_tensor(tensor):
            raise TypeError(f"{name} must be a paddle.Tensor, got {type(tensor).__name__}")
        if tensor.shape != lrs.shape:
            raise ValueError(f"{name} has the shape {list(tensor.shape)}, but lrs has {list(lrs.shape)}")
        if str(tensor.place) != str(lrs.place):
            raise ValueError(f"{name} is on {tensor.place}, but lrs is on {lrs.place}")
    dtype = "float64" if any(tensor.dtype == paddle.float64 for tensor in inputs.values()) else "float32"
    rule = Rule(
        values.rate(eta, argument("eta")),
        values.rate(eps, argument("eps")),
        values.positive(rescale_grad, argument("rescale_grad")),
    )
    return trusted_rates(rule, *(tensor.astype(dtype) for tensor in inputs.values()))


def trusted_rates(
    rule: Rule,
    rates: paddle.Tensor,
    weight_squares: paddle.Tensor,
    gradient_squares: paddle.Tensor,
    decays: paddle.Tensor,
) -> paddle.Tensor:
    """`rates * t`. With `trust_clip` that is `rates * min(t / rates, 1)`, in a form that survives a rate of 0."""
    zero, one, eta, epsilon, rescale = (filled(rates, value) for value in (0, 1, *rule[:3]))
    weight_norms, gradient_norms = weight_squares.sqrt(), gradient_squares.sqrt()
    trust = eta * weight_norms / (gradient_norms * rescale + decays * weight_norms + epsilon)
    # Paddle's `==` takes anything below 1e-8 for 0.
    trust = paddle.where(paddle.minimum(weight_squares, gradient_squares) <= zero, one, trust)
    return paddle.minimum(trust, rates) if rule.trust_clip else rates * trust
