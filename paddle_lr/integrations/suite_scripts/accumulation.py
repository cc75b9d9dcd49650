"""`accumulate` in a script that unscales, updates, clears and steps after every batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import paddle

from ...optim.settings.table import table_of
from ...paddle_internals.gradients import outside_auto_cast
from ...paddle_internals.ops import dense
from ...paddle_internals.optimizers import Gradients, reported_overflow, take_overflow
from .guard import Takeovers


class Windows:
    """Makes one update of each `size` batches. It adds up copies of their gradients, which the script cannot clear.

    `period` is the batches of an epoch, or of a run without epochs; a window ends with it. With `is_summed`, the
    batches are not averaged.

    Attributes:
        batches: The batches so far, also those before a resume.
        save_interval: If the script saves within a period, the batches between two saves. A window that a save cuts
            makes two updates at one step of the schedule, so the step stays a function of `batches`.
        has_updated: Whether the last batch ended in an update.
    """

    def __init__(self, size: int, period: int, is_summed: bool) -> None:
        self.size = size
        self.batches = 0
        self.save_interval = 0
        self.has_updated = False
        self.period = period
        self._is_summed = is_summed
        self._stepped_at = 0
        self._metrics: list[Any] = []
        self._start_window()

    def _start_window(self) -> None:
        self._sums: dict[paddle.Tensor, tuple[paddle.Tensor, Any]] = {}
        self._count = 0
        self._has_overflow = False

    @property
    def step(self) -> int:
        """The steps that the schedule has made."""
        periods, rest = divmod(self.batches, self.period)
        return periods * self.steps_in_period + rest // self.size

    @property
    def steps_in_period(self) -> int:
        return math.ceil(self.period / self.size)

    @property
    def _ends_step(self) -> bool:
        return self.batches % self.period % self.size == 0

    def add(self, optimizer: Any, gradients: Gradients, update: Callable[[Gradients], Any]) -> None:
        """Take the unscaled gradients of one batch, and call `update` if the window ends with it."""
        if isinstance(gradients, dict):
            raise TypeError("`accumulate` cannot take an optimizer that makes parameter groups of its own")
        self.batches += 1
        self._count += 1
        self._has_overflow |= take_overflow(optimizer)
        table = table_of(optimizer)
        with paddle.no_grad(), outside_auto_cast():
            self._add_up(table.unfrozen(gradients) if table else gradients)
        is_saved_next = bool(self.save_interval) and self.batches % self.save_interval == 0
        self.has_updated = self._ends_step or is_saved_next
        if self.has_updated:
            with reported_overflow(optimizer) if self._has_overflow else nullcontext():
                update(self._end_window())

    def _add_up(self, gradients: Gradients) -> None:
        for parameter, gradient in gradients:
            if gradient is None:
                continue
            wide = gradient if gradient.is_dense() else dense(gradient, parameter)
            if wide.element_size() == 2:
                wide = wide.astype("float32")
            if parameter in self._sums:
                self._sums[parameter][0].add_(wide)
            else:
                self._sums[parameter] = wide.clone() if wide is gradient else wide, gradient.dtype

    def _end_window(self) -> Gradients:
        factor = 1.0 if self._is_summed else 1 / self._count
        gradients = []
        with paddle.no_grad(), outside_auto_cast():
            for parameter, (total, dtype) in self._sums.items():
                total.scale_(factor)
                gradients.append((parameter, total if total.dtype == dtype else total.astype(dtype)))
        self._start_window()
        return gradients

    def gate(self, scheduler: Any) -> None:
        """Let only one of the script's steps for each window reach the scheduler, with the mean of any losses."""
        step = scheduler.step

        def step_once_a_window(*losses: paddle.Tensor) -> None:
            if self._stepped_at == self.batches:
                raise RuntimeError("`accumulate` needs a script that calls optimizer.step() once for each batch")
            self._stepped_at = self.batches
            self._metrics += [loss.detach() for loss in losses]
            if self._ends_step:
                means = [sum(self._metrics) / len(self._metrics)] if self._metrics else []
                self._metrics = []
                step(*means)

        scheduler.step = step_once_a_window


def once_an_update(takeovers: Takeovers, move_average: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the function that moves a suite's own average after each batch."""

    @functools.wraps(move_average)
    def move_if_updated(*args: Any, **kwargs: Any) -> None:
        is_copy = kwargs.get("decay") == 0  # So a semi-supervised trainer starts its teacher, at one batch.
        if is_copy or all(takeover.has_updated for takeover in takeovers.built):
            move_average(*args, **kwargs)

    return move_if_updated
