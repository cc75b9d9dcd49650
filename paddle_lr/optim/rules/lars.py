"""`LARS` and `multi_lars`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import Place, argument
from ...config.settings import DECAY
from ..engine.in_place import Bound
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value
from ..members.rule import Overrides, RuleMember
from ..members.rule_optimizer import RuleOptimizer
from ..settings.arguments import read_decay


class Coefficients(NamedTuple):
    rate: Any
    momentum: Any
    decay: Any
    rescale: Any
    eta: Any
    epsilon: Any
    trust_clip: Any = False
    adapts: Any = True


def _update(c: Coefficients, w: Value, g: Value, v: Value) -> tuple[Value, ...]:
    v = c.momentum * v + (c.rate * c.rescale) * g + (c.rate * c.decay) * w
    return w - 1 * v, v


def _trust(c: Coefficients, w_norm: Value, g_norm: Value) -> Value:
    t = c.eta * w_norm / (g_norm * c.rescale + c.decay * w_norm + c.epsilon)
    t = (w_norm <= 0).where(1, (g_norm <= 0).where(1, t))
    # This is `rate * min(t / rate, 1)`, in a form that survives a rate of 0.
    return (c.trust_clip <= 0).where(c.rate * t, (c.rate <= t).where(c.rate, t))


def _advance(numbers: Numbers, *, rate: float, momentum: float, **given: Any) -> tuple[Coefficients, Numbers]:
    if given["momentum_correction"] and any(numbers):
        momentum *= rate / numbers[0]
    coefficients = Coefficients(
        rate,
        momentum,
        given[DECAY],
        given["rescale_grad"],
        given["eta"],
        given["epsilon"],
        given["trust_clip"],
        given["adapt"],
    )
    return coefficients, (rate,)


FORMULA = Formula(Coefficients, ("velocity",), _update, lambda c, w, g, v: g, _trust)


class LarsMember(RuleMember):
    rule = Rule(FORMULA, _advance, ("previous_rate",))
    group_arguments = ("momentum", "eta", "epsilon", "rescale_grad", "adapt")

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        if self.arguments["exclude_1d"] and len(parameter.shape) <= 1:
            return (DECAY, 0.0), ("adapt", False)
        regularizer = getattr(parameter, "regularizer", None)
        if regularizer is None or self.table.exempts(parameter):
            return ()
        return ((DECAY, read_decay(regularizer, Place((parameter.name,)))),)

    def regularizer_of(self, parameter: paddle.Tensor) -> Any:
        return None  # It has replaced the weight decay, and is not added.

    def check_sparse(self, parameter: paddle.Tensor) -> None:
        raise self.sparse_refusal(parameter, "LARS cannot take")


class LARS(RuleOptimizer):
    """Momentum SGD with a learning rate for each tensor, for large batches (You, Gitman and Ginsburg, 2017).

        t = eta * |w| / (|g| * rescale_grad + weight_decay * |w| + epsilon), or 1 if |w| or |g| is 0
        v = momentum * v + lr * t * (g * rescale_grad + weight_decay * w)
        w = w - v

    A parameter without a gradient is left as it is, and keeps its `v`. A sparse gradient is an error.

    Args:
        learning_rate: A number or a scheduler.
        momentum: The share of `v` that stays.
        parameters: Tensors, or groups of them. A group is a mapping with `params`. It may have `learning_rate` (a
            multiplier), `momentum`, `weight_decay`, `adapt` (false sets t to 1) and its own `grad_clip`.
        weight_decay: A number or an `L2Decay`. A parameter's own `ParamAttr` regularizer replaces it.
        eta: As in the formula.
        epsilon: As in the formula.
        rescale_grad: As in the formula.
        exclude_1d: Tensors with fewer than 2 dimensions get t = 1 and no weight decay, whatever else is set.
        trust_clip: Replace t by min(t / lr, 1), for the tensors that have a t.
        momentum_correction: Multiply the momentum by lr / previous lr, except in a tensor's first update and after a
            learning rate of 0.
        grad_clip: One of Paddle's gradient clips. It takes all groups without their own clip together.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        fused: Update all tensors in two passes, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.
        name: As in Paddle.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(1, 1)
        >>> model.weight.set_value(paddle.to_tensor([[2.0]]))
        >>> optimizer = paddle_lr.LARS(1.0, parameters=model.parameters(), eta=0.25)
        >>> (100 * model.weight).sum().backward()
        >>> optimizer.step()
        >>> round(model.weight.item(), 4)
        1.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = 0.0,
        *,
        eta: float = 0.001,
        epsilon: float = 0.0,
        rescale_grad: float = 1.0,
        exclude_1d: bool = True,
        trust_clip: bool = False,
        momentum_correction: bool = False,
        grad_clip: Any = None,
        multi_precision: bool = True,
        fused: bool = False,
        compact: bool = False,
        name: str | None = None,
    ) -> None:
        arguments = {
            "momentum": momentum,
            DECAY: weight_decay,
            "eta": eta,
            "epsilon": epsilon,
            "adapt": True,
            "rescale_grad": rescale_grad,
            "exclude_1d": exclude_1d,
            "trust_clip": trust_clip,
            "momentum_correction": momentum_correction,
        }
        super().__init__(
            LarsMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )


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
    """The learning rates of LARS for many tensors at once, on the device of the inputs.

        lrs * eta * |w| / (|g| * rescale_grad + wds * |w| + eps), or lrs where |w| or |g| is 0

    The four tensors have one shape and one device. The result is float64 if any of them is, and else float32.

    Args:
        lrs: A learning rate for each tensor.
        weights_sum_sq: The square of |w| for each tensor.
        grads_sum_sq: The square of |g| for each tensor.
        wds: A weight decay for each tensor.
        eta: As in the formula.
        eps: As in the formula.
        rescale_grad: As in the formula.

    Example:
        >>> import paddle, paddle_lr
        >>> lrs, weights, grads, wds = paddle.to_tensor([[1.0, 1.0], [4.0, 0.0], [16.0, 16.0], [0.0, 0.0]])
        >>> paddle_lr.multi_lars(lrs, weights, grads, wds, eta=0.5, eps=0).tolist()
        [0.25, 1.0]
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
    rates, weight_squares, gradient_squares, decays = (tensor.astype(dtype) for tensor in inputs.values())
    eta = values.rate(eta, argument("eta"))
    eps = values.rate(eps, argument("eps"))
    rescale_grad = values.positive(rescale_grad, argument("rescale_grad"))
    coefficients = Coefficients(rate=rates, momentum=0, decay=decays, rescale=rescale_grad, eta=eta, epsilon=eps)
    trust = Bound(FORMULA.programs["trust"], coefficients)
    return trust(weight_squares.sqrt(), gradient_squares.sqrt())[0]
