"""How far a run has come, and when it ends."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from ..config.errors import Place
from ..config.timeline import Timeline
from ..data.base import Position

# The record's own `best` marks the folder of that name.
_AS_NAMED = ("step", "skips", "observations", "loss", "lines_at_step", "metric_name", "without_better", "norms")
_STORED = {**{name: name for name in _AS_NAMED}, "best_so_far": "best"}


@dataclass
class Progress:
    """The counters of a run.

    Attributes:
        step: The updates so far.
        position: The place in the data after the last update.
        skips: The updates in a row that were skipped, where no lower scale of the loss could help.
        observations: How often the metric has been observed.
        loss: The mean loss of the last window that counted.
        lines_at_step: The lines that the log has with this `step`. A resume keeps no more of them.
        metric_name: That of the metric, which is the first one observed.
        best: The best metric so far, under the direction `min` or `max`.
        without_better: The observations since that one.
        norms: For `skip_spikes`, the last gradient norms.
        saved_step: The step of the newest checkpoint.
        scheduler_step: Where the run has left the scheduler, to notice if someone else moves it.
    """

    step: int = 0
    position: Position = field(default_factory=Position)
    skips: int = 0
    observations: int = 0
    loss: float | None = None
    lines_at_step: int = 0
    metric_name: str = ""
    best: dict[str, float] = field(default_factory=dict)
    without_better: int = 0
    norms: list[float] = field(default_factory=list)
    saved_step: int = 0
    scheduler_step: int = 0

    def record(self) -> dict[str, Any]:
        """Return the part that a checkpoint stores. The loader and the scheduler store their own."""
        return {key: copy.copy(getattr(self, name)) for key, name in _STORED.items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], position: Position) -> Progress:
        stored = {name: copy.copy(record[key]) for key, name in _STORED.items()}
        return cls(**stored, position=position, saved_step=record["step"])


class Pace:
    """Says when a run ends.

    `num_iters` is the loader's, and None for a stream. A suite's file may fix another one in `timeline`.
    """

    def __init__(self, timeline: Timeline, num_iters: int | None, accumulate: int, patience: int | None) -> None:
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
        self._patience = patience

    def is_out_of_patience(self, progress: Progress) -> bool:
        return self._patience is not None and progress.without_better >= self._patience

    def is_over(self, progress: Progress) -> bool:
        if self.is_out_of_patience(progress):
            return True
        if self.max_steps:
            return progress.step >= self.max_steps
        return (progress.position.epoch, progress.position.batches) >= (self._whole_epochs, self._last_batches)

    def updates_done(self, progress: Progress) -> int:
        """Return how many of `updates` are done. In a run of epochs, a skipped update counts too."""
        if self.max_steps or not self._num_iters:
            return progress.step
        return progress.position.epoch * self._num_iters + math.ceil(progress.position.batches / self._accumulate)
