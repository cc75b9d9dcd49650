"""`AdamW`, and the moments that it shares with `Lamb`."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value
from ..members.rule import Overrides, RuleMember
from ..members.rule_optimizer import RuleOptimizer


class Coefficients(NamedTuple):
    """The scalars of one update. Each correction is `1 - beta ** t`."""

    rate: Any
    decay: Any
    beta1: Any
    beta2: Any
    epsilon: Any
    correction1: Any
    correction2: Any
    adapts: Any = False


def moments(c: Coefficients, g: Value, m: Value, v: Value) -> tuple[Value, Value]:
    m = c.beta1 * m + (1 - c.beta1) * g
    v = c.beta2 * v + (1 - c.beta2) * (g * g)
    return m, v


def denominator(c: Coefficients, v: Value) -> Value:
    """Return what the first moment is divided by, with both bias corrections."""
    return v.sqrt() * (c.correction1 / c.correction2.sqrt()) + c.correction1 * c.epsilon


def _update(c: Coefficients, w: Value, g: Value, m: Value, v: Value, *highest: Value) -> tuple[Value, ...]:
    m, v = moments(c, g, m, v)
    # Only AMSGrad has a slot for the highest `v` so far.
    highest = tuple(previous.maximum(v) for previous in highest)
    second_moment = highest[0] if highest else v
    w = (1 - c.rate * c.decay) * w - c.rate * (m / denominator(c, second_moment))
    return w, m, v, *highest


def advance(numbers: Numbers, *, rate: float, real: str, **given: Any) -> tuple[Coefficients, Numbers]:
    """Return the coefficients of this update, and the new powers of the betas.

    As in Paddle, the powers are rounded to `real`, and already include the beta of the next update.
    """
    code = "d" if real == "float64" else "f"
    beta1, beta2, next_beta1 = array(code, (given["beta1"], given["beta2"], given["next_beta1"]))
    power1, power2 = numbers or (beta1, beta2)
    coefficients = Coefficients(rate, given[DECAY], beta1, beta2, given["epsilon"], 1 - power1, 1 - power2)
    return coefficients, tuple(array(code, (power1 * next_beta1, power2 * beta2)))


FORMULA = Formula(Coefficients, ("moment1", "moment2"), _update)
RULE = Rule(FORMULA, advance, ("beta1_pow_acc", "beta2_pow_acc"), is_paddles=True)
AMSGRAD = replace(RULE, formula=replace(FORMULA, states=(*FORMULA.states, "moment2_max")))


class AdamWMember(RuleMember):
    rule = RULE
    group_arguments = ("beta1", "beta2", "epsilon")
    python_group_arguments = ("lazy_mode",)
    callbacks = ("lr_ratio", "apply_decay_param_fun")
    drops_gradients = False

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        ratio_of = self.arguments["lr_ratio"]
        decays_name = self.arguments["apply_decay_param_fun"]
        overrides: Overrides = (("rate_factor", float(ratio_of(parameter))),) if ratio_of else ()
        if decays_name and not decays_name(parameter.name):
            overrides += ((DECAY, 0.0),)
        return overrides

    def check_sparse(self, parameter: paddle.Tensor) -> None:
        if self.argument_of(parameter, "lazy_mode"):
            raise self.sparse_refusal(parameter, "only Adam without weight decay updates in lazy_mode")


class _AmsgradMember(AdamWMember):
    rule = AMSGRAD


class AdamW(RuleOptimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It loads the state of Paddle's, and the reverse.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = (1 - lr * weight_decay) * w - lr * (m / (1 - beta1 ** t)) / (sqrt(v / (1 - beta2 ** t)) + epsilon)

    Args:
        learning_rate: A number or a scheduler.
        beta1: The share of `m` that stays.
        beta2: The share of `v` that stays.
        epsilon: Keeps the denominator above 0.
        parameters: Tensors, or groups of them.
        weight_decay: As in the formula.
        use_lowprecision_moment: Must be false. For 16-bit moments, use `compact`.
        lr_ratio: A function from a parameter to a factor of its learning rate.
        apply_decay_param_fun: A function from a parameter's `name` to whether it gets weight decay.
        grad_clip: One of Paddle's gradient clips.
        lazy_mode: If true, a sparse gradient is an error. If false, it is made dense.
        multi_precision: Keep float32 master weights for 16-bit parameters.
        amsgrad: Divide by the highest `v` so far.
        name: As in Paddle.
        fused: Update all tensors in one pass, with Numba or CUDA.
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.AdamW(0.5, parameters=model.parameters())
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
        weight_decay: float = 0.01,
        use_lowprecision_moment: bool = False,
        lr_ratio: Callable[[paddle.Tensor], float] | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: Any = None,
        lazy_mode: bool = False,
        multi_precision: bool = True,
        amsgrad: bool = False,
        name: str | None = None,
        *,
        fused: bool = False,
        compact: bool = False,
    ) -> None:
        place = argument("use_lowprecision_moment")
        if values.flag(use_lowprecision_moment, place):
            raise place.error("is only for Paddle's own AdamW; for 16-bit moments with `fused`, set `compact` to true")
        member_class = _AmsgradMember if values.flag(amsgrad, argument("amsgrad")) else AdamWMember
        arguments = {
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            DECAY: weight_decay,
            "lazy_mode": lazy_mode,
            "lr_ratio": lr_ratio,
            "apply_decay_param_fun": apply_decay_param_fun,
        }
        super().__init__(
            member_class, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
