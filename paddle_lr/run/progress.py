"""How far a run has come, when it ends, and when it saves."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ..config import durations, values
from ..config.errors import Place
from ..config.timeline import Timeline
from ..data.base import Position

_SAVE_EVERY = Place(("save_every",))


@dataclass
class Progress:
    """The counters of a run.

    Attributes:
        step: The updates so far.
        position: The place in the data after the last update.
        skips: The updates in a row that were skipped, where no lower scale of the loss could help.
        observations: The calls of `observe` so far.
        saved_step: The step of the newest checkpoint.
        scheduler_step: Where the run has left the scheduler, to notice if someone else moves it.
    """

    step: int = 0
    position: Position = field(default_factory=Position)
    skips: int = 0
    observations: int = 0
    saved_step: int = 0
    scheduler_step: int = 0

    def record(self) -> dict[str, int]:
        """Return the part that a checkpoint stores. The loader and the scheduler store their own."""
        return {"step": self.step, "skips": self.skips, "observations": self.observations}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], position: Position) -> Progress:
        return cls(record["step"], position, record["skips"], record["observations"], saved_step=record["step"])


class Pace:
    """Says when a run ends, and when it saves.

    `num_iters` is the loader's, and None for a stream. A suite's file may fix another one in `timeline`.
    """

    def __init__(self, timeline: Timeline, num_iters: int | None, accumulate: int, save_every: Any) -> None:
        if not timeline.has_length:
            raise Place().error("Run needs the length of the run: write `epochs:` or `max_steps:` in the config")
        self.updates = None if timeline.updates is None else math.ceil(timeline.updates)
        self.max_steps = self.updates if timeline.max_steps or timeline.num_iters != num_iters else None
        self._num_iters = num_iters
        self._accumulate = accumulate
        self._whole_epochs, rest = divmod(timeline.epochs or Fraction(0), 1)
        if rest and not self.max_steps and num_iters is None:
            raise Place(("epochs",)).error("a stream has no length, so its epochs must be whole; write max_steps")
        self._last_batches = math.ceil(rest * (num_iters or 0)) * accumulate
        self._epochs_per_save = 1 if save_every is None else durations.whole_epochs(save_every, _SAVE_EVERY)
        self._steps_per_save = 0 if self._epochs_per_save else _steps(save_every, timeline)

    def is_over(self, progress: Progress) -> bool:
        if self.max_steps:
            return progress.step >= self.max_steps
        return (progress.position.epoch, progress.position.batches) >= (self._whole_epochs, self._last_batches)

    def is_save_due(self, progress: Progress, has_updated: bool) -> bool:
        if self._epochs_per_save:
            return not progress.position.samples and progress.position.epoch % self._epochs_per_save == 0
        return has_updated and progress.step % self._steps_per_save == 0

    def updates_done(self, progress: Progress) -> int:
        """Return how many of `updates` are done. In a run of epochs, a skipped update counts too."""
        if self.max_steps or not self._num_iters:
            return progress.step
        return progress.position.epoch * self._num_iters + math.ceil(progress.position.batches / self._accumulate)


def _steps(save_every: Any, timeline: Timeline) -> int:
    if durations.has_unit(save_every):
        span = durations.span_with_unit(save_every, _SAVE_EVERY, timeline)
        return max(1, round(values.positive(span, _SAVE_EVERY)))
    return values.whole(1)(durations.TICKS(save_every, _SAVE_EVERY, timeline), _SAVE_EVERY)
