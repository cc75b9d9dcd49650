"""What has happened to an optimizer's gradients, for checkpoints and for the checks of a hand-written loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import paddle

from ..paddle_internals.gradients import gradient_of
from ..paddle_internals.listening import ClearListener
from ..paddle_internals.optimizers import Gradients, has_stepped, innermost, replaced, scheduler_of
from .owed_zeros import OwedZeros
from .settings.table import updater_of


class AppliedGradient(ClearListener):
    """One gradient of the last update, which tells whether that update's gradients are still there."""

    def __init__(self, parameter: paddle.Tensor) -> None:
        super().__init__([parameter])
        self._version = self._current_version()

    def _current_version(self) -> int | None:
        gradient = gradient_of(self._parameters[0])
        return gradient.inplace_version if gradient is not None and gradient.is_dense() else None

    @property
    def is_still_there(self) -> bool:
        return not self.has_cleared and self._current_version() == self._version


@dataclass
class UpdateHistory:
    """The record of one optimizer. One without an updater has only what `apply_update` writes.

    While there are `owed_zeros`, clearing drops the gradients.
    """

    last_gradient: AppliedGradient | None = None
    is_in_run: bool = False
    owed_zeros: OwedZeros | None = None
    is_cleared_with_update: bool = False
    attempts: int = 0
    skips_in_a_row: int = 0


def history_of(optimizer: Any) -> UpdateHistory:
    inner = innermost(optimizer)
    if "update_history" not in vars(inner):
        inner.update_history = UpdateHistory()
    return inner.update_history


@contextmanager
def owing_zeros(optimizer: Any) -> Iterator[None]:
    """Let clearing drop the gradients. Call `pay_zeros` before each update. Afterwards the zeros are all there."""
    owed_zeros = OwedZeros()
    try:
        with replaced(history_of(optimizer), {"owed_zeros": owed_zeros}):
            yield
    finally:
        owed_zeros.pay(list(owed_zeros.parameters.values()))


def pay_zeros(optimizer: Any, parameters: Sequence[paddle.Tensor]) -> bool:
    owed_zeros = history_of(optimizer).owed_zeros
    return owed_zeros is not None and owed_zeros.pay(parameters)


def is_owed_zeros(optimizer: Any, parameter: paddle.Tensor) -> bool:
    owed_zeros = history_of(optimizer).owed_zeros
    return owed_zeros is not None and id(parameter) in owed_zeros.parameters


def record_update(optimizer: Any, is_skipped: bool, gradients: Gradients | None = None) -> None:
    """Note an update, before the scheduler is stepped for it."""
    history = history_of(optimizer)
    history.attempts += 1
    history.skips_in_a_row = history.skips_in_a_row + 1 if is_skipped else 0
    if gradients:
        history.last_gradient = AppliedGradient(gradients[0][0])
    scheduler = scheduler_of(optimizer)
    loop_watch = getattr(scheduler, "loop_watch", None)
    if loop_watch:
        loop_watch.saw_update(scheduler, optimizer, is_skipped)


def record_clear(optimizer: Any) -> None:
    history_of(optimizer).last_gradient = None


def waits_for_update(optimizer: Any) -> bool | None:
    """Say whether the gradients are for the next update. Return None if they may as well be those of the last."""
    history = history_of(optimizer)
    if history.is_in_run:  # A `Run` keeps the loader at its last update, so those batches come again.
        return False
    if updater_of(optimizer):
        return history.last_gradient is None or not history.last_gradient.is_still_there
    if history.is_cleared_with_update or not has_stepped(optimizer):
        return True
    return None
