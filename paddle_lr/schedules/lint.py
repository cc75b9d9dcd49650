"""Signs that a schedule which builds will not do what its author meant. Nothing here imports Paddle."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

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


@dataclass(frozen=True)
class Review:
    """A schedule, written as `cfg` at `place`, in a run of `count` updates from its step `first`."""

    curve: Curve
    cfg: Any
    place: Place
    first: int
    count: int
    num_iters: int
    counts_epochs: bool = True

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
            if (stop := min(segment.stop, segment.outer(shape.length))) >= self._end > 1:
                self._at(*_WARMUP_KEYS).warn(
                    f"the warm-up lasts until {self._when(stop)} and the run ends at {self._when(self._end)}, "
                    "so the learning rate never reaches its peak; shorten the warm-up",
                    "long-warmup",
                )
                return True
        return False

    def _warn_of_levels(self, segment: Segment) -> None:
        shape = segment.shape
        if isinstance(shape, curves.Piecewise):
            changes = list(zip(map(segment.outer, shape.boundaries), shape.values, shape.values[1:]))
        elif isinstance(shape, curves.Exponential) and segment.is_stepped:
            changes = [(segment.outer(1), shape.at(0), shape.at(1))]
        else:
            return
        stop = min(segment.stop, self._end)
        if late := [step for step, before, after in changes if step >= stop and before != after]:
            self._at(*_BOUNDARY_KEYS).warn(
                f"the boundary at {self._when(late[0])}{self._since(segment)} is never reached, as the "
                f"{'run' if stop == self._end else 'phase'} ends at {self._when(stop)}; move it earlier, or remove it",
                "late-boundary",
            )
        moves = [change for change in changes if change[0] < stop and change[1] != change[2]]
        rises = [later for (_, high, low), later in zip(moves, moves[1:]) if low < high and later[1] < later[2]]
        if len(rises) == 1 and moves[-1] is rises[0]:  # Levels that fall again are cycles.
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
        finish, last = (
            segment.outer(shape.length),
            min(segment.stop, self._end) - (segment.width if segment.is_stepped else 1),
        )
        if getattr(shape, "waves", False) and segment.own(last) > 1.01 * shape.length:
            if not any("num_cycles" in cfg for cfg, _ in self._mappings()):
                has_waves = any(cfg.get("name") == "CosineDecayWithWarmup" for cfg, _ in self._mappings())
                self._at(*_LENGTH_KEYS).warn(
                    f"the learning rate climbs after its decay, which ends at {self._when(finish)} while the run goes "
                    "on to "
                    f"{self._when(self._end)}; {'write num_cycles: 0.5' if has_waves else 'lengthen the decay'}",
                    "rising-rate",
                )
        elif segment.stop >= self._end and finish > self._end:
            left = (shape.at(segment.own(self._end)) - shape.end) / (shape.start - shape.end)
            if left > _UNFINISHED:
                self._at(*_LENGTH_KEYS).warn(
                    f"the decay lasts until {self._when(finish)} and the run ends at {self._when(self._end)}, with "
                    f"{left:.0%} of the fall still to come; shorten the decay, or lengthen the run",
                    "unfinished-decay",
                )

    def _warn_of_zero(self, has_cycles: bool) -> None:
        steps = analysis.sample_steps(self.curve, self.first, self.count, 24)
        rates = dict(zip(steps, map(self.curve.at, steps)))
        threshold, before = max(rates.values()) * _ALMOST_ZERO, self.first - 1
        stretches = [list(own) for _, own in groupby(steps, lambda step: rates[step] <= threshold)]
        for stretch, (after, *_) in zip(stretches, [*stretches[1:], [self._end]]):
            if rates[stretch[0]] <= threshold:
                start = self._farthest_zero(stretch[0], before, threshold)
                stop = self._farthest_zero(stretch[-1], after, threshold) + 1
                is_a_trough = has_cycles and start > self.first
                if not is_a_trough and stop - start >= min(self.count, max(2, min(self.num_iters, self.count / 100))):
                    return self._report_zero(start, stop)
            before = stretch[-1]

    def _farthest_zero(self, inside: int, outside: int, threshold: float) -> int:
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            inside, outside = (middle, outside) if self.curve.at(middle) <= threshold else (inside, middle)
        return inside

    def _report_zero(self, start: int, stop: int) -> None:
        if stop - start == self.count:
            place, remedy = self.place, "give a learning rate above 0, or freeze a group with `frozen: true`"
        elif start == self.first:
            place, remedy = self._at(*_WARMUP_KEYS), "start above 0, or let the schedule count updates and not epochs"
        elif stop == self._end:
            place, remedy = self._at("plateau_steps", *_LENGTH_KEYS, "values"), "end the decay with the run, or above 0"
        else:
            place, remedy = self._at("values"), "keep it above 0"
        place.warn(
            f"the learning rate stays at 0 from {self._when(start)} to {self._when(stop)}; {remedy}", "zero-rate"
        )

    def _when(self, step: float) -> str:
        return f"epoch {step / self.num_iters:.4g}" if self.counts_epochs else f"step {math.ceil(step)}"

    def _since(self, segment: Segment) -> str:
        return f" (it counts from {self._when(segment.origin)})" if segment.origin else ""

    def _at(self, *keys: str) -> Place:
        """The first of `keys` that the schedule has, at any depth."""
        found = (place.at(key) for key in keys for cfg, place in self._mappings() if key in cfg)
        return next(found, self.place)

    def _mappings(self) -> Iterator[tuple[Mapping[Any, Any], Place]]:
        pending = [(self.cfg, self.place)]
        for cfg, place in pending:
            if isinstance(cfg, Mapping):
                yield cfg, (place := place_of(cfg, place))
            children = cfg.items() if isinstance(cfg, Mapping) else enumerate(cfg) if isinstance(cfg, list) else ()
            pending += [(child, place.at(key)) for key, child in children if isinstance(child, (Mapping, list))]


def _ends_of(shape: Curve) -> tuple[float, float] | None:
    return (shape.start, shape.end) if isinstance(shape, _SLOPES) else None
