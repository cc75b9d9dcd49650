"""Lengths and boundaries: bare numbers, or durations such as `500 steps`, `2.5 epochs`, `10%` and `rest`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Optional, Union

from . import values
from .errors import Place, nearest, shown
from .placed import Located
from .timeline import Timeline

_DURATION = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%|[a-z]+)", re.IGNORECASE | re.ASCII)
UNITS = {"%": "%", "epoch": "epochs", **dict.fromkeys(("step", "iter", "iteration", "update"), "steps")}
REST = "rest"
_EXAMPLES = "`500 steps`, `2 epochs` or `10%`"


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
    return parts is not None and parts[1] in UNITS


def _read(value: Any, place: Place) -> _Duration:
    if isinstance(value, str) and value.lower() == REST:
        return _Duration(Fraction(1), REST)
    parts = _split(value)
    if parts is None:
        if isinstance(values.with_numbers(value), str):
            raise place.error(f"expected a number or a duration such as {_EXAMPLES}, got {shown(value)}")
        return _Duration(values.exact(values.non_negative(value, place)), None)
    number, word = parts
    if word not in UNITS:
        raise place.error(f"unknown unit in {shown(value)}{nearest(word, ['steps', 'epochs'], 0.5)}; write {_EXAMPLES}")
    amount = values.exact(values.non_negative(number, place))
    if UNITS[word] == "steps" and amount.denominator != 1:
        raise place.error(f"steps are whole numbers, got {shown(value)}")
    return _Duration(amount, UNITS[word])


def _ticks(duration: _Duration, place: Place, timeline: Timeline) -> Fraction:
    amount, unit = duration
    if unit == "steps" and not timeline.iter_step:
        raise place.error("this schedule counts epochs, not steps; set iter_step: true on the outermost schedule")
    if unit == REST:
        left = timeline.ticks_left(place)
        if left is None:
            raise timeline.missing_length(f"`{REST}`", place)
        return left
    if unit == "%":
        if timeline.updates is None:
            raise timeline.missing_length("a percentage", place)
        return amount / 100 * timeline.updates / timeline.updates_per_tick(place)
    return amount * timeline.ticks_per_epoch(place) if unit == "epochs" else amount


def whole_epochs(value: Any, place: Place) -> int:
    """Return how many epochs `value` says, or 0 if it says something else."""
    amount, unit = _read(value, place)
    return int(amount) if unit == "epochs" and amount.denominator == 1 else 0


def span_with_unit(value: Any, place: Place, timeline: Timeline) -> Fraction:
    duration = _read(value, place)
    if duration.unit is None and duration.amount:
        raise place.error(f"{value} needs a unit, as in {_EXAMPLES}")
    return _ticks(duration, place, timeline)


class DurationCheck(ABC):
    """The check of an argument whose meaning depends on the run."""

    @abstractmethod
    def __call__(self, value: Any, place: Place, timeline: Timeline) -> Any: ...


class _Span(DurationCheck):
    """Gives ticks that are not yet rounded, so that they can be added up."""

    def __call__(self, value: Any, place: Place, timeline: Timeline) -> Fraction:
        duration = _read(value, place)
        if duration.unit is None and duration.amount.denominator != 1:
            raise place.error(f"{value} is not a whole number of steps; give it a unit, as in {_EXAMPLES}")
        return _ticks(duration, place, timeline)


@dataclass(frozen=True)
class Measure(DurationCheck):
    """Checks an argument that counts ticks, or epochs. A bare number, or one in that unit, stays as it is."""

    counts_epochs: bool
    may_be_zero: bool = True

    def __call__(self, value: Any, place: Place, timeline: Timeline) -> Any:
        duration = _read(value, place)
        if duration.unit is None:
            return (values.non_negative if self.may_be_zero else values.positive)(value, place)
        amount = self._exact(duration, place, timeline)
        if not self._needs_no_conversion(duration, timeline):
            ticks = timeline.whole_ticks(_ticks(duration, place, timeline), place)
            amount = Fraction(ticks, self._ticks_per_unit(place, timeline))
        if not amount and not self.may_be_zero:
            raise place.error(f"must be greater than 0, but {shown(value)} rounds to 0 in this run; make it longer")
        return int(amount) if amount.denominator == 1 else amount

    def _needs_no_conversion(self, duration: _Duration, timeline: Timeline) -> bool:
        return duration.unit is None or (duration.unit == "epochs" and (self.counts_epochs or not timeline.iter_step))

    def _ticks_per_unit(self, place: Place, timeline: Timeline) -> int:
        return timeline.ticks_per_epoch(place) if self.counts_epochs else 1

    def _exact(self, duration: _Duration, place: Place, timeline: Timeline) -> Fraction:
        if self._needs_no_conversion(duration, timeline):
            return duration.amount
        return _ticks(duration, place, timeline) / self._ticks_per_unit(place, timeline)


class _Points(Measure):
    """Checks a list of boundaries. In a short run, two may round to one tick."""

    def __call__(self, value: Any, place: Place, timeline: Timeline) -> list[Any]:
        items = values.list_of(Located)(value, place)
        exact = [self._exact(_read(*item), item.place, timeline) for item in items]
        for index, (item, at) in enumerate(items[1:]):
            if exact[index + 1] <= exact[index]:
                raise at.error(f"must be in increasing order, but {item} follows {items[index].value}")
        return sorted(Measure.__call__(self, item, at, timeline) for item, at in items)


TICKS = Measure(counts_epochs=False)
EPOCHS = Measure(counts_epochs=True)

# A caller may pass text such as "10%", but the constructor's body gets the number. Only Any lets a checker accept both.
if TYPE_CHECKING:
    _Text = Any
else:
    _Text = str

Length = Annotated[Union[float, _Text], replace(TICKS, may_be_zero=False)]
WarmupLength = Annotated[Union[float, _Text], TICKS]
Boundaries = Annotated[Sequence[Union[float, _Text]], _Points(counts_epochs=False)]

Epochs = Annotated[Union[float, _Text], replace(EPOCHS, may_be_zero=False)]
WarmupEpochs = Annotated[Union[float, _Text], EPOCHS]
EpochBoundaries = Annotated[Sequence[Union[float, _Text]], _Points(counts_epochs=True)]

Span = Annotated[Union[int, _Text], _Span()]
