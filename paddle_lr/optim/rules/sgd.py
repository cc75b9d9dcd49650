"""`SGD` and `Momentum`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from paddle.optimizer.lr import LRScheduler

from ...config.settings import DECAY
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value
from ..members.rule_optimizer import RuleOptimizer
from .coupled import CoupledMember


class SgdCoefficients(NamedTuple):
    rate: Any


class MomentumCoefficients(NamedTuple):
    """The step is a mix of the new velocity and the gradient. Only Nesterov's has a share of the gradient."""

    rate: Any
    momentum: Any
    rescale: Any
    velocity_share: Any
    gradient_share: Any


def _update_with_momentum(c: MomentumCoefficients, w: Value, g: Value, v: Value) -> tuple[Value, ...]:
    v = c.momentum * v + c.rescale * g
    return w - (c.rate * c.velocity_share) * v - (c.rate * c.gradient_share * c.rescale) * g, v


def _advance_momentum(_: Numbers, *, rate: float, momentum: float, **given: Any) -> tuple[Any, Numbers]:
    shares = (momentum, 1.0) if given["use_nesterov"] else (1.0, 0.0)
    return MomentumCoefficients(rate, momentum, given["rescale_grad"], *shares), ()


class SgdMember(CoupledMember):
    rule = Rule(
        Formula(SgdCoefficients, (), lambda c, w, g: (w - c.rate * g,)),
        lambda _, **given: (SgdCoefficients(given["rate"]), ()),
        is_paddles=True,
    )
    group_arguments = ()


class MomentumMember(CoupledMember):
    rule = Rule(Formula(MomentumCoefficients, ("velocity",), _update_with_momentum), _advance_momentum, is_paddles=True)
    group_arguments = ("momentum", "rescale_grad")
    python_group_arguments = ("use_nesterov",)


class SGD(RuleOptimizer):
    """Plain gradient descent. It loads the state of Paddle's, and the reverse.

        w = w - lr * (g + weight_decay * w)

    Args:
        learning_rate: A number or a scheduler.
        parameters: Tensors, or groups of them.
        weight_decay: A number, an `L2Decay` or an `L1Decay`. A parameter's own `ParamAttr` regularizer replaces it.
        grad_clip: One of Paddle's gradient clips.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        name: As in Paddle.
        fused: Update all tensors in one pass, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.SGD(0.5, model.parameters())
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> round(model.bias[0].item(), 4)
        -0.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = True,
        name: str | None = None,
        *,
        fused: bool = False,
        compact: bool = False,
    ) -> None:
        arguments = {DECAY: weight_decay}
        super().__init__(
            SgdMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )


class Momentum(RuleOptimizer):
    """Gradient descent with momentum. It loads the state of Paddle's, and the reverse.

        d = g * rescale_grad + weight_decay * w
        v = momentum * v + d
        w = w - lr * v, or with `use_nesterov` w - lr * (d + momentum * v)

    Args:
        learning_rate: A number or a scheduler.
        momentum: The share of `v` that stays.
        parameters: Tensors, or groups of them.
        use_nesterov: As in the formula.
        weight_decay: A number, an `L2Decay` or an `L1Decay`. A parameter's own `ParamAttr` regularizer replaces it.
        grad_clip: One of Paddle's gradient clips.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        rescale_grad: As in the formula.
        use_multi_tensor: Paddle's key for speed. It changes nothing here, as `fused` does that job.
        name: As in Paddle.
        fused: Update all tensors in one pass, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.Momentum(1.0, 0.5, model.parameters())
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> optimizer.step()
        >>> round(model.bias[0].item(), 4)
        -2.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        momentum: float = 0.9,
        parameters: Iterable[Any] | None = None,
        use_nesterov: bool = False,
        weight_decay: Any = None,
        grad_clip: Any = None,
        multi_precision: bool = True,
        rescale_grad: float = 1.0,
        use_multi_tensor: bool = False,
        name: str | None = None,
        *,
        fused: bool = False,
        compact: bool = False,
    ) -> None:
        arguments = {
            "momentum": momentum,
            "use_nesterov": use_nesterov,
            DECAY: weight_decay,
            "rescale_grad": rescale_grad,
            "use_multi_tensor": use_multi_tensor,
        }
        super().__init__(
            MomentumMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
