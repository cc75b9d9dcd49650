"""The optimizer of a section whose groups choose optimizers of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import paddle

from ..distributed import ranks
from ..paddle_internals.optimizers import Gradients, WholeStepOptimizer, keep_master_weights, scheduler_of
from . import named_state, sparse
from .counting import Counting
from .engine.optimizer import RuleOptimizer
from .table import Table


class CombinedOptimizer(Counting, WholeStepOptimizer):
    """Clips all gradients together, and hands each to the member that its row names. Members have no clip."""

    def __init__(
        self, scheduler: Any, table: Table, members: Mapping[str, Any], grad_clip: Any, multi_precision: bool
    ) -> None:
        super().__init__(scheduler, [row.parameter for row in table.rows], grad_clip, multi_precision, None)
        self._parameter_table, self._members = table, dict(members)
        for member in members.values():
            member._is_part = True

    def _present_members(self) -> Mapping[str, Any]:
        """`set_lr_scheduler` and `amp.decorate` know of this optimizer alone."""
        for member in self._members.values():
            member._learning_rate = self._learning_rate
            if self._multi_precision:
                keep_master_weights(member)
        return self._members

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        table, members = self._parameter_table, self._present_members()
        gradients = table.unfrozen(gradients)
        sparse.check_clip(grad_clip, gradients, table)
        for parameter in sparse.sparse_parameters(gradients):  # No member may move before another one refuses.
            members[table.settings_of(parameter).owner]._needs_dense(parameter)
        # A member may have to add up norms with other ranks, even if it gets nothing on this one.
        shares: dict[str, Gradients] = {owner: [] for owner in members}
        for pair in table.clipped(grad_clip, gradients):
            shares[table.settings_of(pair[0]).owner].append(pair)
        busy = [owner for owner in shares if shares[owner] or ranks.are_connected()]
        named_state.call_all([_planned(members[owner], shares[owner]) for owner in busy])

    def state_dict(self) -> dict[str, Any]:
        """The keys start with the parameters' generated names, so those of the members never clash."""
        states = [member.state_dict() for member in self._present_members().values()]
        masters = {name: own for state in states for name, own in state.get(named_state.MASTERS, {}).items()}
        merged = {key: value for state in states for key, value in state.items()}
        return merged | ({named_state.MASTERS: masters} if masters else {})

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A state that does not fit is refused, and nothing changes."""
        if named_state.SCHEDULER not in state_dict:
            raise ValueError(
                f"the state has no {named_state.SCHEDULER}, but this optimizer follows a scheduler; "
                "load it under a constant learning rate"
            )
        named = {row.name: row.parameter for row in self._parameter_table.rows}
        # `paddle.Model.load` adds a second key for every tensor.
        first_keys = {id(value): key for key, value in reversed(list(state_dict.items()))}
        once = {key: value for key, value in state_dict.items() if first_keys[id(value)] == key}
        state = named_state.by_parameter(once, {name: parameter.name for name, parameter in named.items()})
        commit = named_state.staged(self, named, state, with_ema=False)
        scheduler_of(self).set_state_dict(state_dict[named_state.SCHEDULER])
        commit()

    load_state_dict = set_state_dict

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
