"""The range test of `paddle-lr find`, in a script's own loop."""

from __future__ import annotations

import math

import paddle

from ...distributed.ranks import summed
from ...finder.sweep import Sweep
from ...paddle_internals.backward import on_backward
from ...schedules.scheduler import Scheduler
from ...schedules.section_scheduler import rate_curves
from .guard import EndOfScript

# In epochs or batches. The range test ends the script long before.
ENDLESS = 10**6


def save_nothing(*_: object, **__: object) -> None:
    """Stands in for a function that would write a checkpoint."""


class ScriptRangeTest:
    """Gives the script a scheduler that rises, and ends the script when the sweep is over."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.sweep = Sweep()
        self.scheduler = self.sweep.in_place_of(scheduler)
        self._losses: list[paddle.Tensor] = []
        on_backward(self._losses.append)
        paddle.save = save_nothing

    def peaks_at(self, rate: float) -> dict[str, float]:
        """Return the rate that each group had when the sweep was at `rate`."""
        start = self.sweep.start_lr
        return {name: curve.at(0) / start * rate for name, curve in rate_curves(self.scheduler).items()}

    def before_update(self) -> None:
        self.scheduler.step(len(self.sweep.losses))  # However the script steps or resumes it.

    def after_update(self) -> None:
        own_total = sum(loss.astype("float32").sum().item() for loss in self._losses)
        total, count = summed([own_total, len(self._losses)])
        self._losses.clear()
        self.sweep.add(total / count if count else math.nan)
        if self.sweep.is_over:
            raise EndOfScript
