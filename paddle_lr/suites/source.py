"""A suite's mapping as a translator reads it, and what the translator gives."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from ..config import values
from ..config.arguments import require_key
from ..config.errors import ConfigError, NotSupported, Place, nearest, shown, unknown
from ..config.placed import Located, PlacedDict, place_of
from ..config.section import accumulate_in
from ..config.timeline import Timeline

_REQUIRED: Any = object()
Entries = dict[str, Any]


class Translation(NamedTuple):
    """`optimizer` gives the section's other keys. It is called apart, as a schedule is of use without them."""

    learning_rate: Any
    optimizer: Callable[[], PlacedDict]
    timeline: Timeline


class Source:
    """Remembers which keys were asked for, so that none of the others goes unreported.

    `accumulate` is the section's, by which a length in batches is divided.
    """

    def __init__(self, mapping: Any, place: Place, suite: str, accumulate: int = 1) -> None:
        self.accumulate = accumulate
        self.place = place_of(mapping, place)
        self.suite = suite
        self._mapping = values.mapping(mapping, place)
        self._asked: set[str] = set()

    @classmethod
    def of_file(cls, config: Mapping[str, Any], root: Place, suite: str) -> Source:
        return cls(config, root, suite, accumulate_in(config) or 1)

    def __contains__(self, key: str) -> bool:
        return key in self._mapping

    def get(self, key: str, check: values.Check, default: Any = _REQUIRED) -> Any:
        value, place = self.located(key, default)
        return value if value is None and default is None else check(value, place)

    def located(self, key: str, default: Any = _REQUIRED) -> Located:
        """Return the value unchecked, for a key that our section has too."""
        if default is _REQUIRED:
            require_key([other for other in self._mapping if other == key or other not in self._asked], key, self.place)
        line = self._mapping.shadowed.get(key) if isinstance(self._mapping, PlacedDict) else None
        if line and key not in self._asked:
            self.place.at(key).warn(
                f"duplicate key: {self.suite} ignores the one on line {line}; remove one of them", "duplicate-key"
            )
        self._asked.add(key)
        return Located(values.with_numbers(self._mapping.get(key, default)), self.place.at(key))

    def given(self, *keys: str) -> Entries:
        """Return those of `keys` that are there, and mean the same in our section."""
        entries = {key: self.located(key, None) for key in keys}
        return {key: located for key, located in entries.items() if key in self}

    def child(self, key: str, default: Any = _REQUIRED) -> Source:
        return Source(*self.located(key, default), self.suite, self.accumulate)

    def children(self, key: str, default: Any = _REQUIRED) -> list[Source]:
        def source_of(item: Any, place: Place) -> Source:
            return Source(as_written(item), place, self.suite, self.accumulate)

        return self.get(key, values.list_of(source_of), default)

    def updates_in(self, batches: float) -> int:
        return math.ceil(batches / self.accumulate)

    def in_updates(self, key: str, default: Any = _REQUIRED) -> Located:
        """Return a length or a list of boundaries, which the suite writes in batches, in updates."""
        written = self.located(key, default)
        if self.accumulate == 1 or written.value is None:
            return written
        if isinstance(written.value, (list, tuple)):
            return Located(list(map(self.updates_in, values.list_of(values.non_negative)(*written))), written.place)
        return Located(self.updates_in(values.non_negative(*written)), written.place)

    def choice(self, key: str, names: Iterable[str], kind: str, default: Any = _REQUIRED) -> str:
        return values.one_of(names, *self.located(key, default), kind=f"{self.suite} {kind}")

    def unread(self) -> list[Any]:
        return [key for key in self._mapping if key not in self._asked]

    def passed_on(self, ours: Iterable[str]) -> Entries:
        """Return the unread keys, for a class of Paddle's to check. It would not know those that only we have."""
        if foreign := set(ours).intersection(self.unread()):
            raise self.place.at(foreign.pop()).error(f"{self.suite} has no such key here; remove it")
        return self.given(*self.unread())

    def ignore(self, key: str, reason: str) -> None:
        if self.given(key):
            place = self.place.at(key)
            place.warn(f"{self.suite} ignores this key {reason}; remove it", "ignored-key", {place.path: None})

    def close(self, *, ignores_others: bool) -> None:
        """Treat the keys that nobody asked for as the suite does."""
        for key in self.unread():
            if not ignores_others:
                raise self.place.at(key).error(unknown("key", key, self._asked))
            hint = nearest(key, self._asked.difference(self._mapping), cutoff=0.7)
            fix = None if hint else {self.place.at(key).path: None}
            remedy = "correct or remove it" if hint else "remove it"
            self.place.at(key).warn(f"{self.suite} ignores this key here{hint}; {remedy}", "ignored-key", fix)

    def refusal(self, key: str, reason: str) -> ConfigError:
        return self.place.at(key).error(
            f"{shown(self._mapping[key])} cannot be translated: {reason}", kind=NotSupported
        )


def as_written(item: Any) -> Any:
    """Return the mapping from which PaddleDetection made an object, without the defaults that it filled in."""
    if isinstance(item, Mapping) or not hasattr(item, "__dict__"):
        return item
    defaults = {key: parameter.default for key, parameter in inspect.signature(type(item)).parameters.items()}
    written = {key: value for key, value in vars(item).items() if key in defaults and value != defaults[key]}
    return {"name": type(item).__name__, **written}


class NoOptimizer(ConfigError):
    """The config has a schedule and nothing else, so no key is lost with its optimizer."""


def require_optimizer(source: Source, name_key: str) -> None:
    if not source.unread():
        raise source.place.at(name_key).error("this key is missing", kind=NoOptimizer)


def with_length(source: Source, key: str, given: Timeline) -> Timeline:
    """Return the run. The caller's length outranks the file's epochs."""
    return given if given.has_length else replace(given, epochs=values.exact(source.get(key, values.positive)))


class _Tied:
    share: str


class _TiedText(_Tied, str):
    pass


class _TiedNumber(_Tied, int):
    pass


def tied(length: Any, share: str = "100%") -> Any:
    """Mark a length that follows from the run's. `convert` prints its `share` of the run, which stays true."""
    if isinstance(length, float):
        return length
    marked = _TiedText(length) if isinstance(length, str) else _TiedNumber(length)
    marked.share = share
    return marked


def untied(value: Any) -> Any:
    return value.share if isinstance(value, _Tied) else value


def in_epochs(amount: float | Fraction) -> str:
    unit = "epoch" if amount == 1 else "epochs"
    return f"{plain_number(amount)} {unit}"


def plain_number(amount: float | Fraction) -> float:
    return int(amount) if amount == int(amount) else float(amount)


def product(left: float, right: float) -> float:
    """Multiply without the last bit's noise, which a converted file would show."""
    return float(f"{left * right:.15g}")


def optional(mapping: Mapping[str, Any]) -> Entries:
    """Return the entries whose values are not empty, zero or None."""
    return {key: item for key, item in mapping.items() if (item.value if isinstance(item, Located) else item)}
