"""Config data that knows where it was written, so that errors found later can say so."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import yaml

from .errors import Place

SECTION = "OPTIMIZER"


class PlacedDict(dict[Any, Any]):
    """A mapping that knows its place. `shadowed` has the first line of each key that was written twice."""

    place = Place()
    is_tagged = False
    shadowed: Mapping[Hashable, int] = {}

    def copy(self) -> PlacedDict:
        duplicate = PlacedDict(self)
        vars(duplicate).update(vars(self))
        return duplicate


@cache
def allow_dumping() -> None:
    """Let PyYAML write the result of `load_config`, as users do. It refuses an unknown subclass of `dict`."""
    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_representer(PlacedDict, dumper.represent_dict)


class Implied(str):
    """Parts of names from a trainer's code. The user did not write them, so one that is not found is no typo."""


class Located(NamedTuple):
    value: Any
    place: Place


def place_of(value: object, default: Place) -> Place:
    return value.place if isinstance(value, PlacedDict) else default


def assembled(place: Place, entries: Mapping[Any, Any]) -> PlacedDict:
    """Return a mapping at `place`. Values that come from elsewhere are `Located`, or know their place."""
    located = {key: item if isinstance(item, Located) else Located(item, place) for key, item in entries.items()}
    mapping = PlacedDict({key: item.value for key, item in located.items()})
    mapping.place = replace(place, children={key: place_of(*item) for key, item in located.items()})
    return mapping


def located_items(mapping: Mapping[Any, Any], default: Place) -> dict[Any, Located]:
    """Return the entries with their places, for `assembled`."""
    place = place_of(mapping, default)
    return {key: Located(value, place.at(key)) for key, value in mapping.items()}
