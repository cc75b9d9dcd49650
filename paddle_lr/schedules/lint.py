"""Signs that a schedule which builds will not do what its author meant. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

from ..config.errors import Place
from ..config.placed import place_of
from . import analysis, curves
from .analysis import Segment
from .curves import Curve

_RAMPS = (curves.Linear, curves.Power, curves.Cosine)
_SLOPES = (*_RAMPS, curves.Polynomial)
_CYCLES = (curves.Repeat, curves.Stretch, curves.Triangles)
_WARMUP_KEYS = ("warmup_steps", "warmup", "warmup_step", "warmup_epochs", "warmup_iters")
_BOUNDARY_KEYS = ("boundaries", "milestones", "steps", "step_size")
_LENGTH_KEYS = ("T_max", "decay_steps", "total_steps", "max_steps", "max_epoch", "decay_step", "total")
_UNFINISHED = 0.2
_ALMOST_ZERO = 1e-12


class _Change(NamedTuple):
    step: float
    before: float
    after: float


@dataclass(frozen=True)
class Review:
    """A schedule, written as `cfg` at `place`, in a run of `count` updates from its step `first`.

    For a group that follows the schedule after a delay, the run is what remains, and `delay_place` gets each warning.
    """

    curve: Curve
    cfg: Any
    place: Place
    first: int
    count: int
    num_iters: int
    counts_epochs: bool = True
    delay: int = 0
    delay_place: Place | None = None

    def delayed(self, delay: int, place: Place) -> Review:
        return replace(self, count=self.count - delay, delay=delay, delay_place=place)

    @property
    def _end(self) -> int:
        return self.first + self.count

    def warn(self) -> None:
        segments = analysis.segments(self.curve)
        if self._warn_of_long_warmup(segments):
            return
        for segment in segments:
            if segment.first < self._end:
                self._warn_of_levels(segment)
                self._warn_of_slope(segment, segments)
        self._warn_of_zero(has_cycles=any(isinstance(segment.shape, _CYCLES) for segment in segments))

    def _warn_of_long_warmup(self, segments: list[Segment]) -> bool:
        for segment in segments:
            shape = segment.shape
            if segment.first or not isinstance(shape, _RAMPS) or shape.start >= shape.end:
                continue
            stop = min(segment.stop, segment.outer_step(shape.length))
            if stop >= self._end > 1:
                self._at(*_WARMUP_KEYS).warn(
                    f"the warm-up lasts until {self._when(stop)} and the run ends at {self._when(self._end)}, "
                    "so the learning rate never reaches its peak; shorten the warm-up",
                    "long-warmup",
                )
                return True
        return False

    def _warn_of_levels(self, segment: Segment) -> None:
        changes = _level_changes(segment)
        stop = min(segment.stop, self._end)
        late = [change.step for change in changes if change.step >= stop]
        if late:
            self._at(*_BOUNDARY_KEYS).warn(
                f"the boundary at {self._when(late[0])}{self._since(segment)} is never reached, as the "
                f"{'run' if stop == self._end else 'phase'} ends at {self._when(stop)}; move it earlier, or remove it",
                "late-boundary",
            )
        reached = [change for change in changes if change.step < stop]
        rises = []
        for earlier, later in zip(reached, reached[1:]):
            if earlier.after < earlier.before and later.before < later.after:
                rises.append(later)
        if len(rises) == 1 and reached[-1] is rises[0]:  # Levels that fall again are cycles.
            step, before, after = rises[0]
            self._at("values", "lrs").warn(
                f"the learning rate climbs after its decay, from {before:g} to {after:g} at {self._when(step)}; "
                "check the order and the exponents of the values",
                "rising-rate",
            )

    def _warn_of_slope(self, segment: Segment, segments: list[Segment]) -> None:
        shape = segment.shape
        if not isinstance(shape, _SLOPES) or shape.start <= shape.end or shape.length <= 0:
            return
        if sum(_ends_of(other.shape) == _ends_of(shape) for other in segments) > 2:  # Restarts.
            return
        finish = segment.outer_step(shape.length)
        last = min(segment.stop, self._end) - (segment.width if segment.is_stepped else 1)
        if getattr(shape, "waves", False) and segment.inner_step(last) > 1.01 * shape.length:
            if not any("num_cycles" in cfg for cfg, _ in self._mappings()):
                has_waves = any(cfg.get("name") == "CosineDecayWithWarmup" for cfg, _ in self._mappings())
                remedy = "write num_cycles: 0.5" if has_waves else "lengthen the decay"
                self._at(*_LENGTH_KEYS).warn(
                    f"the learning rate climbs after its decay, which ends at {self._when(finish)} while the run goes "
                    f"on to {self._when(self._end)}; {remedy}",
                    "rising-rate",
                )
        elif segment.stop >= self._end and finish > self._end:
            left = (shape.at(segment.inner_step(self._end)) - shape.end) / (shape.start - shape.end)
            if left > _UNFINISHED:
                self._at(*_LENGTH_KEYS).warn(
                    f"the decay lasts until {self._when(finish)} and the run ends at {self._when(self._end)}, with "
                    f"{left:.0%} of the fall still to come; shorten the decay, or lengthen the run",
                    "unfinished-decay",
                )

    def _warn_of_zero(self, has_cycles: bool) -> None:
        steps = analysis.sample_steps(self.curve, self.first, self.count, 24)
        rates = dict(zip(steps, map(self.curve.at, steps)))
        threshold = max(rates.values()) * _ALMOST_ZERO
        # A zero is worth a warning if it lasts for an epoch or a hundredth of the run, and for at least two steps.
        shortest = max(2, min(self.num_iters, self.count / 100))
        stretches = [list(stretch) for _, stretch in groupby(steps, lambda step: rates[step] <= threshold)]
        next_starts = [stretch[0] for stretch in stretches[1:]] + [self._end]
        before = self.first - 1
        for stretch, after in zip(stretches, next_starts):
            if rates[stretch[0]] <= threshold:
                start = self._farthest_zero(stretch[0], before, threshold)
                stop = self._farthest_zero(stretch[-1], after, threshold) + 1
                is_a_trough = has_cycles and start > self.first
                if not is_a_trough and stop - start >= min(self.count, shortest):
                    self._report_zero(start, stop)
                    return
            before = stretch[-1]

    def _farthest_zero(self, inside: int, outside: int, threshold: float) -> int:
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            if self.curve.at(middle) <= threshold:
                inside = middle
            else:
                outside = middle
        return inside

    def _report_zero(self, start: int, stop: int) -> None:
        if stop - start == self.count:
            place = self._at()
            remedy = "give a learning rate above 0, or freeze a group with `frozen: true`"
        elif start == self.first:
            place = self._at(*_WARMUP_KEYS)
            remedy = "start above 0, or let the schedule count updates and not epochs"
        elif stop == self._end:
            place = self._at("plateau_steps", *_LENGTH_KEYS, "values")
            remedy = "end the decay with the run, or above 0"
        else:
            place = self._at("values")
            remedy = "keep it above 0"
        place.warn(
            f"the learning rate stays at 0 from {self._when(start)} to {self._when(stop)}; {remedy}", "zero-rate"
        )

    def _when(self, step: float) -> str:
        step += self.delay
        return f"epoch {step / self.num_iters:.4g}" if self.counts_epochs else f"step {math.ceil(step)}"

    def _since(self, segment: Segment) -> str:
        return f" (it counts from {self._when(segment.origin)})" if segment.origin else ""

    def _at(self, *keys: str) -> Place:
        """Return the place of the first of `keys` that the schedule has, at any depth."""
        if self.delay_place:
            return self.delay_place
        for key in keys:
            for cfg, place in self._mappings():
                if key in cfg:
                    return place.at(key)
        return self.place

    def _mappings(self) -> Iterator[tuple[Mapping[Any, Any], Place]]:
        """Yield each mapping in the schedule with its place, the outermost first."""
        pending = [(self.cfg, self.place)]
        for cfg, place in pending:
            children: Iterable[tuple[Any, Any]]
            if isinstance(cfg, Mapping):
                place = place_of(cfg, place)
                yield cfg, place
                children = cfg.items()
            elif isinstance(cfg, list):
                children = enumerate(cfg)
            else:
                continue
            pending += [(child, place.at(key)) for key, child in children if isinstance(child, (Mapping, list))]


def _level_changes(segment: Segment) -> list[_Change]:
    """Return the jumps between the levels of a segment. Of an endless staircase, return only the first."""
    shape = segment.shape
    if isinstance(shape, curves.Piecewise):
        steps = map(segment.outer_step, shape.boundaries)
        changes = list(map(_Change, steps, shape.values, shape.values[1:]))
    elif isinstance(shape, curves.Exponential) and segment.is_stepped:
        changes = [_Change(segment.outer_step(1), shape.at(0), shape.at(1))]
    else:
        return []
    return [change for change in changes if change.before != change.after]


def _ends_of(shape: Curve) -> tuple[float, float] | None:
    return (shape.start, shape.end) if isinstance(shape, _SLOPES) else None
