"""`ScheduleFreeAdamW`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY
from ...paddle_internals.optimizers import scheduler_of
from ...schedules import analysis
from ...schedules.scheduler import Scheduler
from ...schedules.section_scheduler import rate_curves
from ..engine.buckets import Bucket
from ..engine.parameter_state import ParameterState
from ..engine.rule import Numbers, Rule
from ..kernels.formula import Formula, Value
from ..members.base import Extras
from ..members.rule import RuleMember
from ..members.rule_optimizer import RuleOptimizer
from ..settings.table import Table

_DECAYING = "ScheduleFreeAdamW needs no decay of the learning rate, but this one falls; keep only a warm-up"


class Coefficients(NamedTuple):
    """The scalars of one update.

    `pull` is the share of the way to `z` that a weight goes, and `push` its share of the step of `z`.
    """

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
    w = w + c.pull * way - (c.rate * c.push) * u
    z = z - c.rate * u
    return w, z, v


def _advance(numbers: Numbers, *, rate: float, beta1: float, beta2: float, **given: Any) -> tuple[Any, Numbers]:
    """Return the coefficients of this update, and the tensor's new numbers.

    Each tensor follows its own rate, as a group's may be above 0 while another is not.
    """
    if not beta1:
        raise ValueError(
            "the schedule of beta1 has reached 0, where the averaged weights cannot be found; keep it above 0"
        )
    steps, peak, total, last_beta1 = numbers or (0, 0.0, 0.0, beta1)
    steps += 1
    peak = max(peak, rate)
    total += peak**2
    kept = 1 - peak**2 / total if total else 1.0
    root = math.sqrt(1 - beta2**steps)
    pull = 1 - kept * beta1 / last_beta1
    push = 1 - kept * beta1
    coefficients = Coefficients(rate, given[DECAY], 1 - beta2, given["epsilon"], root, pull, push)
    # The last number says where the weight lies between `z` and the average, so only a real update changes it.
    return coefficients, (steps, peak, total, last_beta1 if given["is_idle"] else beta1)


def averaged(weight: Any, z: Any, beta1: float) -> Any:
    """Return the average `x` that a weight and its `z` imply. They may be tensors or arrays."""
    return weight + (1 / beta1 - 1) * (weight - z)


FORMULA = Formula(Coefficients, ("z", "moment2"), _update, copies=("z",))


class ScheduleFreeMember(RuleMember):
    rule = Rule(FORMULA, _advance, ("steps", "peak_rate", "total_weight", "beta1"), counts_idle_steps=True)
    group_arguments = ("beta1", "beta2", "epsilon")
    special_checks: ClassVar = {"beta1": values.positive}
    keeps_average = True
    is_in_model = False

    def __init__(self, optimizer: Any, table: Table, arguments: dict[str, Any], *options: bool) -> None:
        super().__init__(optimizer, table, arguments, *options)
        # The states are made now, so that they hear of weights that are loaded before a saved state.
        self.tensors = list(self.states)
        self._is_on_trial = False
        scheduler = scheduler_of(optimizer)
        curves = rate_curves(scheduler).values() if isinstance(scheduler, Scheduler) else ()
        self._has_warned = any(map(analysis.falls, curves))
        if self._has_warned:
            argument("learning_rate").warn(_DECAYING, "other")

    def set_trial(self, is_on_trial: bool) -> None:
        self._is_on_trial = is_on_trial

    def check(self, bucket: Bucket, extras: Extras) -> None:
        state = bucket.states[0]
        is_unbiased = bucket.layout.is_compact and bucket.layout.parameter == "bfloat16"
        if state.parameter.element_size() == 2 and state.master is None and not is_unbiased:
            raise state.refusal("has 16 bits, too few to find the averaged weights from; leave multi_precision on")
        super().check(bucket, extras)

    def advanced(
        self, state: ParameterState, arguments: Mapping[str, Any], is_idle: bool = False
    ) -> tuple[Any, Numbers]:
        """Also warn of a decay that shows only here: that of a plateau, of Paddle's schedulers or of `set_lr`."""
        coefficients, numbers = super().advanced(state, arguments, is_idle)
        if not (self._has_warned or self._is_on_trial) and coefficients.rate < 0.9 * numbers[1]:
            self._has_warned = True
            argument("learning_rate").warn(_DECAYING, "other")
        return coefficients, numbers

    def averages(self, local_part: Callable[[Any], Any]) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
        """Yield each parameter that has moved, with the average of this rank's part of it."""
        for parameter, state in self.states.items():
            tensor = local_part(parameter) if state.has_moved else None
            if tensor is not None:
                state.parameter = tensor  # A slice is not known after a load, and may be new after each pass.
                state.take_up_writes()
                yield parameter, averaged(state.weight(), z=state.slots[0], beta1=state.numbers[3])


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
        compact: Keep the state in bfloat16, and no master for a bfloat16 weight. It needs `fused`.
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
        compact: bool = False,
        name: str | None = None,
    ) -> None:
        arguments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, DECAY: weight_decay}
        super().__init__(
            ScheduleFreeMember, learning_rate, parameters, arguments, grad_clip, multi_precision, name, fused, compact
        )
