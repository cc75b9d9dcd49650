"""The optimizer of a section whose groups choose optimizers of their own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..paddle_internals.gradients import widened_on_cpu
from ..paddle_internals.optimizers import Gradients, WholeStepOptimizer
from . import sparse
from . import state as named_state
from .counting import Counting
from .engine.optimizer import RuleOptimizer
from .settings.table import Table


class CombinedOptimizer(Counting, WholeStepOptimizer):
    """Clips all gradients together, and hands each to the member that its row names. Members have no clip."""

    def __init__(
        self, scheduler: Any, table: Table, members: Mapping[str, Any], grad_clip: Any, multi_precision: bool
    ) -> None:
        super().__init__(scheduler, [row.parameter for row in table.rows], grad_clip, multi_precision, None)
        self._parameter_table, self._members = table, dict(members)
        self._was_built_with_masters = multi_precision
        for member in members.values():
            member._is_part = True

    def _present_members(self) -> Mapping[str, Any]:
        """`set_lr_scheduler` and `amp.decorate` know of this optimizer alone."""
        for member in self._members.values():
            member._learning_rate = self._learning_rate
            if self._multi_precision and not self._was_built_with_masters:
                member._multi_precision = True
        return self._members

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        table, members = self._parameter_table, self._present_members()
        gradients = table.unfrozen(gradients)
        sparse.check_clip(grad_clip, gradients, table)
        for parameter in sparse.sparse_parameters(gradients):  # No member may move before another one refuses.
            members[table.settings_of(parameter).owner]._needs_dense(parameter)
        # A member may have to add up norms with other ranks, even if it gets nothing on this one.
        shares: dict[str, Gradients] = {owner: [] for owner in members}
        for pair in table.clipped(grad_clip, widened_on_cpu(gradients) if grad_clip else gradients):
            shares[table.settings_of(pair[0]).owner].append(pair)
        busy = [owner for owner in shares if shares[owner] or ranks.are_connected()]
        named_state.call_all([_planned(members[owner], shares[owner]) for owner in busy])

    def state_dict(self) -> dict[str, Any]:
        """A key starts with a parameter's generated name, or else with the group that chose the member."""
        merged: dict[str, Any] = {}
        for owner, member in self._present_members().items():
            state = dict(member.state_dict())
            if masters := state.pop(named_state.MASTERS, None):
                merged.setdefault(named_state.MASTERS, {}).update(masters)
            plain = named_state.plain_values(state)
            merged |= {f"{owner}/{key}" if key in plain else key: value for key, value in state.items()}
        return merged

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A state that does not fit is refused, and nothing changes."""
        named_state.load(self, {row.name: row.parameter for row in self._parameter_table.rows}, state_dict)

    load_state_dict = set_state_dict

    def _staged_plain_values(self, saved: Mapping[str, Any]) -> Callable[[], None]:
        members, shares = self._present_members(), defaultdict[str, dict[str, Any]](dict)
        for key, value in saved.items():
            owner, _, name = key.rpartition("/")
            if owner not in members:
                raise ValueError(f"the optimizer's state has {shown(key)}, which belongs to none of its groups")
            shares[owner][name] = value
        commits = [named_state.staged_plain_values(members[owner], share) for owner, share in shares.items()]
        return partial(named_state.call_all, commits)

    def _staged(self, state: dict[paddle.Tensor, dict[str, Any]]) -> Callable[[], None]:
        table, commits = self._parameter_table, []
        for owner, member in self._present_members().items():
            named = {table.name_of(tensor): tensor for tensor in state if table.settings_of(tensor).owner == owner}
            commits.append(named_state.staged(member, named, {name: state[own] for name, own in named.items()}))
        return partial(named_state.call_all, commits)


def _planned(member: Any, share: Gradients) -> Callable[[], None]:
    """Ours make all their checks now."""
    if isinstance(member, RuleOptimizer):
        return member._planned(share, None, member._multi_precision)
    return partial(member._apply_optimize, loss=None, startup_program=None, params_grads=share)


def updater_of(optimizer: Any, parameter: paddle.Tensor) -> Any:
    """The member that has it, or the optimizer itself."""
    members = members_of(optimizer)
    return members[optimizer._parameter_table.settings_of(parameter).owner] if members else optimizer


def members_of(optimizer: Any) -> Mapping[str, Any]:
    """By the group that chose each; none for a single optimizer."""
    return optimizer._present_members() if isinstance(optimizer, CombinedOptimizer) else {}
