"""The checks of a hand-written loop. They compare what can be counted: updates, scheduler steps and batches."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from . import analysis, curves
from .plateau import Plateau

# A loop may skip an update by itself now and then, so two counts may differ by this much, and by a tenth.
_SLACK = 5
_MOST_UPDATES_ON_A_BATCH = 8


@dataclass
class BatchCounts:
    """What one training loader has handed out."""

    handed_out: int = 0
    finished_epochs: int = 0

    def count_batch(self, *, is_last: bool) -> None:
        self.handed_out += 1
        if is_last:
            self.finished_epochs += 1


@dataclass
class _Updates:
    """The counts of one optimizer's updates. `made` and `skipped` count from the scheduler's last jump."""

    made: int = 0
    skipped: int = 0
    total: int = 0
    new_batches: int = 0
    without_new_batch: int = 0


class LoopWatch:
    """Warns when the counts of a loop disagree. It belongs to a scheduler, as several optimizers may follow one.

    `run_length` is in updates, or 0 if unknown.
    """

    def __init__(self, all_curves: Iterable[curves.Curve], run_length: int) -> None:
        self.follows_step = any(map(_changes, all_curves))
        self._run_length = run_length
        self._origin: int | None = None
        self._updates: dict[int, _Updates] = {}
        self._loaders: list[BatchCounts] = []
        self._batches_before = BatchCounts()
        self._warned: set[str] = set()
        self.report: Callable[[str], None] | None = None  # In place of Python's warnings.

    def follow_loader(self, counts: BatchCounts) -> None:
        """Compare the updates from now on with this loader's batches too."""
        if any(counts is known for known in self._loaders):
            return
        self._loaders.append(counts)
        self._batches_before = self._batches()
        for updates in self._updates.values():
            updates.total = updates.new_batches = updates.without_new_batch = 0

    def _batches(self) -> BatchCounts:
        handed_out = sum(counts.handed_out for counts in self._loaders)
        finished_epochs = sum(counts.finished_epochs for counts in self._loaders)
        return BatchCounts(handed_out, finished_epochs)

    def saw_jump(self) -> None:
        self._origin = None
        for updates in self._updates.values():
            updates.made = updates.skipped = 0

    def saw_update(self, scheduler: Any, optimizer: Any, is_skipped: bool) -> None:
        """Count and check an update, for which the scheduler has not been stepped yet."""
        if self._origin is None:
            self._origin = scheduler.last_epoch
        updates = self._updates.get(id(optimizer))
        if updates is None:
            updates = self._updates[id(optimizer)] = _Updates()
        if self.follows_step:
            steps = scheduler.last_epoch - self._origin
            if scheduler.iter_step:
                self._check_steps(steps)
            else:
                self._check_epochs(scheduler, steps)
            self._check_end(scheduler)
        if is_skipped:
            updates.skipped += 1
        else:
            updates.made += 1
        updates.total += 1
        if self._loaders:
            self._check_batches(updates)

    def _bounds(self) -> tuple[int, int]:
        """Return the fewest and the most scheduler steps that fit the updates so far.

        Optimizers may all update before each step, or take turns. A step may or may not follow a skipped update.
        """
        counts = self._updates.values()
        fewest = min(updates.made for updates in counts)
        most = sum(updates.made + updates.skipped for updates in counts)
        return fewest, most

    def _check_steps(self, steps: int) -> None:
        fewest, most = self._bounds()
        if not 0.9 * fewest - _SLACK <= steps <= 1.1 * most + _SLACK:
            self._warn(
                "drift",
                f"the scheduler has made {steps} steps in {fewest if steps < fewest else most} updates, so the "
                "learning rate is not the one of the config; call scheduler.step() once after each optimizer.step(), "
                "or only paddle_lr.apply_update(optimizer), which does both",
            )

    def _check_epochs(self, scheduler: Any, steps: int) -> None:
        """Warn of gross mistakes only: a schedule in epochs may not need its `num_iters`, so that can be rough."""
        fewest, most = self._bounds()
        num_iters = scheduler.num_iters
        is_forgotten = not steps and fewest > 3 * num_iters + _SLACK
        if num_iters > 2 and (is_forgotten or steps > max(0.9 * most, 2 * _SLACK)):
            self._warn(
                "drift",
                f"the scheduler has made {steps} steps in {most} updates, but it counts epochs of {num_iters} updates; "
                "call scheduler.step() once after each epoch, or write `iter_step: true`",
            )

    def _check_end(self, scheduler: Any) -> None:
        updates = scheduler.last_epoch - scheduler.first_step
        if not scheduler.iter_step:
            updates *= scheduler.num_iters
        if self._run_length and updates > 1.1 * self._run_length + _SLACK:
            self._warn(
                "end",
                f"training is at update {updates}, but the schedule was built for {self._run_length}, and its learning "
                f"rate is now {scheduler.last_lr:g}; give the builder the real epochs, max_steps and num_iters",
            )

    def _check_batches(self, updates: _Updates) -> None:
        before = self._batches_before
        now = self._batches()
        batches = now.handed_out - before.handed_out
        if batches == updates.new_batches:
            updates.without_new_batch += 1
        else:
            updates.without_new_batch = 0
        updates.new_batches = batches
        if updates.without_new_batch < _MOST_UPDATES_ON_A_BATCH or updates.total <= batches + _SLACK:
            return
        # A single batch may be only a peek at the data.
        if batches > 1 or now.finished_epochs > before.finished_epochs:
            self._warn(
                "batches",
                f"there have been {updates.total} updates, but the loader has handed out only {batches} new batches. "
                "If you did not mean that: itertools.cycle(loader) repeats the same data; write "
                "`for batch in loader` inside a loop over the epochs",
            )

    def _warn(self, kind: str, message: str) -> None:
        if kind in self._warned:
            return
        self._warned.add(kind)
        if self.report:
            self.report(message)
        else:
            warnings.warn(message, stacklevel=2)


def _changes(curve: curves.Curve) -> bool:
    shapes = [segment.shape for segment in analysis.segments(curve)]
    return len(shapes) > 1 or not isinstance(shapes[0], (curves.Constant, Plateau))
