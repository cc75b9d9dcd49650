"""`Lamb`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config.errors import argument
from ...config.settings import DECAY
from ..engine.rule import Numbers
from ..kernels.formula import Value
from ..members.rule import Overrides, RuleMember
from ..members.rule_optimizer import RuleOptimizer
from . import adamw
from .adamw import Coefficients

_EXCLUDES = "exclude_from_weight_decay_fn"
_USUAL_DECAY = 0.01


def _direction(c: Coefficients, w: Value, g: Value, m: Value, v: Value) -> tuple[Value, ...]:
    m, v = adamw.moments(c, g, m, v)
    return m / adamw.denominator(c, v) + c.decay * w, m, v


def _update(c: Coefficients, w: Value, *others: Value) -> tuple[Value, ...]:
    u, m, v = _direction(c, w, *others)
    return w - c.rate * u, m, v


def _trust(c: Coefficients, w_norm: Value, u_norm: Value) -> Value:
    return c.rate * (w_norm <= 0).where(1, (u_norm <= 0).where(1, w_norm / u_norm))


def _advance(numbers: Numbers, **given: Any) -> tuple[Coefficients, Numbers]:
    coefficients, numbers = adamw.advance(numbers, **given)
    return coefficients._replace(adapts=given["always_adapt"] or given[DECAY] > 0), numbers


FORMULA = replace(adamw.FORMULA, update=_update, measure=lambda *given: _direction(*given)[0], trust=_trust)


class LambMember(RuleMember):
    rule = replace(adamw.RULE, formula=FORMULA, advance=_advance)
    group_arguments = ("beta1", "beta2", "epsilon")
    python_group_arguments = ("lamb_weight_decay", _EXCLUDES)
    callbacks = (_EXCLUDES,)
    drops_gradients = False

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        excludes = self.argument_of(parameter, _EXCLUDES)
        return ((DECAY, 0.0),) if excludes and excludes(parameter) else ()


class Lamb(RuleOptimizer):
    """Adam with a learning rate for each tensor (You et al., 2020). It loads the state of Paddle's, and the reverse.

    With `m` and `v` as in `AdamW`:

        u = (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + epsilon) + weight_decay * w
        w = w - lr * |w| / |u| * u, where the quotient is 1 if either norm is 0

    Args:
        learning_rate: A number or a scheduler.
        lamb_weight_decay: Paddle's name for `weight_decay`.
        beta1: The share of `m` that stays.
        beta2: The share of `v` that stays.
        epsilon: Keeps the denominator above 0.
        parameters: Tensors, or groups of them.
        grad_clip: One of Paddle's gradient clips.
        exclude_from_weight_decay_fn: A function from a parameter to whether it gets no weight decay.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        always_adapt: Use the quotient also for tensors without weight decay.
        name: As in Paddle.
        weight_decay: As in the formula. By default 0.01.
        fused: Update all tensors in two passes, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.Lamb(0.5, parameters=model.parameters(), weight_decay=0.1)
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> round(model.bias[0].item(), 4)
        -0.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        lamb_weight_decay: float = _USUAL_DECAY,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Iterable[Any] | None = None,
        grad_clip: Any = None,
        exclude_from_weight_decay_fn: Callable[[paddle.Tensor], bool] | None = None,
        multi_precision: bool = True,
        always_adapt: bool = False,
        name: str | None = None,
        *,
        weight_decay: float | None = None,
        fused: bool = False,
        compact: bool = False,
    ) -> None:
        if weight_decay is not None and lamb_weight_decay not in (_USUAL_DECAY, weight_decay):
            raise argument(DECAY).error("says the same thing as lamb_weight_decay; keep one of them")
        arguments: dict[str, Any] = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "always_adapt": always_adapt}
        if weight_decay is None:
            arguments["lamb_weight_decay"] = lamb_weight_decay
        else:
            arguments[DECAY] = weight_decay
        arguments[_EXCLUDES] = exclude_from_weight_decay_fn
        super().__init__(
            LambMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
