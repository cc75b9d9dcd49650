"""`Adam`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY
from ..engine.rule import Numbers
from ..members.rule_optimizer import RuleOptimizer
from . import adamw
from .coupled import CoupledMember


def _advance(numbers: Numbers, **given: Any) -> tuple[Any, Numbers]:
    """The weight decay is in the gradient already, so this is AdamW without one."""
    given[DECAY] = 0.0
    return adamw.advance(numbers, **given)


class AdamMember(CoupledMember):
    rule = replace(adamw.RULE, advance=_advance)
    group_arguments = ("beta1", "beta2", "epsilon")
    python_group_arguments = ("lazy_mode",)

    def check_sparse(self, parameter: paddle.Tensor) -> None:
        if self.argument_of(parameter, "lazy_mode"):
            raise self.sparse_refusal(parameter, "only Paddle's own Adam, without `fused`, updates in lazy_mode")


class _AmsgradMember(AdamMember):
    rule = replace(adamw.AMSGRAD, advance=_advance)


class Adam(RuleOptimizer):
    """Adam (Kingma and Ba, 2015). It loads the state of Paddle's, and the reverse.

        d = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * d
        v = beta2 * v + (1 - beta2) * d ** 2
        w = w - lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + epsilon)

    Args:
        learning_rate: A number or a scheduler.
        beta1: The share of `m` that stays.
        beta2: The share of `v` that stays.
        epsilon: Keeps the denominator above 0.
        parameters: Tensors, or groups of them.
        weight_decay: A number, an `L2Decay` or an `L1Decay`. A parameter's own `ParamAttr` regularizer replaces it.
        grad_clip: One of Paddle's gradient clips.
        lazy_mode: If true, a sparse gradient is an error. If false, it is made dense.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        use_multi_tensor: Paddle's key for speed. It changes nothing here, as `fused` does that job.
        amsgrad: Divide by the highest `v` so far.
        name: As in Paddle.
        fused: Update all tensors in one pass, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.Adam(0.5, parameters=model.parameters())
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> round(model.bias[0].item(), 4)
        -0.5
    """

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: Any = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        use_multi_tensor: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        fused: bool = False,
        compact: bool = False,
    ) -> None:
        member_class = _AmsgradMember if values.flag(amsgrad, argument("amsgrad")) else AdamMember
        arguments = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            DECAY: weight_decay,
            "lazy_mode": lazy_mode,
            "use_multi_tensor": use_multi_tensor,
        }
        super().__init__(
            member_class, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
