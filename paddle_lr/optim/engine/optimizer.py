"""The base of our optimizers. A subclass gives it a rule and its arguments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY
from ...distributed import ranks
from ...paddle_internals import fleet
from ...paddle_internals.gradients import outside_auto_cast, widened_on_cpu
from ...paddle_internals.layers import has_memory
from ...paddle_internals.ops import dense
from ...paddle_internals.optimizers import (
    Gradients,
    WholeStepOptimizer,
    coefficient_of,
    rate_attribute_of,
    rate_for,
    scheduler_of,
)
from .. import sparse
from ..counting import Counting
from ..idle import IdleLayers
from ..settings.table import Table, Values, name_in
from ..splits import Splits
from ..state import SCHEDULER, restore_training_weights, staged_plain_values, with_tensors, without_averages
from ..swapping import require_training_weights
from . import fused, state, tensor_ops
from .buckets import Bucket, ParameterState, layout_of
from .groups import Group, checked, read_groups
from .rule import Numbers, Rule
from .whole_norms import with_whole_norms

Overrides = tuple[tuple[str, Any], ...]


class RuleOptimizer(Counting, WholeStepOptimizer):
    """One that a builder made has a table, and reads it directly."""

    _rule: Rule
    # The arguments that a group may set, besides the weight decay.
    _group_arguments: ClassVar[tuple[str, ...]]
    # Checks of arguments that take fewer values here than in other optimizers.
    _stricter: ClassVar[Mapping[str, values.Check]] = {}
    # Under the rule, a gradient of zeros moves a weight as far as a real one, so an unused layer should have none.
    _drops_gradients = True
    # Then `_averages(tensor_for)` gives each parameter with its averaged weight.
    _keeps_average = False
    _parameter_table: Table | None = None
    _average: Any = None
    _known_norm: float | None = None

    def __init__(
        self,
        learning_rate: float | LRScheduler,
        parameters: Iterable[Any] | None,
        arguments: Mapping[str, Any],
        grad_clip: Any,
        multi_precision: bool,
        is_fused: bool,
        name: str | None,
    ) -> None:
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = values.rate(learning_rate, argument("learning_rate"))
        self._arguments = checked(arguments, argument())
        self._groups = read_groups(parameters, Group(self._arguments), (DECAY, *self._python_group_arguments()))
        for group in set(self._groups.values()):
            for key, check in self._stricter.items():
                check(group.arguments[key], argument(key))
        self._has_group_clips = any(group.grad_clip for group in self._groups.values())
        self._splits = Splits(self._groups)
        self._idle_layers = IdleLayers(self._groups) if self._drops_gradients else None
        self._is_fused = values.flag(is_fused, argument("fused"))
        if self._is_fused and (first := next(filter(has_memory, self._groups), None)) is not None:
            fused.require_kernel(first.place, self._rule.formula, layout_of(first, first, bool(multi_precision)))
        # Paddle gets no groups: it would clip each alone, and overwrite the parameters' own multipliers and decays.
        super().__init__(learning_rate, list(self._groups), grad_clip, multi_precision, name)

    @cached_property
    def _slots(self) -> dict[paddle.Tensor, ParameterState]:
        """At their first use, by when a builder has attached the table."""
        return {parameter: ParameterState(parameter, self._rule_for(parameter)) for parameter in self._groups}

    def _rule_for(self, parameter: paddle.Tensor) -> Rule:
        return self._rule

    def _python_group_arguments(self) -> Sequence[str]:
        return self._group_arguments

    def _overrides(self, parameter: paddle.Tensor) -> Overrides:
        """Arguments of this tensor that outrank all others, as pairs. `rate_factor` multiplies its rate."""
        return ()

    def _adds_regularizer(self, parameter: paddle.Tensor) -> bool:
        """As in Paddle's AdamW, a parameter's own regularizer is added to its gradient, beside the weight decay."""
        table = self._parameter_table
        return coefficient_of(parameter.regularizer) != 0 and not (table and table.exempts(parameter))

    def _needs_dense(self, parameter: paddle.Tensor) -> bool:
        return True

    def _refuse_splits(self, are_sliced: bool) -> None:
        """Raise, alike on all ranks, if the rule cannot work on parts of tensors."""

    def _current_master(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        slot = self._slots[parameter]
        slot.take_up_writes()
        return slot.master

    def _described(self, parameter: paddle.Tensor, name: str) -> tuple[str, Mapping[str, Any]]:
        """The name of the rule that updates this parameter, and the arguments that this implies."""
        return name, {}

    def _check(self, slot: ParameterState) -> None:
        """For one slot of each kind, before anything changes."""
        if self._is_fused:
            fused.prove(slot, has_average=self._average is not None)
        else:
            tensor_ops.prove(slot)

    def _run(self, buckets: Sequence[Bucket], clip: fused.Clip | None) -> None:
        if self._is_fused:
            fused.step(buckets, clip, self._average and self._average.leave_to_kernel(buckets))
        else:
            tensor_ops.step(buckets)

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        self._planned(gradients, grad_clip, multi_precision)()

    def _planned(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> Callable[[], None]:
        """Check an update. The weights stay as they are until the result is called."""
        given = gradients
        with outside_auto_cast():
            if self._idle_layers:
                gradients = self._idle_layers.without_idle(gradients)
            self._refuse_splits(ranks.are_connected() and self._splits.are_sliced([own for own, _ in gradients]))
            gradients, clip = self._prepared(gradients, grad_clip)
            buckets = self._buckets(gradients, multi_precision)
            idle = self._idle_numbers(gradients) if self._rule.counts_idle_steps else []
            for slot in {bucket.kind: bucket.slots[0] for bucket, _ in buckets}.values():
                self._check(slot)

        def commit() -> None:
            with outside_auto_cast():
                own, tensors = [bucket for bucket, _ in buckets], [tensor for tensor, _ in gradients]
                if self._rule.formula.trust and self._splits.need_totals(tensors):
                    own = with_whole_norms(
                        own, tensors, self._splits, (fused if self._is_fused else tensor_ops).squares
                    )
                self._run(own, clip)
            for bucket, numbers in buckets:
                for slot in bucket.slots:
                    slot.finish_update(numbers)
            for slot, numbers in idle:
                slot.numbers = numbers
            if self._idle_layers:
                self._idle_layers.saw_update(given)

        return commit

    def _prepared(self, gradients: Gradients, grad_clip: Any) -> tuple[Gradients, fused.Clip | None]:
        """Dense, clipped and regularized; or with the clip that is left to the kernels."""
        table = self._parameter_table
        gradients = table.unfrozen(gradients) if table else gradients
        if not all(gradient.is_dense() for _, gradient in gradients):
            gradients = [(p, dense(g, p) if not g.is_dense() and self._needs_dense(p) else g) for p, g in gradients]
        regularized = {p for p, _ in gradients if getattr(p, "regularizer", None) and self._adds_regularizer(p)}
        if not regularized and self._can_fold(grad_clip):
            return gradients, fused.Clip(grad_clip.clip_norm, self._known_norm)
        if (clipped := self._clipped(gradients, grad_clip)) is not gradients:  # A clip gives a scalar the shape [1].
            gradients = [(p, g if p.shape else g.reshape([])) for p, g in clipped]
        if regularized:
            gradients = [
                (p, self._create_regularization_of_grad(p, g) if p in regularized else g) for p, g in gradients
            ]
        return gradients, None

    def _can_fold(self, clip: Any) -> bool:
        """Fleet's clip, and a user's subclass, do more than take one norm."""
        table, plain = self._parameter_table, paddle.nn.ClipGradByGlobalNorm
        is_one_norm = vars(type(clip)).get("_plain_class", type(clip)) is plain and not (table and table.clip_groups)
        return self._is_fused and is_one_norm and not self._has_group_clips and fleet.axis("model").size == 1

    def _fused_norm(self, gradients: Sequence[paddle.Tensor]) -> float | None:
        """None if the kernels cannot take it. Whoever puts it in `_known_norm` saves the step that pass."""
        if not self._is_fused or not all(own.is_dense() and own.is_contiguous() for own in gradients):
            return None
        return fused.norm_of(gradients)

    def _clipped(self, gradients: Gradients, shared_clip: Any) -> Gradients:
        """Fleet's clip asks the other ranks, so each rank calls it, even with nothing."""
        if not (shared_clip or self._has_group_clips) or not (gradients or ranks.are_connected()):
            return gradients
        gradients = widened_on_cpu(gradients)
        if not self._has_group_clips:
            return (
                self._parameter_table.clipped(shared_clip, gradients)
                if self._parameter_table
                else shared_clip(gradients)
            )
        by_clip: dict[Any, Gradients] = defaultdict(list, {shared_clip or list: []})
        for pair in gradients:
            by_clip[self._groups[self._slot_of(pair[0]).whole].grad_clip or shared_clip or list].append(pair)
        return [pair for clip, pairs in by_clip.items() for pair in clip(pairs)]

    def _buckets(self, gradients: Gradients, multi_precision: bool) -> list[tuple[Bucket, Numbers]]:
        """Each with the numbers that its slots have after the update."""
        found: dict[Hashable, tuple[list[ParameterState], list[paddle.Tensor]]] = defaultdict(lambda: ([], []))
        for parameter, gradient in gradients:
            slot = self._slot_of(parameter)
            slot.parameter = parameter
            if not gradient.is_contiguous():
                gradient = gradient.detach().contiguous()
            slot.follow(gradient, multi_precision)
            if slot.size:
                slots, tensors = found[slot.kind, self._bucket_key(slot)]
                slots.append(slot)
                tensors.append(gradient)
        advanced = [self._advanced(slots[0]) for slots, _ in found.values()]
        return [(Bucket(own, *both), numbers) for (own, numbers), both in zip(advanced, found.values())]

    def _idle_numbers(self, gradients: Gradients) -> list[tuple[ParameterState, Numbers]]:
        busy, table = {self._slot_of(tensor).whole for tensor, _ in gradients}, self._parameter_table
        idle = [(p, slot) for p, slot in self._slots.items() if p not in busy and not p.stop_gradient]
        return [(slot, self._advanced(slot, is_idle=True)[1]) for _, slot in (table.unfrozen(idle) if table else idle)]

    def _slot_of(self, tensor: paddle.Tensor) -> ParameterState:
        return self._slots.get(tensor) or self._slots[self._splits.whole(tensor)]

    def _bucket_key(self, slot: ParameterState) -> Hashable:
        """All that the coefficients of a slot depend on."""
        parameter, table = slot.whole, self._parameter_table
        row = table and table.settings_of(parameter)
        return row, self._groups[parameter], rate_attribute_of(parameter), self._overrides(parameter), slot.numbers

    def _advanced(self, slot: ParameterState, is_idle: bool = False) -> tuple[Any, Numbers]:
        parameter, table = slot.whole, self._parameter_table
        if table is None:
            settings = self._settings(parameter, Values(float(self.get_lr()), None, {}))
        else:
            settings = self._settings(parameter, table.values(row := table.settings_of(parameter), self))
        upcoming = table and table.next_beta1(row, self)
        next_beta1 = settings.get("beta1") if upcoming is None else upcoming
        settings |= {"real": layout_of(parameter, parameter, False).real, "shape": parameter.shape, "is_idle": is_idle}
        return slot.rule.advance(slot.numbers, **settings, next_beta1=next_beta1)

    def _settings(self, parameter: paddle.Tensor, row: Values) -> dict[str, Any]:
        group = self._groups[parameter]
        settings = {**group.arguments, **row.arguments, **({} if row.decay is None else {DECAY: row.decay})}
        settings |= {"rate_factor": 1.0, **dict(self._overrides(parameter))}
        return settings | {"rate": rate_for(parameter, row.rate * group.rate_multiplier) * settings["rate_factor"]}

    def _rate_and_decay(self, parameter: paddle.Tensor, row: Values) -> tuple[float, float]:
        """What the next update applies to `parameter`, whose row has these values."""
        settings = self._settings(parameter, row)
        return settings["rate"], settings[DECAY]

    def _sparse_refusal(self, parameter: paddle.Tensor, problem: str) -> ValueError:
        return sparse.refusal(name_in(self, parameter), problem, "give it a group with another `optimizer`")

    def state_dict(self) -> dict[str, Any]:
        require_training_weights(self._slots, "save the optimizer")
        scheduler = scheduler_of(self)
        return state.dump(self._slots.values()) | ({} if scheduler is None else {SCHEDULER: scheduler.state_dict()})

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state from either path. One that does not fit is refused, and nothing changes."""
        require_training_weights(self._slots, "load the optimizer")
        state_dict = with_tensors(state_dict)
        staged_plain_values(self, state_dict)  # We keep none, so this only refuses them.
        commit = self._staged(without_averages(state.sorted_by_parameter(state_dict, self._slots.values())))
        if (scheduler := scheduler_of(self)) is not None:
            if SCHEDULER not in state_dict:
                raise ValueError(
                    f"the state has no {SCHEDULER}, but this optimizer follows a scheduler; "
                    "load it under a constant learning rate"
                )
            scheduler.set_state_dict(state_dict[SCHEDULER])
        commit()
        restore_training_weights(state_dict, self._slots)

    def _staged(self, saved: state.Saved) -> Callable[[], None]:
        return state.staged({self._splits.whole(key): own for key, own in saved.items()}, self._slots.values())

    load_state_dict = set_state_dict
