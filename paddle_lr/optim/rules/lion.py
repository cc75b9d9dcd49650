"""`Lion`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from paddle.optimizer.lr import LRScheduler

from ...config.settings import DECAY
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value
from ..members.rule import RuleMember
from ..members.rule_optimizer import RuleOptimizer


class Coefficients(NamedTuple):
    rate: Any
    decay: Any
    beta1: Any
    beta2: Any


def _update(c: Coefficients, w: Value, g: Value, m: Value) -> tuple[Value, ...]:
    direction = (c.beta1 * m + (1 - c.beta1) * g).sign()
    w = (1 - c.rate * c.decay) * w - c.rate * direction
    m = c.beta2 * m + (1 - c.beta2) * g
    return w, m


def _advance(_: Numbers, **given: Any) -> tuple[Coefficients, Numbers]:
    return Coefficients(given["rate"], given[DECAY], given["beta1"], given["beta2"]), ()


FORMULA = Formula(Coefficients, ("moment",), _update)


class LionMember(RuleMember):
    rule = Rule(FORMULA, _advance)
    group_arguments = ("beta1", "beta2")


class Lion(RuleOptimizer):
    """Moves each weight by the learning rate, against the sign of its momentum (Chen et al., 2023).

        w = (1 - lr * weight_decay) * w - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        learning_rate: A number or a scheduler. It is usually 3 to 10 times lower than for AdamW.
        beta1: The share of `m` in the direction.
        beta2: The share of `m` that stays.
        parameters: Tensors, or groups of them.
        weight_decay: As in the formula.
        grad_clip: One of Paddle's gradient clips.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        fused: Update all tensors in one pass, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.
        name: As in Paddle.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.Lion(0.5, parameters=model.parameters())
        >>> (100 * model.bias).sum().backward()
        >>> optimizer.step()
        >>> model.bias.tolist()
        [-0.5, -0.5]
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 1e-4,
        beta1: float = 0.9,
        beta2: float = 0.99,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.0,
        *,
        grad_clip: Any = None,
        multi_precision: bool = True,
        fused: bool = False,
        compact: bool = False,
        name: str | None = None,
    ) -> None:
        arguments = {"beta1": beta1, "beta2": beta2, DECAY: weight_decay}
        super().__init__(
            LionMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
