"""The base class of our optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ...config import values
from ...config.errors import argument
from ...config.settings import DECAY, DEFAULT
from ...paddle_internals import optimizers
from ...paddle_internals.gradients import is_eager, trainable
from ...paddle_internals.layers import has_memory
from ..engine.backends import require_kernel
from ..engine.parameter_state import layout_of
from ..engine.survey import Survey
from ..settings.arguments import CHECKS, checked, table_for_groups
from ..settings.table import Table
from ..updater import Updater, UpdaterOwner
from .rule import RuleMember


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
        name: str | None,
        fused: bool,
        compact: bool,
    ) -> None:
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = values.rate(learning_rate, argument("learning_rate"))
        is_fused = values.flag(fused, argument("fused"))
        is_compact = values.flag(compact, argument("compact"))
        if is_compact and not is_fused:
            raise argument("compact").error("works only in the fused update; also set `fused` to true")
        checks = {**CHECKS, **member_class.special_checks}
        arguments = checked(arguments, checks, argument())
        keys = (DECAY, *member_class.group_arguments, *member_class.python_group_arguments)
        table = table_for_groups(parameters, type(self).__name__, {key: checks[key] for key in keys})
        # Paddle gets no groups: it would clip each alone, and overwrite the parameters' own multipliers and decays.
        super().__init__(learning_rate, list(table.parameters), grad_clip=grad_clip, name=name)
        self._multi_precision = multi_precision
        member = member_class(self, table, arguments, is_fused, is_compact)
        first = next(filter(has_memory, table.parameters), None) if is_fused else None
        if first is not None:
            require_kernel(first.place, member.rule.formula, layout_of(first, first, bool(multi_precision), is_compact))
        self.updater = Updater(self, table, {DEFAULT: member})

    @property
    def regularization(self) -> None:
        """Paddle's optimizers read their weight decay here. Ours do not, so a write must not pass unseen."""

    @regularization.setter
    def regularization(self, regularizer: Any) -> None:
        if regularizer is not None:
            raise AttributeError(
                f"paddle_lr.{type(self).__name__} does not read `regularization`; pass `weight_decay` when you make "
                "it, or schedule `weight_decay` in the section"
            )

    def step(self) -> None:
        """Make one update, from the gradients that the parameters have."""
        takes_survey = type(self)._apply_optimize is RuleOptimizer._apply_optimize  # noqa: SLF001  Our own.
        if not (takes_survey and is_eager()):
            return super().step()
        # A subclass may have changed the gradients before it has come here.
        survey = self.updater.known_gradients if type(self).step is RuleOptimizer.step else None
        if survey is None:
            survey = Survey.of_parameters(trainable(self._param_groups))
        self._apply_optimize(loss=None, startup_program=None, params_grads=survey)


def leaves_zeros(optimizer: Any) -> bool:
    """Say whether this is one of our optimizers that clears as Paddle's do, and in no way of a user's."""
    is_ours = isinstance(optimizer, RuleOptimizer) and type(optimizer).clear_grad is RuleOptimizer.clear_grad
    return is_ours and not optimizer.updater.first_member.drops_gradients


def attach_table(optimizer: RuleOptimizer, table: Table, keeps_masters: bool) -> None:
    """Give one of our optimizers a section's table."""
    member = optimizer.updater.first_member
    member.table = table.over(member.table)
    optimizers.keep_masters(optimizer, keeps_masters)
    optimizer.updater = Updater(optimizer, member.table, {DEFAULT: member})
