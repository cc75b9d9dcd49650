"""Our optimizers as members of an `Updater`. Each is a rule, which the engine applies to buckets of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY, DEFAULT
from ...distributed import ranks
from ...paddle_internals import fleet, optimizers
from ...paddle_internals.layers import has_memory
from ...paddle_internals.ops import dense
from ...paddle_internals.optimizers import Gradients, coefficient_of, rate_attribute_of, rate_for, scheduler_of
from .. import sparse
from ..clip import is_plain_global_clip
from ..engine import fused, tensor_ops
from ..engine.buckets import Bucket, ParameterState, layout_of
from ..engine.rule import Numbers, Rule
from ..engine.whole_norms import with_whole_norms
from ..settings.arguments import checked, table_for_groups
from ..settings.table import Row, Table
from ..splits import Splits
from ..state import (
    SCHEDULER,
    Commit,
    TensorState,
    flattened,
    refuse_plain_values,
    require_distinct_names,
)
from ..swapping import require_training_weights
from ..updater import Updater, UpdaterOwner
from .base import Applied, Extras, Member
from .idle import IdleLayers
from .rule_state import saved_slots, stage_states

Overrides = tuple[tuple[str, Any], ...]


class RuleMember(Member):
    """Applies a rule. A subclass names the rule, and overrides the first few methods where its optimizer is special."""

    rule: Rule
    # The arguments that a section's group may set, besides the weight decay.
    group_arguments: ClassVar[tuple[str, ...]]
    # The arguments that only a group in Python may set.
    python_group_arguments: ClassVar[tuple[str, ...]] = ()
    # Checks of arguments that take fewer values here than in other optimizers.
    stricter_checks: ClassVar[Mapping[str, values.Check]] = {}
    drops_gradients = True

    def __init__(self, optimizer: Any, table: Table, arguments: dict[str, Any], is_fused: bool) -> None:
        super().__init__(optimizer, table)
        self.parameters = table.parameters
        self.arguments = arguments
        self.is_fused = is_fused
        self.splits = Splits(self.parameters)
        self._idle_layers = IdleLayers(self.parameters) if self.drops_gradients else None

    def rule_for(self, parameter: paddle.Tensor) -> Rule:
        return self.rule

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        """Return the arguments of this tensor that outrank all others. `rate_factor` multiplies its rate."""
        return ()

    def adds_regularizer(self, parameter: paddle.Tensor) -> bool:
        """As in Paddle's AdamW, a parameter's own regularizer is added to its gradient, beside the weight decay."""
        return coefficient_of(parameter.regularizer) != 0 and not self.table.exempts(parameter)

    def check_sparse(self, parameter: paddle.Tensor) -> None:
        """Raise if the parameter's sparse gradient may not be made dense."""

    def check(self, state: ParameterState, extras: Extras) -> None:
        """Check one parameter of each kind, before anything changes."""
        if self.is_fused:
            fused.prove(state, has_average=extras.average is not None)
        else:
            tensor_ops.prove(state)

    def run(self, buckets: Sequence[Bucket], extras: Extras) -> None:
        if not self.is_fused:
            tensor_ops.step(buckets)
            return
        clip = None if extras.clip is None else fused.Clip(extras.clip.clip_norm, extras.known_norm)
        averages = None if extras.average is None else extras.average.leave_to_kernel(buckets)
        fused.step(buckets, clip, averages)

    @cached_property
    def states(self) -> dict[paddle.Tensor, ParameterState]:
        """The state of each parameter. It is made at its first use, by when a builder has given us its table."""
        return {parameter: ParameterState(parameter, self.rule_for(parameter)) for parameter in self.parameters}

    def argument_of(self, parameter: paddle.Tensor, key: str) -> Any:
        """Return an argument that follows no schedule, from the parameter's row or else from the optimizer."""
        row_arguments = self.table.settings_of(parameter).arguments if self.table.has_arguments else {}
        return row_arguments[key] if key in row_arguments else self.arguments.get(key)

    def sparse_refusal(self, parameter: paddle.Tensor, problem: str) -> ValueError:
        return sparse.refusal(self.table.name_of(parameter), problem, "give it a group with another `optimizer`")

    def select(self, gradients: Gradients, clip: Any) -> Gradients:
        if self._idle_layers:
            gradients = self._idle_layers.without_idle(gradients)
        are_sliced = ranks.are_connected() and self.splits.are_sliced([tensor for tensor, _ in gradients])
        self.refuse_splits(are_sliced)
        if all(gradient.is_dense() for _, gradient in gradients):
            return gradients
        for tensor, gradient in gradients:
            if not gradient.is_dense():
                self.check_sparse(tensor)
        return [
            (tensor, gradient if gradient.is_dense() else dense(gradient, tensor)) for tensor, gradient in gradients
        ]

    def applies_clip(self, clip: Any, gradients: Gradients) -> bool:
        if not (self.is_fused and is_plain_global_clip(clip) and self.table.has_one_norm):
            return False
        return fleet.axis("model").size == 1 and not self._regularized(gradients)

    def _regularized(self, gradients: Gradients) -> set[paddle.Tensor]:
        with_regularizer = [tensor for tensor, _ in gradients if getattr(tensor, "regularizer", None)]
        return set(filter(self.adds_regularizer, with_regularizer))

    def norm_of(self, gradients: list[paddle.Tensor]) -> float | None:
        if self.is_fused and all(gradient.is_dense() and gradient.is_contiguous() for gradient in gradients):
            return fused.norm_of(gradients)
        return None

    def prepare(self, gradients: Gradients, extras: Extras) -> Commit:
        regularized = self._regularized(gradients) if extras.clip is None else set()
        if regularized:
            add = partial(optimizers.regularized, self.optimizer)
            gradients = [
                (tensor, add(tensor, gradient) if tensor in regularized else gradient) for tensor, gradient in gradients
            ]
        buckets, new_numbers = self._buckets(gradients)
        idle_numbers = self._idle_numbers(gradients) if self.rule.counts_idle_steps else []
        for state in {bucket.kind: bucket.states[0] for bucket in buckets}.values():
            self.check(state, extras)

        def commit() -> None:
            self.run(self._with_whole_norms(buckets, gradients), extras)
            for bucket, numbers in zip(buckets, new_numbers):
                for state in bucket.states:
                    state.finish_update(numbers)
            for state, numbers in idle_numbers:
                state.numbers = numbers
            if self._idle_layers:
                self._idle_layers.saw_update()

        return commit

    def _with_whole_norms(self, buckets: list[Bucket], gradients: Gradients) -> list[Bucket]:
        if not self.rule.formula.trust:
            return buckets
        tensors = [tensor for tensor, _ in gradients]
        if not self.splits.need_totals(tensors):
            return buckets
        return with_whole_norms(buckets, tensors, self.splits, fused.squares if self.is_fused else tensor_ops.squares)

    def _buckets(self, gradients: Gradients) -> tuple[list[Bucket], list[Numbers]]:
        """Return the buckets, and for each the numbers that its parameters have after the update."""
        keeps_masters = optimizers.keeps_masters(self.optimizer)
        found: dict[Hashable, tuple[list[ParameterState], list[paddle.Tensor]]] = defaultdict(lambda: ([], []))
        for tensor, gradient in gradients:
            state = self._state_of(tensor)
            state.parameter = tensor
            if not gradient.is_contiguous():
                gradient = gradient.detach().contiguous()
            state.follow(gradient, keeps_masters)
            if state.size:
                states, bucket_gradients = found[state.kind, self.bucket_key(state)]
                states.append(state)
                bucket_gradients.append(gradient)
        buckets = []
        new_numbers = []
        for states, bucket_gradients in found.values():
            coefficients, numbers = self.advanced(states[0])
            buckets.append(Bucket(coefficients, states, bucket_gradients))
            new_numbers.append(numbers)
        return buckets, new_numbers

    def _idle_numbers(self, gradients: Gradients) -> list[tuple[ParameterState, Numbers]]:
        busy = {self._state_of(tensor).whole for tensor, _ in gradients}
        idle = [pair for pair in self.states.items() if pair[0] not in busy and not pair[0].stop_gradient]
        return [(state, self.advanced(state, is_idle=True)[1]) for _, state in self.table.unfrozen(idle)]

    def _state_of(self, tensor: paddle.Tensor) -> ParameterState:
        return self.states.get(tensor) or self.states[self.splits.whole(tensor)]

    def bucket_key(self, state: ParameterState) -> Hashable:
        """Return all that the coefficients of a parameter depend on."""
        parameter = state.whole
        return self.table.settings_of(parameter), rate_attribute_of(parameter), self.overrides(parameter), state.numbers

    def advanced(self, state: ParameterState, is_idle: bool = False) -> tuple[Any, Numbers]:
        """Return the coefficients of the next update, and the parameter's numbers after it."""
        parameter = state.whole
        arguments = self._arguments_for(parameter)
        next_beta1 = self.table.next_beta1(self.table.settings_of(parameter), self.optimizer)
        arguments["next_beta1"] = arguments.get("beta1") if next_beta1 is None else next_beta1
        real = layout_of(parameter, parameter, False).real
        return state.rule.advance(state.numbers, **arguments, real=real, shape=parameter.shape, is_idle=is_idle)

    def _arguments_for(self, parameter: paddle.Tensor) -> dict[str, Any]:
        """Combine the optimizer's arguments, the row and the parameter's attributes. `describe` comes here too."""
        row = self.table.values(self.table.settings_of(parameter), self.optimizer)
        arguments = {"rate_factor": 1.0, **self.arguments, **row.arguments}
        if row.decay is not None:
            arguments[DECAY] = row.decay
        arguments.update(self.overrides(parameter))
        arguments["rate"] = rate_for(parameter, row.rate) * arguments["rate_factor"]
        return arguments

    def applied_to(self, row: Row) -> Applied:
        arguments = self._arguments_for(row.parameter)
        of_row = self.table.values(self.table.settings_of(row.parameter), self.optimizer).arguments
        return Applied(row.settings.optimizer, arguments["rate"], arguments[DECAY], of_row)

    def shared_arguments(self, attributes: Mapping[str, str]) -> dict[str, Any]:
        return {key: self.arguments.get(key) for key in attributes}

    def master_of(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        if not optimizers.keeps_masters(self.optimizer):
            return None
        state = self.states[parameter]
        state.take_up_writes()
        return state.master

    def saw_clear(self) -> None:
        if self._idle_layers:
            self._idle_layers.has_cleared = True

    def state_tensors(self) -> Iterable[paddle.Tensor]:
        return self.parameters

    def flat_state(self) -> dict[str, Any]:
        require_training_weights(self.parameters, "save the optimizer")
        require_distinct_names(self.parameters)
        slots = {parameter: saved_slots(state) for parameter, state in self.states.items()}
        flat_state = flattened(slots, {parameter for parameter, state in self.states.items() if state.rule.is_paddles})
        scheduler = scheduler_of(self.optimizer)
        if scheduler is not None:
            flat_state[SCHEDULER] = scheduler.state_dict()
        return flat_state

    def stage(self, saved: TensorState) -> Commit:
        return stage_states({self.splits.whole(tensor): slots for tensor, slots in saved.items()}, self.states)

    def stage_plain_values(self, saved: Mapping[str, Any]) -> Commit:
        refuse_plain_values(type(self.optimizer), saved)
        return lambda: None


class RuleOptimizer(UpdaterOwner, paddle.optimizer.Optimizer):
    """The base of our optimizers. A subclass gives it a member's class and its arguments."""

    def __init__(
        self,
        member_class: type[RuleMember],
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
        arguments = checked(arguments, argument())
        keys = (DECAY, *member_class.group_arguments, *member_class.python_group_arguments)
        table = table_for_groups(parameters, type(self).__name__, keys)
        for settings in table.settings:
            for key, check in member_class.stricter_checks.items():
                check(settings.arguments.get(key, arguments[key]), argument(key))
        # Paddle gets no groups: it would clip each alone, and overwrite the parameters' own multipliers and decays.
        super().__init__(learning_rate, list(table.parameters), grad_clip=grad_clip, name=name)
        self._multi_precision = multi_precision
        member = member_class(self, table, arguments, values.flag(is_fused, argument("fused")))
        first = next(filter(has_memory, table.parameters), None) if member.is_fused else None
        if first is not None:
            fused.require_kernel(first.place, member.rule.formula, layout_of(first, first, bool(multi_precision)))
        self.updater = Updater(self, table, {DEFAULT: member})


def attach_table(optimizer: RuleOptimizer, table: Table, keeps_masters: bool) -> None:
    """Give one of our optimizers a section's table."""
    member = optimizer.updater.first_member
    member.table = table.over(member.table)
    optimizers.keep_masters(optimizer, keeps_masters)
    optimizer.updater = Updater(optimizer, member.table, {DEFAULT: member})
