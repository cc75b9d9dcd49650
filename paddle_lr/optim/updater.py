"""The owner of an update. Paddle's `optimizer.step()` lists the gradients, and hands them to `Updater.step`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import paddle

from ..config.errors import shown
from ..config.settings import DEFAULT
from ..distributed import ranks
from ..paddle_internals import fleet, optimizers
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.optimizers import Gradients, Mixin, Pair, scheduler_of
from ..paddle_internals.sharding import all_parameters, parameter_name
from . import state as flat
from .average import Average
from .averaged_model import restore_training_weights
from .clip import clip_gradients
from .engine.survey import Survey
from .history import record_clear, record_update
from .members.base import Extras, Member
from .settings.statistics import refuse_held_statistics
from .settings.table import Table, updater_of
from .settings.thawing import Thawing
from .state import Commit, NamedState, TensorState, call_all
from .swapping import require_training_weights


class Updater:
    """Owns the table, the optimizers, the clip and the average of one update. One optimizer is a list of one member.

    Fleet and `paddle.amp.decorate` replace the clip and other attributes of the optimizer that they are given, so
    those are read from it at each step.

    Attributes:
        average: The section's `ema`.
        thawing: For a section with `frozen: DURATION`.
        known_norm: The one norm that the clip needs, from a caller that lets us scale the gradients in place.
        known_gradients: The gradients, from a caller that has listed and read them for that norm.
        whole_model_optimizer: For a rank with a part of the model, one for all of it. It only answers `describe`.
        has_unsharded_state: True from a load into an optimizer without sharding until the next update.
    """

    def __init__(self, optimizer: Any, table: Table, members: Mapping[str, Member]) -> None:
        self.optimizer = optimizer
        self.table = table
        self._members = dict(members)
        self.first_member = next(iter(members.values()))
        # The optimizers that groups have chosen, if any.
        self._parts = [member.optimizer for member in members.values() if member.optimizer is not optimizer]
        self._started_with_masters = optimizers.keeps_masters(optimizer)
        self.average: Average | None = None
        self.thawing: Thawing | None = None
        self.known_norm: float | None = None
        self.known_gradients: Survey | None = None
        self.whole_model_optimizer: Any = None
        self.has_unsharded_state = False
        self.has_stepped = False
        self._commits: list[Commit] = []

    @property
    def is_combined(self) -> bool:
        """Whether groups have optimizers of their own."""
        return bool(self._parts)

    @property
    def members(self) -> Mapping[str, Member]:
        """The members by the group that chose each, with the scheduler that the optimizer has now."""
        for part in self._parts:
            optimizers.copy_rate(self.optimizer, part)
            if optimizers.keeps_masters(self.optimizer) and not self._started_with_masters:
                optimizers.keep_masters(part, True)
        return self._members

    def bind(self, optimizer: Any) -> None:
        """Read the settings from this optimizer. It is another one only after `copy.copy`, whose result shares us."""
        if not self._parts:
            self.first_member.optimizer = optimizer
        self.optimizer = optimizer

    def member_for(self, tensor: paddle.Tensor) -> Member:
        if not self._parts:
            return self.first_member
        return self._members[self.table.settings_of(tensor).owner]

    def step(self, gradients: Gradients) -> None:
        """Make one update, unless a `GradScaler` has reported an overflow."""
        require_training_weights(self.table.parameters, "make an update")
        if not isinstance(gradients, Survey):  # Paddle 2.6's sharding also passes parameters without a gradient.
            gradients = [pair for pair in gradients if pair[1] is not None]
        self._follow_thaws()  # The optimizer may be a copy, or have got another scheduler.
        self._check_before_step(gradients)
        is_skipped = optimizers.take_overflow(self.optimizer)
        if not is_skipped:
            with paddle.no_grad(), outside_auto_cast():
                self.prepare(gradients)
                self.commit()
        record_update(self.optimizer, is_skipped, gradients)

    def prepare(self, gradients: Gradients) -> None:
        """Select, clip and check the gradients. If this raises, no weight has changed."""
        members = self.members
        clip = optimizers.clip_of(self.optimizer)
        # Only the gradients tell which parameters a rank updates. Until its first one, a weight is its own average.
        self.start_average([tensor for tensor, _ in gradients] if ranks.are_connected() else None)
        shares = self._shares(self.table.unfrozen(gradients))
        selections = [members[owner].select(share, clip) for owner, share in shares.items()]
        selected = list(chain.from_iterable(selections)) if self._parts else selections[0]
        if clip is not None and not self._parts and self.first_member.applies_clip(clip, selected):
            extras = Extras(clip, self.known_norm, self.average)
        else:
            extras = Extras(average=None if self._parts else self.average)
            selected = clip_gradients(self.table, clip, selected, self.known_norm)
        self._commits = []
        for owner, share in self._shares(selected).items():
            # A member may have to add up norms with other ranks, even if it gets nothing on this one.
            if shares[owner] or not self._parts or ranks.are_connected():
                self._commits.append(members[owner].prepare(share, extras))

    def commit(self) -> None:
        """Apply the prepared update to the weights, and move their average."""
        commits = self._commits
        self._commits = []
        call_all(commits)
        self.advance_average()

    def _follow_thaws(self) -> None:
        if self.thawing:
            self.thawing.follow(scheduler_of(self.optimizer))

    def _shares(self, gradients: Gradients) -> Mapping[str, Gradients]:
        """Sort the gradients by the member that updates them."""
        if not self._parts:
            return dict.fromkeys(self._members, gradients)
        shares: dict[str, list[Pair]] = {owner: [] for owner in self._members}
        for pair in gradients:
            shares[self.table.settings_of(pair[0]).owner].append(pair)
        return shares

    def _check_before_step(self, gradients: Gradients) -> None:
        if self.has_unsharded_state and any(parameter_name(tensor.name) != tensor.name for tensor, _ in gradients):
            raise ValueError(
                "the checkpoint was loaded before group_sharded_parallel divided the parameters, so their slices have "
                "no optimizer state; call load_checkpoint after it"
            )
        self.has_unsharded_state = False
        if fleet.sharding_option("split_param"):
            fleet.prepare_new_slices((tensor for tensor, _ in gradients), self.table.parameters)
        if not self.has_stepped:
            refuse_held_statistics(self.table)
        self.has_stepped = True

    def start_average(self, tensors: list[paddle.Tensor] | None) -> None:
        """Start the averages of these tensors, or of all. That happens late, so that weights may be loaded first."""
        if self.average is None:
            return
        if tensors is None:
            self.average.start_all(self.master_of)
        else:
            self.average.start([*tensors, *self.average.statistics], self.master_of)
        self.average.follow_loads()

    def advance_average(self) -> None:
        if self.average is not None:
            self.average.advance(self.master_of)

    def master_of(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        return self.member_for(parameter).master_of(parameter)

    def flat_state(self) -> dict[str, Any]:
        """Return the optimizer's `state_dict()`."""
        if self.average is not None:
            require_training_weights(self.table.parameters, "save the optimizer")
        merged: dict[str, Any] = {}
        for owner, member in self.members.items():
            state = member.flat_state()
            if self._parts:
                state = flat.for_merging(state, owner, merged)
            merged |= state
        if self.average is not None:
            merged |= flat.flattened(self.average.slots())
        return merged

    def load_flat_state(self, flat_state: Mapping[str, Any]) -> None:
        """Do the optimizer's `set_state_dict()`."""
        flat_state = flat.with_tensors(flat_state)
        training_weights = flat_state.pop(flat.TRAINING_WEIGHTS, {})
        commits = []
        if self.average is not None:
            averages, flat_state = flat.split_averages(flat_state, self.table.parameters)
            commits.append(self.average.stage_slots(averages, has_other_state=len(flat_state) > 1))
        if self._parts or not self.first_member.load_lazily(flat_state):
            commits.insert(0, self._stage_flat_state(flat_state))
        call_all(commits)
        restore_training_weights(training_weights, self.table.parameters)

    def _stage_flat_state(self, flat_state: Mapping[str, Any]) -> Commit:
        require_training_weights(self.table.parameters, "load the optimizer")
        tensors = [tensor for member in self.members.values() for tensor in member.state_tensors()]
        commits = [
            self._stage_members(flat.without_averages(flat.by_tensor(flat_state, tensors))),
            self.stage_plain_values(flat.plain_values(flat_state)),
        ]
        scheduler = scheduler_of(self.optimizer)
        if scheduler is not None:
            if flat.SCHEDULER not in flat_state:
                raise ValueError(
                    f"the state has no {flat.SCHEDULER}, but this optimizer follows a scheduler; "
                    "load it under a constant learning rate"
                )
            commits.insert(0, partial(scheduler.set_state_dict, flat_state[flat.SCHEDULER]))
        return partial(call_all, commits)

    def state(self) -> TensorState:
        """Return the tensors of the state, by parameter and slot. `stage` takes them back."""
        return flat.by_tensor(self.flat_state(), self.table.parameters)

    def stage(self, state: TensorState) -> Commit:
        """Check a state. Nothing changes until the result is called."""
        if self.average is None:
            return self._stage_members(flat.without_averages(state))
        averages, others = flat.averages_and_others(state)
        commits = [self._stage_members(others), self.average.stage_slots(averages, has_other_state=bool(others))]
        return partial(call_all, commits)

    def _stage_members(self, state: TensorState) -> Commit:
        shares = self._shares(list(state.items()))
        return partial(call_all, [member.stage(dict(shares[owner])) for owner, member in self.members.items()])

    def stage_plain_values(self, saved: Mapping[str, Any]) -> Commit:
        """Check the values of a state that are no tensors. Call the result after that of `stage`."""
        if not self._parts:
            return self.first_member.stage_plain_values(saved)
        shares: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in saved.items():
            owner, _, name = key.rpartition("/")
            if owner not in self._members:
                raise ValueError(f"the optimizer's state has {shown(key)}, which belongs to none of its groups")
            shares[owner][name] = value
        return partial(call_all, [self.members[owner].stage_plain_values(share) for owner, share in shares.items()])

    @contextmanager
    def on_trial(self, scheduler: Any) -> Iterator[None]:
        """Follow another scheduler and work on a copy of the state, and leave no trace afterwards."""
        state = self.state()
        with ExitStack() as undo:
            undo.callback(self._follow_thaws)
            for optimizer in (self.optimizer, *self._parts):
                undo.enter_context(optimizers.on_trial(optimizer, scheduler))
            for member in self._members.values():
                member.set_trial(True)
                undo.callback(member.set_trial, False)
            self._follow_thaws()
            self.stage(state)()
            # Our members and the average keep their state in objects of their own, which the trial shares.
            undo.callback(self.stage(state))
            yield


