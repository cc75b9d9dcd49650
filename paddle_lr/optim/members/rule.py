"""Our optimizers as members of an `Updater`. Each is a rule, which the engine applies to buckets of tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import paddle

from ...config import values
from ...config.settings import DECAY
from ...distributed import ranks
from ...paddle_internals import optimizers
from ...paddle_internals.ops import dense
from ...paddle_internals.optimizers import Gradients, rate_attribute_of, rate_attributes_of, rate_for, scheduler_of
from .. import sparse
from ..engine import proof, tensor_ops
from ..engine.buckets import Bucket, Plan, Tensors
from ..engine.fused import FusedStep
from ..engine.parameter_state import ParameterState, Progress
from ..engine.rule import Numbers, Rule
from ..engine.square_sums import GlobalSquares
from ..engine.survey import Survey, are_same
from ..engine.whole_norms import with_whole_norms
from ..kernels.arguments import Shared
from ..settings.arguments import L1Strength
from ..settings.table import Row, Table
from ..splits import Splits
from ..state import SCHEDULER, Commit, TensorState, flattened, refuse_plain_values, require_distinct_names
from ..swapping import require_training_weights
from . import penalties
from .base import Applied, Extras, Member
from .fused_update import FusedUpdate, can_fold, needs_clip, with_value_clip
from .idle import IdleLayers
from .penalties import Penalty
from .rule_state import saved_slots, saved_updates, stage_states

Overrides = tuple[tuple[str, Any], ...]


class _Kept(NamedTuple):
    """A plan, and all that it depends on. `wholes` are the parameters that the `tensors` are, or are slices of."""

    seen: list[Any]
    tensors: Tensors
    wholes: Tensors
    plan: Plan
    fused: FusedUpdate | None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of the optimizer has other tensors.


class RuleMember(Member):
    """Applies a rule. A subclass names the rule, and overrides the first few methods where its optimizer is special.

    Attributes:
        updates: The number of updates so far. Only compact rounding depends on it, and only then is it saved.
    """

    rule: Rule
    # The arguments that a section's group may set, besides the weight decay.
    group_arguments: ClassVar[tuple[str, ...]]
    # The arguments that only a group in Python may set.
    python_group_arguments: ClassVar[tuple[str, ...]] = ()
    # The arguments that are a user's functions of a parameter. Their answers may change at any update.
    callbacks: ClassVar[tuple[str, ...]] = ()
    # Checks of arguments that take other values here than in other optimizers.
    special_checks: ClassVar[Mapping[str, values.Check]] = {}
    drops_gradients = True

    def __init__(
        self, optimizer: Any, table: Table, arguments: dict[str, Any], is_fused: bool, is_compact: bool
    ) -> None:
        super().__init__(optimizer, table)
        self.parameters = table.parameters
        self.arguments = arguments
        self.is_fused = is_fused
        self.is_compact = is_compact
        self.splits = Splits(self.parameters)
        self.updates = 0
        self._idle_layers = IdleLayers(self.parameters) if self.drops_gradients else None
        self._kept: _Kept | None = None
        self._has_lent_state = False
        self._squares = GlobalSquares()

    def rule_for(self, parameter: paddle.Tensor) -> Rule:
        return self.rule

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        """Return the arguments of this tensor that outrank all others. `rate_factor` multiplies its rate."""
        return ()

    def regularizer_of(self, parameter: paddle.Tensor) -> Any:
        """Return the parameter's own regularizer, if it applies."""
        regularizer = getattr(parameter, "regularizer", None)
        return None if regularizer is None or self.table.exempts(parameter) else regularizer

    def penalty_of(self, parameter: paddle.Tensor, arguments: Mapping[str, Any]) -> Penalty:
        """As in Paddle's AdamW, a parameter's own regularizer is added to its gradient, beside the weight decay."""
        return penalties.penalty_of(self.regularizer_of(parameter))

    def check_sparse(self, parameter: paddle.Tensor) -> None:
        """Raise if the parameter's sparse gradient may not be made dense."""

    def check(self, bucket: Bucket, extras: Extras) -> None:
        """Check a bucket, before anything changes."""
        if self.is_fused:
            proof.prove(bucket, has_average=extras.average is not None)
        else:
            tensor_ops.prove(bucket)

    def run(self, buckets: Sequence[Bucket], kernels: FusedStep | None, shared: Shared) -> None:
        if kernels:
            kernels.step(buckets, shared)
        else:
            tensor_ops.step(buckets)

    @cached_property
    def states(self) -> dict[paddle.Tensor, ParameterState]:
        """The state of each parameter. It is made at its first use, by when a builder has given us its table."""
        return {tensor: ParameterState(tensor, self.rule_for(tensor), self.is_compact) for tensor in self.parameters}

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
        survey = Survey.of_pairs(gradients)
        if survey.are_dense:
            return survey
        for tensor, gradient in gradients:
            if not gradient.is_dense():
                self.check_sparse(tensor)
        return [
            (tensor, gradient if gradient.is_dense() else dense(gradient, tensor)) for tensor, gradient in gradients
        ]

    def applies_clip(self, clip: Any, gradients: Gradients) -> bool:
        if not self.is_fused or penalties.has_custom(Survey.of_pairs(gradients).regularizers):
            return False
        has_split_tensors = ranks.are_connected() and self.splits.need_totals([tensor for tensor, _ in gradients])
        return can_fold(clip, self.table, has_split_tensors)

    def squares_of(self, gradients: Gradients) -> list[paddle.Tensor] | None:
        return self._squares.of(Survey.of_pairs(gradients)) if self.is_fused else None

    def prepare(self, pairs: Gradients, extras: Extras) -> Commit:
        survey = Survey.of_pairs(pairs)
        tensors = survey.tensors
        if extras.clip is None and penalties.has_custom(survey.regularizers):
            survey = Survey(tensors, list(map(self._with_custom_regularizer, tensors, survey.gradients)))
        survey = survey.contiguous().beside_their_tensors()
        *_, plan, fused = self._plan_for(survey, extras)
        for state in plan.states_with_copies:
            state.take_up_writes()
        advanced = [self._bucket_of(*share, extras) for share in plan.shares(survey)]
        buckets = [bucket for bucket, _ in advanced]
        idle_numbers = self._idle_numbers(tensors) if self.rule.counts_idle_steps else []
        for bucket in buckets:
            self.check(bucket, extras)

        def commit() -> None:
            shared = fused.start(survey, extras, self.updates) if fused else Shared()
            kernels = fused.kernels if fused else None
            self.run(self._with_whole_norms(buckets, tensors, kernels, shared), kernels, shared)
            self.updates += 1
            for bucket, numbers in advanced:
                progress = bucket.states[0].progress
                progress.numbers = numbers
                progress.has_moved = True
            for state in plan.states_with_copies:
                state.settle_writes()
            for state, numbers in idle_numbers:
                state.progress = Progress(numbers, state.has_moved)
            if self._idle_layers:
                self._idle_layers.saw_update()

        return commit

    def _with_custom_regularizer(self, tensor: paddle.Tensor, gradient: paddle.Tensor) -> paddle.Tensor:
        if penalties.is_custom(self.regularizer_of(tensor)):
            return optimizers.regularized(self.optimizer, tensor, gradient)
        return gradient

    def _plan_for(self, survey: Survey, extras: Extras) -> _Kept:
        """Return the last update's plan if nothing that it depends on has changed, and else a new one."""
        keeps_masters = optimizers.keeps_masters(self.optimizer)
        tensors = survey.tensors
        kept = self._kept if self._kept and are_same(self._kept.tensors, tensors) else None
        wholes = kept.wholes if kept else list(map(self.splits.whole, tensors))
        rate_attributes = rate_attributes_of(wholes)
        seen = [
            keeps_masters,
            type(extras.clip),
            extras.average and extras.average.revision,
            survey.fingerprints,
            survey.need_clip,
            list(map(type, rate_attributes)),  # A tensor there means something else than an equal number.
            rate_attributes,
            penalties.fingerprint(survey.regularizers),
            list(map(self.overrides, wholes)) if self._has_callbacks else None,
        ]
        if kept and kept.seen == seen:
            # Only someone who has been given the state can move it, as a trainer does to offload it.
            has_moved = self._has_lent_state and kept.fused and not kept.fused.kernels.is_current
            if not has_moved:
                return kept
        self._kept = None
        states = [self.states[whole] for whole in wholes]
        for state, tensor in zip(states, tensors):
            state.parameter = tensor
        plan = Plan(states, survey, keeps_masters, self.bucket_key)
        fused = FusedUpdate(plan, survey, self.table, extras) if self.is_fused and plan.states else None
        self._kept = _Kept(seen, list(tensors), wholes, plan, fused)
        return self._kept

    @cached_property
    def _has_callbacks(self) -> bool:
        all_arguments = [self.arguments, *(settings.arguments for settings in self.table.settings)]
        return any(arguments.get(key) for arguments in all_arguments for key in self.callbacks)

    def _bucket_of(self, states: list[ParameterState], gradients: Tensors, extras: Extras) -> tuple[Bucket, Numbers]:
        """Return a bucket with the coefficients of the next update, and the numbers that its states have after it."""
        first = states[0]
        arguments = self._arguments_for(first.whole)
        coefficients, numbers = self.advanced(first, arguments)
        bucket = self.penalty_of(first.whole, arguments).added_to(Bucket.of(coefficients, states, gradients))
        return with_value_clip(bucket, extras.clip), numbers

    def _with_whole_norms(
        self, buckets: list[Bucket], tensors: Tensors, kernels: FusedStep | None, shared: Shared
    ) -> list[Bucket]:
        if not self.rule.formula.trust or not self.splits.need_totals(tensors):
            return buckets
        squares_of = partial(kernels.squares, shared=shared) if kernels else tensor_ops.squares
        return with_whole_norms(buckets, tensors, self.splits, squares_of)

    def _idle_numbers(self, tensors: Tensors) -> list[tuple[ParameterState, Numbers]]:
        if len(tensors) == len(self.states):
            return []
        busy = set(map(self.splits.whole, tensors))
        idle = [pair for pair in self.states.items() if pair[0] not in busy and not pair[0].stop_gradient]
        return [
            (state, self.advanced(state, self._arguments_for(parameter), is_idle=True)[1])
            for parameter, state in self.table.unfrozen(idle)
        ]

    def bucket_key(self, state: ParameterState) -> Hashable:
        """Return all that the coefficients of a parameter depend on, besides its state."""
        parameter = state.whole
        return (
            self.table.settings_of(parameter),
            rate_attribute_of(parameter),
            self.overrides(parameter),
            penalties.key_of(self.regularizer_of(parameter)),
            needs_clip(state),
        )

    def advanced(
        self, state: ParameterState, arguments: Mapping[str, Any], is_idle: bool = False
    ) -> tuple[Any, Numbers]:
        """Return the coefficients of the next update, and the parameter's numbers after it."""
        parameter = state.whole
        next_beta1 = self.table.next_beta1(self.table.settings_of(parameter), self.optimizer)
        return state.rule.advance(
            state.numbers,
            **arguments,
            next_beta1=arguments.get("beta1") if next_beta1 is None else next_beta1,
            real="float64" if parameter.dtype == paddle.float64 else "float32",
            shape=parameter.shape,
            is_idle=is_idle,
        )

    def _arguments_for(self, parameter: paddle.Tensor) -> dict[str, Any]:
        """Combine the optimizer's arguments, the row and the parameter's attributes. `describe` comes here too."""
        settings = self.table.settings_of(parameter)
        row = self.table.values(settings, self.optimizer)
        arguments = {"rate_factor": 1.0, **self.arguments, **row.arguments}
        if row.decay is not None:
            arguments[DECAY] = L1Strength(row.decay) if settings.decay and settings.decay.is_l1 else row.decay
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
        self._has_lent_state = True
        slots = {parameter: saved_slots(state, self.updates) for parameter, state in self.states.items()}
        flat_state = flattened(slots, {parameter for parameter, state in self.states.items() if state.rule.is_paddles})
        scheduler = scheduler_of(self.optimizer)
        if scheduler is not None:
            flat_state[SCHEDULER] = scheduler.state_dict()
        return flat_state

    def stage(self, saved: TensorState) -> Commit:
        return self.stage_into(self.states, {self.splits.whole(tensor): slots for tensor, slots in saved.items()})

    def stage_into(self, states: dict[paddle.Tensor, ParameterState], saved: TensorState) -> Commit:
        """Check the saved state of whole parameters. When the result is called, `states` become the member's."""
        load = stage_states(saved, states)
        updates = saved_updates(saved)

        def commit() -> None:
            self._kept = None
            self.states = states
            self.updates = updates
            load()

        return commit

    def stage_plain_values(self, saved: Mapping[str, Any]) -> Commit:
        refuse_plain_values(type(self.optimizer), saved)
        return lambda: None
