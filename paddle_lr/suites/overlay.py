"""A section without `name`, laid over what the keys of its host translate to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..config.errors import Place
from ..config.groups import SELECTING_KEYS
from ..config.placed import SECTION, Located, PlacedDict, assembled, located_items, place_of
from ..config.settings import PEAK
from ..config.shorthands import spelled_out
from ..config.values import mapping

Entries = dict[Any, Located]


def is_overlay(section: Any) -> bool:
    return isinstance(section, Mapping) and "name" not in section


def overlay_entries(config: Mapping[str, Any]) -> Entries:
    place = place_of(config, Place()).at(SECTION)
    return located_items(spelled_out(config.get(SECTION, {}), place), place)


def has_schedule(entries: Entries) -> bool:
    return "learning_rate" in entries and isinstance(entries["learning_rate"].value, Mapping)


def laid_over(host: Entries, overlay: Entries, suite: str) -> Entries:
    entries = {**host, **overlay}
    if "learning_rate" in overlay and has_schedule(host) and not has_schedule(overlay):
        if PEAK in overlay:
            raise overlay[PEAK].place.error("says the same as the number in learning_rate; keep one of them")
        entries |= {"learning_rate": host["learning_rate"], PEAK: overlay["learning_rate"]}
    if "groups" in host and "groups" in overlay and overlay["groups"].value is not None:
        entries["groups"] = Located(_joined(host["groups"], overlay["groups"], suite), overlay["groups"].place)
    return entries


def _joined(host_groups: Located, new_groups: Located, suite: str) -> PlacedDict:
    """Return the new groups, and then the host's. One that selects nothing changes the host's group of its name."""
    theirs = located_items(*host_groups)
    ours = {}
    for name, group in located_items(mapping(*new_groups), new_groups.place).items():
        keys = located_items(mapping(*group), group.place)
        if name in theirs and keys.keys().isdisjoint(SELECTING_KEYS):
            theirs[name] = Located(assembled(group.place, {**located_items(*theirs[name]), **keys}), group.place)
        else:
            ours[name] = assembled(group.place, {"inherit": True, **keys})
    renamed = {f"{name} of {suite}" if name in ours else name: group for name, group in theirs.items()}
    return assembled(new_groups.place, {**ours, **renamed})