class UpdaterOwner(Mixin):
    """The part of an optimizer that hands its updates and its state over to its `Updater`."""

    updater: Updater

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0) -> Any:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(f"{type(self).__name__} works in dynamic graphs only; remove paddle.enable_static()")
        self.updater.bind(self)
        self.updater.step(params_grads)
        return []

    def clear_grad(self, *args: Any, **kwargs: Any) -> None:
        record_clear(self)
        super().clear_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the optimizer, with its master weights, its average and its scheduler."""
        return self.updater.flat_state()

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state. Our optimizers refuse one that does not fit, and nothing changes."""
        self.updater.load_flat_state(state_dict)

    load_state_dict = set_state_dict


class CombinedOptimizer(UpdaterOwner, paddle.optimizer.Optimizer):
    """The optimizer of a section whose groups choose optimizers of their own. Those have no clip."""

    def __init__(
        self, scheduler: Any, table: Table, parts: Mapping[str, Any], grad_clip: Any, multi_precision: bool
    ) -> None:
        super().__init__(scheduler, list(table.parameters), grad_clip=grad_clip)
        self._multi_precision = multi_precision
        members = {owner: part.updater.members[DEFAULT] for owner, part in parts.items()}
        self.updater = Updater(self, table, members)


def stage_state(optimizer: Any, named: Mapping[str, paddle.Tensor], state: NamedState) -> Commit:
    """Check a state for any optimizer, also one without an updater. Nothing changes until the result is called.

    Under sharding, `named` has the tensors that the optimizer is given. A value may be a tensor, an array, or anything
    else with a `shape` and a `dtype` that NumPy can read and slice.
    """
    updated = {parameter_name(tensor.name) for tensor in all_parameters(optimizer)}
    _, without_averages = flat.averages_and_others(state)
    foreign = [
        name
        for name in state
        if name not in named or (name in without_averages and parameter_name(named[name].name) not in updated)
    ]
    if foreign:
        raise ValueError(f"there is state for {shown(foreign)}, which this optimizer does not update")
    by_tensor = {named[name]: slots for name, slots in state.items()}
    updater = updater_of(optimizer)
    if updater:
        return updater.stage(by_tensor)
    names = {named[name]: name for name in state}
    return flat.stage_accumulators(optimizer, type(optimizer), flat.without_averages(by_tensor), names.__getitem__)


def stage_plain_values(optimizer: Any, flat_state: Mapping[str, Any]) -> Commit:
    """Check the values of a state that are no tensors. Call the result after that of `stage_state`."""
    saved = flat.plain_values(flat_state)
    updater = updater_of(optimizer)
    if updater:
        return updater.stage_plain_values(saved)
    return flat.stage_plain_values(optimizer, type(optimizer), saved)
