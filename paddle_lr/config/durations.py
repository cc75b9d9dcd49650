"""Lengths and boundaries: bare numbers, or durations such as `500 steps`, `2.5 epochs` and `10%`."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, Optional, Union

from . import values
from .errors import ConfigError, Place, nearest, shown

_DURATION = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%|[a-z]+)", re.IGNORECASE | re.ASCII)
_UNITS = {"%": "%", "epoch": "epochs", **dict.fromkeys(("step", "iter", "iteration", "update"), "steps")}
_EXAMPLES = "`500 steps`, `2 epochs` or `10%`"


@dataclass(frozen=True)
class Timeline:
    """What gives a duration its meaning. `room` is the part of the run, in epochs, that is left to a schedule."""

    num_iters: Optional[int] = None
    epochs: Optional[Fraction] = None
    room: Optional[Fraction] = None
    iter_step: bool = True

    def ticks_per_epoch(self, place: Place) -> int:
        if self.num_iters is None:
            raise place.error("the length of an epoch is unknown here; build the schedule with build_lr")
        return self.num_iters if self.iter_step else 1

    def ticks_left(self, place: Place) -> Optional[Fraction]:
        return None if self.room is None else self.room * self.ticks_per_epoch(place)

    def part(self, place: Place, first: float, length: Optional[float] = None) -> "Timeline":
        """For a schedule that starts at the tick `first` and lasts for `length`, or to the end."""
        if length is not None:
            return replace(self, room=values.exact(length) / self.ticks_per_epoch(place))
        if self.room is None:
            return self
        return replace(self, room=max(Fraction(0), self.room - values.exact(first) / self.ticks_per_epoch(place)))

    def described(self, ticks: Fraction) -> str:
        return f"{round(ticks)} steps" if self.iter_step else f"{float(ticks):g} epochs"


_current_run: ContextVar[Optional[Timeline]] = ContextVar("current_run", default=None)


def current_run() -> Timeline:
    return _current_run.get() or Timeline()


@contextmanager
def during(run: Timeline) -> Iterator[None]:
    token = _current_run.set(run)
    try:
        yield
    finally:
        _current_run.reset(token)


def read_epochs(value: Any, place: Place) -> Optional[Fraction]:
    """The length of a run, if it is given."""
    if value is None:
        return None
    number = values.positive(value, place)
    return values.exact(value if isinstance(value, Fraction) else number)


class UnknownRunLength(ConfigError):
    """The config may be right, if its caller knows the length."""


def missing_run_length(what: str, place: Place) -> ConfigError:
    problem = (
        f"{what} needs the length of the run: write `epochs:` at the top level of the config, "
        "pass epochs= to build_lr, schedule_from_config or from_config, or give paddle-lr --epochs"
    )
    return place.error(problem, kind=UnknownRunLength)


class _Duration(NamedTuple):
    amount: Fraction
    unit: Optional[str]


def _split(value: Any) -> Optional[tuple[str, str]]:
    if not isinstance(values.with_numbers(value), str) or len(value) > 80:
        return None
    match = _DURATION.fullmatch(" ".join(value.split()))
    return match and (match[1], match[2].lower().removesuffix("s"))


def has_unit(value: Any) -> bool:
    parts = _split(value)
    return parts is not None and parts[1] in _UNITS


def _read(value: Any, place: Place) -> _Duration:
    if (parts := _split(value)) is None:
        if isinstance(values.with_numbers(value), str):
            raise place.error(f"expected a number or a duration such as {_EXAMPLES}, got {shown(value)}")
        return _Duration(values.exact(values.non_negative(value, place)), None)
    number, word = parts
    if word not in _UNITS:
        raise place.error(f"unknown unit in {shown(value)}{nearest(word, ['steps', 'epochs'], 0.5)}; write {_EXAMPLES}")
    amount = values.exact(values.non_negative(number, place))
    if _UNITS[word] == "steps" and amount.denominator != 1:
        raise place.error(f"steps are whole, got {shown(value)}")
    return _Duration(amount, _UNITS[word])


def _ticks(duration: _Duration, place: Place) -> Fraction:
    run, (amount, unit) = current_run(), duration
    if unit == "steps" and not run.iter_step:
        raise place.error("this schedule counts epochs, not steps; set iter_step: true on the outermost schedule")
    if unit == "%":
        if run.epochs is None:
            raise missing_run_length("a percentage", place)
        amount *= run.epochs / 100
    return amount * run.ticks_per_epoch(place) if unit in ("epochs", "%") else amount


def span(value: Any, place: Place) -> Fraction:
    """Ticks, not yet rounded, so that they can be added up."""
    duration = _read(value, place)
    if duration.unit is None and duration.amount.denominator != 1:
        raise place.error(f"{value} is not a whole number of steps; give it a unit, as in {_EXAMPLES}")
    return _ticks(duration, place)


def span_with_unit(value: Any, place: Place) -> Fraction:
    duration = _read(value, place)
    if duration.unit is None and duration.amount:
        raise place.error(f"{value} needs a unit, as in {_EXAMPLES}")
    return _ticks(duration, place)


def whole_ticks(ticks: Fraction, place: Place) -> int:
    """Half a step is nothing, but half an epoch deserves a word."""
    if ticks.denominator != 1 and not current_run().iter_step:
        place.warn(
            f"this schedule counts whole epochs, so {float(ticks):g} becomes {round(ticks)}; set iter_step: true"
        )
    return round(ticks)


@dataclass(frozen=True)
class Measure:
    """The check of an argument that counts ticks, or epochs. A bare number, or one in that unit, stays as it is."""

    counts_epochs: bool
    may_be_zero: bool = True

    def __call__(self, value: Any, place: Place) -> Any:
        duration = _read(value, place)
        if duration.unit is None:
            return (values.non_negative if self.may_be_zero else values.positive)(value, place)
        amount = self._exact(duration, place)
        if duration.unit != "epochs" or not self._is_in_epochs:
            amount = Fraction(whole_ticks(_ticks(duration, place), place), self._ticks_per_unit(place))
        if not amount and not self.may_be_zero:
            raise place.error(f"must be greater than 0, but {shown(value)} rounds to 0 in this run")
        return int(amount) if amount.denominator == 1 else amount

    def points(self, value: Any, place: Place) -> list[Any]:
        """Boundaries. In a short run, two may round to one tick."""
        items = values.list_of(lambda item, _: item)(value, place)
        exact = [self._exact(_read(item, place.at(index)), place.at(index)) for index, item in enumerate(items)]
        for index in range(1, len(items)):
            if exact[index] <= exact[index - 1]:
                raise place.at(index).error(
                    f"must be in increasing order, but {items[index]} follows {items[index - 1]}"
                )
        return sorted(values.list_of(self)(items, place))

    @property
    def _is_in_epochs(self) -> bool:
        return self.counts_epochs or not current_run().iter_step

    def _ticks_per_unit(self, place: Place) -> int:
        return current_run().ticks_per_epoch(place) if self.counts_epochs else 1

    def _exact(self, duration: _Duration, place: Place) -> Fraction:
        if duration.unit is None or (duration.unit == "epochs" and self._is_in_epochs):
            return duration.amount
        return _ticks(duration, place) / self._ticks_per_unit(place)


TICKS, EPOCHS = Measure(counts_epochs=False), Measure(counts_epochs=True)

Length = Annotated[float, replace(TICKS, may_be_zero=False)]
WarmupLength = Annotated[float, TICKS]
Boundaries = Annotated[Sequence[float], TICKS.points]

Epochs = Annotated[float, replace(EPOCHS, may_be_zero=False)]
WarmupEpochs = Annotated[float, EPOCHS]
EpochBoundaries = Annotated[Sequence[float], EPOCHS.points]

Span = Annotated[Union[Fraction, int], span]
