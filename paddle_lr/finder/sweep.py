"""A rising learning rate, and the losses that it gives. Whoever runs the loop feeds it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from ..schedules import curves
from ..schedules.scheduler import Scheduler
from ..schedules.section_scheduler import SectionScheduler
from .result import RangeTest, noise_in, suggested


@dataclass
class Sweep:
    """The arguments are those of `find_lr`. `losses` are smoothed."""

    start_lr: float = 1e-7
    end_lr: float = 10.0
    steps: int = 100
    smoothing: float = 0.8
    divergence: float = 4.0
    losses: list[float] = field(default_factory=list)
    is_over: bool = False

    def __post_init__(self) -> None:
        self.curve = curves.Exponential(float(self.start_lr), (self.end_lr / self.start_lr) ** (1 / (self.steps - 1)))
        self._raw_losses: list[float] = []
        self._total = 0.0
        self._weight = 0.0

    def in_place_of(self, scheduler: Any) -> Scheduler:
        if isinstance(scheduler, SectionScheduler):
            return scheduler.sweeping(self.curve)
        return Scheduler(self.curve, self.start_lr, -1, False)

    def add(self, loss: float) -> None:
        """Take the loss of one more update."""
        self._total = self.smoothing * self._total + loss
        self._weight = self.smoothing * self._weight + 1
        mean = self._total / self._weight
        if not math.isfinite(mean):
            self.is_over = True
            return
        self._raw_losses.append(loss)
        self.losses.append(mean)
        lowest = min(self.losses)
        # A loss near 0 is soon several times its lowest, so it must also have lost all that it had gained.
        has_diverged = mean > max(self.losses[0], lowest + (self.divergence - 1) * abs(lowest))
        self.is_over = has_diverged or len(self.losses) == self.steps

    @property
    def is_still_falling(self) -> bool:
        return self.losses[-1] == min(self.losses)

    def result(self) -> RangeTest:
        lrs = [self.curve.at(step) for step in range(len(self.losses))]
        return RangeTest(lrs, self.losses, suggested(lrs, self.losses, noise_in(self._raw_losses, self.smoothing)))
