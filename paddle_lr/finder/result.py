"""What a range test found. Nothing here imports Paddle."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import plots

_LEAST_FALL = 0.02


@dataclass(frozen=True)
class RangeTest:
    """The rates that were tried, the smoothed loss after each, and a rate to train at: None if the loss never fell."""

    lrs: list[float] = field(repr=False)
    losses: list[float] = field(repr=False)
    suggestion: float | None

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of the loss against the rate. With `path`, it is also saved as PNG or SVG."""
        figure = plots.new_figure(6.4, 3.4)
        axes = figure.subplots()
        axes.plot(self.lrs, self.losses, color=plots.COLOURS[0], linewidth=1.6)
        axes.set(xscale="log", xlabel="Learning rate", ylabel="Smoothed loss")
        plots.style(axes)
        lowest, usual = min(self.losses), max(self.losses[: int(np.argmin(self.losses)) + 1])
        if usual > lowest:  # The divergence would flatten all the rest.
            axes.set_ylim(lowest - 0.08 * (usual - lowest), usual + 0.3 * (usual - lowest))
        if self.suggestion is not None:
            label = f"Suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color=plots.COLOURS[1], linestyle="--", linewidth=1.2, label=label)
            axes.legend(frameon=False, loc="lower left")
        if path is not None:
            plots.save(figure, path)
        return figure


def suggested(lrs: list[float], losses: list[float]) -> float | None:
    """A tenth of the rate at the lowest loss: there, the fall has ended and the divergence is near."""
    settled = max(1, len(losses) // 10)  # The first losses are averages of few batches.
    if len(losses) <= settled:
        return None
    lowest, start = settled + int(np.argmin(losses[settled:])), losses[settled - 1]
    return lrs[lowest] / 10 if start - losses[lowest] > _LEAST_FALL * abs(start) else None
