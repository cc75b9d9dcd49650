"""Stretches of a run, such as `500 steps`, `2 epochs` and `10 minutes`."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

from ..config import durations, values
from ..config.errors import Place
from ..config.timeline import Timeline
from .progress import Progress

_TIME = re.compile(r"\s*([0-9.]+)\s*(second|minute|min|hour)s?\s*", re.IGNORECASE)
_SECONDS = {"second": 1, "min": 60, "minute": 60, "hour": 3600}


@dataclass(frozen=True)
class Period:
    """So many whole `epochs`, or else so many `steps`."""

    epochs: int = 0
    steps: int = 0

    @classmethod
    def read(cls, duration: Any, place: Place, timeline: Timeline) -> Period:
        if _TIME.fullmatch(str(duration)):
            raise place.error("counts updates or epochs, so that all ranks and a resume agree; write `500 steps`, say")
        epochs = durations.whole_epochs(duration, place)
        if epochs:
            return cls(epochs=epochs)
        if durations.has_unit(duration):
            span = durations.span_with_unit(duration, place, timeline)
            return cls(steps=max(1, round(values.positive(span, place))))
        return cls(steps=values.whole(1)(durations.TICKS(duration, place, timeline), place))

    def has_ended(self, progress: Progress, has_updated: bool) -> bool:
        """Say whether the window that has just ended completes a period."""
        if self.epochs:
            return not progress.position.samples and progress.position.epoch % self.epochs == 0
        return has_updated and progress.step % self.steps == 0


class SaveTimes:
    """Says when a run saves. Each rank has its own clock, so they must vote on `is_time_up`."""

    def __init__(self, save_every: Any, keep_every: Any, timeline: Timeline) -> None:
        place = Place(("save_every",))
        match = _TIME.fullmatch(str(save_every))
        self._seconds = match and values.positive(match[1], place) * _SECONDS[match[2].lower()]
        self._period = None if match else Period.read("1 epoch" if save_every is None else save_every, place, timeline)
        self._kept = None if keep_every is None else Period.read(keep_every, Place(("keep_every",)), timeline)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.monotonic()

    @property
    def is_time_up(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._since >= self._seconds

    def is_due(self, progress: Progress, has_updated: bool) -> bool:
        is_regular = self._period is not None and self._period.has_ended(progress, has_updated)
        return is_regular or self.is_kept(progress, has_updated)

    def is_kept(self, progress: Progress, has_updated: bool) -> bool:
        return self._kept is not None and self._kept.has_ended(progress, has_updated)
