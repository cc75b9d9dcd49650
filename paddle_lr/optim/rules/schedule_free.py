"""`ScheduleFreeAdamW`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY
from ...schedules import analysis
from ...schedules.scheduler import Scheduler
from ...schedules.section_scheduler import rate_curves
from ..engine.buckets import ParameterState
from ..engine.optimizer import RuleOptimizer
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value

_DECAYING = "ScheduleFreeAdamW needs no decay of the learning rate, but this one falls; keep only a warm-up"


class Coefficients(NamedTuple):
    """`pull` is the share of the way to `z` that a weight goes, and `push` its share of the step of `z`."""

    rate: Any
    decay: Any
    gain: Any
    epsilon: Any
    root_of_correction: Any
    pull: Any
    push: Any


def _update(c: Coefficients, w: Value, g: Value, z: Value, v: Value) -> tuple[Value, ...]:
    v = (1 - c.gain) * v + c.gain * (g * g)
    u = g / (v.sqrt() * (1 / c.root_of_correction) + c.epsilon) + c.decay * w
    way = z - w
    return w + c.pull * way - (c.rate * c.push) * u, z - c.rate * u, v


def _advance(numbers: Numbers, *, rate: float, beta1: float, beta2: float, **given: Any) -> tuple[Any, Numbers]:
    """Each tensor follows its own rate, as a group's may be above 0 while another is not."""
    if not beta1:
        raise ValueError(
            "the schedule of beta1 has reached 0, where the averaged weights cannot be found; keep it above 0"
        )
    steps, peak, total, last_beta1 = numbers or (0, 0.0, 0.0, beta1)
    steps, peak = steps + 1, max(peak, rate)
    total += peak**2
    kept = 1 - peak**2 / total if total else 1.0
    root = math.sqrt(1 - beta2**steps)
    pull, push = 1 - kept * beta1 / last_beta1, 1 - kept * beta1
    coefficients = Coefficients(rate, given[DECAY], 1 - beta2, given["epsilon"], root, pull, push)
    # The last number says where the weight lies between `z` and the average, so only a real update changes it.
    return coefficients, (steps, peak, total, last_beta1 if given["is_idle"] else beta1)


def averaged(weight: Any, z: Any, beta1: float) -> Any:
    """The average `x` that a weight and its `z` imply. They may be tensors or arrays."""
    return weight + (1 / beta1 - 1) * (weight - z)


FORMULA = Formula(Coefficients, ("z", "moment2"), _update)


class ScheduleFreeAdamW(RuleOptimizer):
    """AdamW that averages its weights in place of a decay of the learning rate (Defazio et al., 2024).

    `z` takes the steps, `x` is a running mean of `z`, and the model holds `w = beta1 * x + (1 - beta1) * z`.
    Evaluate and export `x`, with `averaged_weights(optimizer)`. There is no `train()` or `eval()` to call.

    Args:
        learning_rate: A number, or a scheduler that only warms up. One that falls gives a warning.
        beta1: The share of `x` in `w`. It must be above 0.
        beta2: The share of the second moment that stays.
        epsilon: Keeps the denominator above 0.
        parameters: Tensors, or groups of them.
        weight_decay: Decoupled, as in AdamW.
        grad_clip: One of Paddle's gradient clips.
        multi_precision: Keep float32 master weights. 16-bit parameters cannot do without them.
        fused: Update all tensors in one pass, with Numba or CUDA.
        name: As in Paddle.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer = paddle_lr.ScheduleFreeAdamW(1.0, parameters=model.parameters())
        >>> for _ in range(2):
        ...     model.bias.sum().backward()
        ...     _ = paddle_lr.apply_update(optimizer)
        >>> with paddle_lr.averaged_weights(optimizer):
        ...     round(model.bias[0].item(), 4)
        -1.5
    """

    _rule = Rule(FORMULA, _advance, ("steps", "peak_rate", "total_weight", "beta1"), ("z",), counts_idle_steps=True)
    _group_arguments = ("beta1", "beta2", "epsilon")
    _stricter: ClassVar = {"beta1": values.positive}
    _keeps_average = True
    _is_on_trial = False

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.0025,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameters: Iterable[Any] | None = None,
        weight_decay: float = 0.0,
        *,
        grad_clip: Any = None,
        multi_precision: bool = True,
        fused: bool = False,
        name: str | None = None,
    ) -> None:
        arguments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, DECAY: weight_decay}
        super().__init__(learning_rate, parameters, arguments, grad_clip, multi_precision, fused, name)
        self._slots = self._slots  # Made now, so that they hear of a load that comes before the state's.
        curves = rate_curves(learning_rate).values() if isinstance(learning_rate, Scheduler) else ()
        self._has_warned = any(map(analysis.falls, curves))
        if self._has_warned:
            argument("learning_rate").warn(_DECAYING, "other")

    def _check(self, slot: ParameterState) -> None:
        if slot.parameter.element_size() == 2 and slot.master is None:
            raise slot.refusal("has 16 bits, too few to find the averaged weights from; leave multi_precision on")
        super()._check(slot)

    def _advanced(self, slot: ParameterState, is_idle: bool = False) -> tuple[Any, Numbers]:
        """Of a plateau, of Paddle's schedulers and of `set_lr`, a decay shows only here."""
        coefficients, numbers = super()._advanced(slot, is_idle)
        if not (self._has_warned or self._is_on_trial) and coefficients.rate < 0.9 * numbers[1]:
            self._has_warned = True
            argument("learning_rate").warn(_DECAYING, "other")
        return coefficients, numbers

    def _averages(self, tensor_for: Callable[[Any], Any]) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
        for parameter, slot in self._slots.items():
            if slot.has_moved and (tensor := tensor_for(parameter)) is not None:
                slot.parameter = tensor  # A slice is not known after a load, and may be new after each pass.
                slot.take_up_writes()
                weight, z = slot.weight(), slot.states[0]
                yield parameter, averaged(weight, z, beta1=slot.numbers[3])
