"""`LARS`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import Place, argument
from ...paddle_internals.optimizers import Gradients, rate_for, scheduler_of
from .. import sparse
from ..base import TableOptimizer
from ..kernels.arguments import DECAY, RATE, SIZE, Layout, Rule, Settings
from ..table import Values, name_in
from . import state, tensor_ops
from .fused import Fused, kernels_for
from .groups import read_decay, read_slots
from .slot import Group, Slot, Update


class LARS(TableOptimizer):
    """Momentum SGD whose rate is scaled for each tensor (You, Gitman and Ginsburg, 2017).

        t = eta * |w| / (|g| * rescale_grad + weight_decay * |w| + epsilon), or 1 if |w| or |g| is 0
        v = momentum * v + lr * t * (g * rescale_grad + weight_decay * w)
        w = w - v

    `exclude_1d` leaves tensors of rank 0 or 1 without adaptation and decay. `trust_clip` sets t to min(t / lr, 1).
    `momentum_correction` multiplies the momentum by lr / previous lr. `fused` updates all tensors in a few launches.
    A parameter group may set `learning_rate` (a multiplier), `momentum`, `weight_decay`, `adapt` and `grad_clip`.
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
        multi_precision: bool = False,
        fused: bool = False,
        name: str | None = None,
    ) -> None:
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = values.rate(learning_rate, argument("learning_rate"))
        self._rule = Rule(
            values.rate(eta, argument("eta")),
            values.rate(epsilon, argument("epsilon")),
            values.positive(rescale_grad, argument("rescale_grad")),
            values.flag(trust_clip, argument("trust_clip")),
        )
        decay = read_decay(weight_decay, argument("weight_decay"))
        default = Group(1.0, values.share(momentum, argument("momentum")), decay, adapt=True)
        self._slots = read_slots(parameters, default, values.flag(exclude_1d, argument("exclude_1d")))
        self._has_group_clips = any(slot.group.grad_clip for slot in self._slots.values())
        self._corrects_momentum = values.flag(momentum_correction, argument("momentum_correction"))
        self._fused = Fused() if values.flag(fused, argument("fused")) else None
        if self._fused:
            kernels_for(next(iter(self._slots)).place)  # A missing extra shows before the first batch, not after.
        # Paddle gets no groups: it would clip each alone, and overwrite the parameters' own multipliers and decays.
        super().__init__(learning_rate, list(self._slots), grad_clip, multi_precision, name)

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        table = self._parameter_table
        gradients = table.unfrozen(gradients) if table else gradients
        # All checks come before the first change, so that a refused step leaves the weights as they were.
        for parameter, gradient in gradients:
            if not gradient.is_dense():
                self._needs_dense(parameter)
        values_for = cache(self._values_for)
        kinds: dict[tuple[Rule, tuple[str, Layout]], list[Update]] = defaultdict(list)
        for parameter, gradient in self._clipped(gradients, grad_clip):
            slot = self._slot_of(parameter)
            if not gradient.is_contiguous():
                gradient = gradient.detach().contiguous()
            slot.follow(gradient, multi_precision)
            if slot.row[SIZE]:
                rule, row_values = values_for(table and table.settings_of(parameter))
                kinds[rule, slot.kind].append((slot, gradient, self._settings(slot, row_values)))
        for updates in kinds.values():
            (self._fused or tensor_ops).prove(updates[0][0])
        for (rule, (_, layout)), updates in kinds.items():
            (self._fused or tensor_ops).step(rule, layout, updates)
            for slot, _, settings in updates:
                slot.previous_rate = settings[RATE]

    def _needs_dense(self, parameter: paddle.Tensor) -> bool:
        raise sparse.refusal(name_in(self, parameter), "LARS cannot take", "give it a group with another `optimizer`")

    def _values_for(self, settings: Any) -> tuple[Rule, Values]:
        if self._parameter_table is None:
            return self._rule, Values(float(self.get_lr()), None, {})
        row_values = self._parameter_table.values(settings, self)
        own: dict[str, Any] = {key: value for key, value in row_values.arguments.items() if key in Rule._fields}
        return self._rule._replace(**own), row_values

    def _slot_of(self, parameter: paddle.Tensor) -> Slot:
        if (slot := self._slots.get(parameter)) is None:
            raise ValueError(f"{parameter.name} was not given to LARS, which cannot update slices or fused buffers")
        return slot

    def _clipped(self, gradients: Gradients, shared_clip: Any) -> Gradients:
        if self._parameter_table and shared_clip and gradients and not self._has_group_clips:
            return self._parameter_table.clipped(shared_clip, gradients)
        if not self._has_group_clips:
            return shared_clip(gradients) if shared_clip and gradients else gradients
        by_clip: dict[Any, Gradients] = defaultdict(list)
        for pair in gradients:
            by_clip[self._slot_of(pair[0]).group.grad_clip or shared_clip or list].append(pair)
        return [pair for clip, pairs in by_clip.items() for pair in clip(pairs)]

    def _settings(self, slot: Slot, row_values: Values) -> Settings:
        (rate, decay, arguments), parameter, group = row_values, slot.parameter, slot.group
        rate = rate_for(parameter, rate * group.rate_multiplier)
        momentum = arguments.get("momentum", group.momentum)
        if self._corrects_momentum and slot.previous_rate:
            momentum *= rate / slot.previous_rate
        if slot.is_plain:
            return rate, momentum, 0.0, False
        regularizer = getattr(parameter, "regularizer", None)
        if regularizer is not None and not (self._parameter_table and self._parameter_table.exempts(parameter)):
            if regularizer is not slot.own_decay[0]:
                slot.own_decay = regularizer, read_decay(regularizer, Place((parameter.name,)))
            decay = slot.own_decay[1]
        return rate, momentum, group.weight_decay if decay is None else decay, bool(arguments.get("adapt", group.adapt))

    def _rate_and_decay(self, parameter: paddle.Tensor, values: Values) -> tuple[float, float]:
        settings = self._settings(self._slot_of(parameter), values)
        return settings[RATE], settings[DECAY]

    def state_dict(self) -> dict[str, Any]:
        saved = state.dump(self._slots.values())
        if (scheduler := scheduler_of(self)) is not None:
            saved[state.SCHEDULER] = scheduler.state_dict()
        return saved

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state from either path. One that does not fit is refused, and nothing changes."""
        restored = state.read(state_dict, self._slots.values())
        if (scheduler := scheduler_of(self)) is not None:
            if state.SCHEDULER not in state_dict:
                raise ValueError(f"the state has no {state.SCHEDULER}, but this optimizer follows a scheduler")
            scheduler.set_state_dict(state_dict[state.SCHEDULER])
        self._restore(restored)

    def _staged(self, saved: dict[paddle.Tensor, dict[str, Any]]) -> Callable[[], None]:
        return partial(self._restore, state.read(state.keyed_by_name(saved), self._slots.values()))

    def _restore(self, restored: list[tuple[Any, Any, float]]) -> None:
        for slot, arguments in zip(self._slots.values(), restored):
            slot.restore(*arguments)

    load_state_dict = set_state_dict
