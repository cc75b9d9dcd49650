"""The run that a schedule is built for: its length in updates, and how many of them make an epoch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from . import values
from .errors import ConfigError, Place


class UnknownRunLength(ConfigError):
    """The config may be right, if its caller knows the length."""

    code = "no-length"


class UnknownEpochLength(ConfigError):
    """The config may be right, if its caller knows `num_iters`."""

    code = "no-length"


@dataclass(frozen=True)
class Timeline:
    """What gives a duration its meaning. The length is given by `epochs` or by `max_steps`, if at all.

    A tick is an update under `iter_step`, and else an epoch. A nested schedule begins after `start` updates, and has
    `room` updates, or else the rest of the run.
    """

    num_iters: int | None = None
    epochs: Fraction | None = None
    max_steps: int | None = None
    iter_step: bool = True
    start: Fraction = Fraction(0)
    room: Fraction | None = None

    @classmethod
    def given(cls, num_iters: Any = None, epochs: Any = None, max_steps: Any = None) -> Timeline:
        """Check and convert a builder's arguments."""
        if epochs is not None and max_steps is not None:
            raise Place(("max_steps",)).error("gives the length of the run, and so does epochs; pass only one of them")
        return cls(
            None if num_iters is None else values.whole(1)(num_iters, Place(("num_iters",))),
            read_epochs(epochs, Place(("epochs",))),
            None if max_steps is None else values.whole(1)(max_steps, Place(("max_steps",))),
        )

    @property
    def has_length(self) -> bool:
        return bool(self.epochs or self.max_steps)

    @property
    def updates(self) -> Fraction | None:
        """The number of updates in the whole run, if it is known."""
        if self.max_steps:
            return Fraction(self.max_steps)
        return self.epochs * self.num_iters if self.epochs and self.num_iters else None

    @property
    def whole_updates(self) -> int:
        """The number of updates that the run makes, or 0 if it is not known."""
        return math.ceil(self.updates or 0)

    def updates_per_epoch(self, place: Place) -> int:
        return required_iters(self.num_iters, place)

    def ticks_per_epoch(self, place: Place) -> int:
        return self.updates_per_epoch(place) if self.iter_step else 1

    def updates_per_tick(self, place: Place) -> int:
        return 1 if self.iter_step else self.updates_per_epoch(place)

    def ticks_left(self, place: Place) -> Fraction | None:
        end = self.updates if self.room is None else self.room
        return None if end is None else max(Fraction(0), end - self.start) / self.updates_per_tick(place)

    def part(self, place: Place, first: float, length: float | None = None) -> Timeline:
        """Return the timeline of a schedule that starts at the tick `first` and lasts for `length`, or to the end."""
        scale = self.updates_per_tick(place)
        if length is None:
            return replace(self, start=self.start + values.exact(first) * scale)
        return replace(self, start=Fraction(0), room=values.exact(length) * scale)

    def whole_ticks(self, ticks: Fraction, place: Place) -> int:
        """Round `ticks`. Half a step does not matter, but half an epoch gets a warning."""
        if ticks.denominator != 1 and not self.iter_step:
            place.warn(
                f"this schedule counts whole epochs, so {float(ticks):g} becomes {round(ticks)}; set iter_step: true",
                "units",
            )
        return round(ticks)

    def described(self, ticks: Fraction) -> str:
        return f"{round(ticks)} steps" if self.iter_step else f"{float(ticks):g} epochs"

    def missing_length(self, what: str, place: Place) -> ConfigError:
        if self.epochs:
            return _missing_iters(f"{what} needs the length of the run, which is given in epochs and", place)
        problem = (
            f"{what} needs the length of the run: write `epochs:` or `max_steps:` at the top level of the config, "
            "build it with build_lr or another builder and pass epochs= or max_steps=, or give "
            "paddle-lr --epochs or --max-steps"
        )
        return place.error(problem, kind=UnknownRunLength)


def read_epochs(value: Any, place: Place) -> Fraction | None:
    if value is None:
        return None
    number = values.positive(value, place)
    return values.exact(value if isinstance(value, Fraction) else number)


def required_iters(num_iters: int | None, place: Place, subject: str = "this") -> int:
    if num_iters is None:
        raise _missing_iters(subject, place)
    return num_iters


def _missing_iters(subject: str, place: Place) -> ConfigError:
    problem = (
        f"{subject} depends on the number of updates in an epoch: pass num_iters to build_lr, schedule_from_config "
        "or from_config, or give paddle-lr --iters-per-epoch"
    )
    return place.error(problem, kind=UnknownEpochLength)
