"""What a range test found. Nothing here imports Paddle."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..schedules import plots

# A smaller fall of the loss is taken for noise.
_LEAST_FALL = 0.02
_LEAST_DEVIATIONS = 5.5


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
        axes.set_ylim(*self.loss_limits())
        if self.suggestion is not None:
            label = f"Suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color=plots.COLOURS[1], linestyle="--", linewidth=1.2, label=label)
            axes.legend(frameon=False, loc="lower left")
        if path is not None:
            plots.save(figure, path)
        return figure

    def loss_limits(self) -> tuple[float, float]:
        """The range of losses to draw. The divergence would flatten all the rest."""
        lowest = min(self.losses)
        usual = max(self.losses[: int(np.argmin(self.losses)) + 1])
        fall = usual - lowest or max(self.losses) - lowest or 1.0
        return lowest - 0.08 * fall, lowest + 1.3 * fall


def noise_in(raw_losses: list[float], smoothing: float) -> float:
    """Return the standard deviation that chance gives the smoothed loss."""
    # The median distance between two normal draws is 0.954 deviations, and a median ignores the fall itself.
    deviation = float(np.median(np.abs(np.diff(raw_losses)))) / 0.954 if len(raw_losses) > 1 else 0.0
    return deviation * ((1 - smoothing) / (1 + smoothing)) ** 0.5


def suggested(lrs: list[float], losses: list[float], noise: float) -> float | None:
    """Return the rate at which the loss has made half of its fall: near the steepest point, but steadier in noise."""
    settled = max(1, len(losses) // 10) - 1  # The first losses are means of few batches.
    lowest = settled + int(np.argmin(losses[settled:]))
    start = losses[settled]
    if start - losses[lowest] <= max(_LEAST_FALL * abs(start), _LEAST_DEVIATIONS * noise):
        return None
    halfway = (start + losses[lowest]) / 2
    for index in reversed(range(lowest)):
        if losses[index] > halfway:
            return lrs[index + 1]
    return None
