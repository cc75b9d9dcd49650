"""The one curve with state: a rate that falls when a metric stops improving. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple


@dataclass(frozen=True)
class PlateauState:
    """A plateau's history. It counts reductions and holds no rate, so it can be restored under another config."""

    reductions: int = 0
    best: float | None = None
    num_bad_epochs: int = 0
    cooldown_counter: int = 0


@dataclass(eq=False)
class Plateau:
    start: float
    factor: float
    floor: float
    smallest_change: float
    maximize: bool
    threshold: float
    relative: bool
    patience: int
    cooldown: int
    is_direction_written: bool = True
    state: PlateauState = field(init=False)

    def __post_init__(self) -> None:
        self.restore(PlateauState())

    def at(self, step: float) -> float:
        return self._rate

    def restore(self, state: PlateauState) -> None:
        self.state = state
        self._rate = self.start
        for _ in range(state.reductions):
            reduced = self._reduced(self._rate)
            if reduced == self._rate:
                break
            self._rate = reduced

    def reductions_to(self, target: float) -> int:
        """Return the number of reductions that comes closest to the rate `target`."""
        count = 0
        rate = self.start
        while abs(self._reduced(rate) - target) < abs(rate - target):
            count += 1
            rate = self._reduced(rate)
        return count

    def observe(self, metric: float) -> None:
        state = self.state
        if state.cooldown_counter > 0:
            self.state = replace(state, cooldown_counter=state.cooldown_counter - 1)
        elif self._improves(metric):
            self.state = replace(state, best=metric, num_bad_epochs=0)
        elif state.num_bad_epochs < self.patience:
            self.state = replace(state, num_bad_epochs=state.num_bad_epochs + 1)
        else:
            reduced = self._reduced(self._rate)
            reductions = state.reductions if reduced == self._rate else state.reductions + 1
            self.state = PlateauState(reductions, state.best, num_bad_epochs=0, cooldown_counter=self.cooldown)
            self._rate = reduced

    def _reduced(self, rate: float) -> float:
        reduced = max(rate * self.factor, self.floor)
        return reduced if rate - reduced > self.smallest_change else rate

    def _improves(self, metric: float) -> bool:
        best = self.state.best
        # Nothing could ever beat a best of NaN.
        if best is None or not math.isfinite(metric):
            return math.isfinite(metric)
        margin = self.threshold * abs(best) if self.relative else self.threshold
        return metric > best + margin if self.maximize else metric < best - margin


class Listener(NamedTuple):
    """A plateau that takes metrics from the tick `since` to before `until`. Later ones would move the next phases."""

    plateau: Plateau
    since: float = -math.inf
    until: float = math.inf


def moved(
    listeners: Iterable[Listener], offset: float, scale: float = 1, since: float = -math.inf, until: float = math.inf
) -> list[Listener]:
    """Move the listeners of a schedule to the clock of the one around it."""
    return [
        Listener(plateau, max(since, offset + scale * first), min(until, offset + scale * stop))
        for plateau, first, stop in listeners
    ]


def distinct(listeners: Iterable[Listener]) -> tuple[Listener, ...]:
    """Merge the listeners of each plateau, so that one that is used in two places takes each metric once."""
    merged: dict[Plateau, Listener] = {}
    for listener in listeners:
        plateau, since, until = listener
        earlier = merged.get(plateau, listener)
        merged[plateau] = Listener(plateau, min(since, earlier.since), max(until, earlier.until))
    return tuple(merged.values())


def follow_direction(listeners: Iterable[Listener], maximize: bool) -> bool:
    """Give this direction to the plateaus without a written one, and say whether all now have it."""
    plateaus = [listener.plateau for listener in listeners]
    for plateau in plateaus:
        if not plateau.is_direction_written:
            plateau.maximize = maximize
    return all(plateau.maximize == maximize for plateau in plateaus)
