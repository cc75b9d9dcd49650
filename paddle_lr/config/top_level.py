"""The keys beside `OPTIMIZER`: the length of the run, and keys that have slipped out of the section."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from . import durations, values
from .errors import ConfigError, Place, shown
from .placed import SECTION
from .timeline import Timeline, read_epochs

_SPACES = {"\N{NO-BREAK SPACE}": "a no-break space", "\N{IDEOGRAPHIC SPACE}": "a full-width space"}
_COMMON_KEYS = (
    *("name", "parameters", "params", "optimizer", "max_steps", "num_iters", "last_epoch", "verbose", "mode"),
    "accumulate",
)


def with_written_length(timeline: Timeline, config: Mapping[str, Any], root: Place) -> Timeline:
    """Return `timeline` with the file's length, if the caller gave none."""
    if timeline.has_length:
        return timeline
    epochs = read_epochs(config.get("epochs"), root.at("epochs"))
    max_steps = _read_max_steps(config.get("max_steps"), root.at("max_steps"))
    if epochs and max_steps:
        raise root.at("max_steps").error(
            "gives the length of the run, and so does `epochs`; remove one of them, or write `max_steps: null`"
        )
    return replace(timeline, epochs=epochs, max_steps=max_steps)


def _read_max_steps(value: Any, place: Place) -> int | None:
    if values.with_numbers(value) in (None, -1):  # That is how trainers' files leave it unset.
        return None
    try:
        return values.whole(1)(durations.TICKS(value, place, Timeline()), place)
    except ConfigError:
        raise place.error(
            f"expected a number of updates, got {shown(value)}; write it as in `max_steps: 100000`, "
            "or write `max_steps: null` for none"
        ) from None


def warn_of_false_indents(config: Mapping[str, Any], root: Place) -> None:
    """Warn of keys that only look indented. To YAML, any space but the plain one is a part of the key."""
    for key in config:
        if isinstance(key, str) and key[:1].isspace() and key[0] != " ":
            root.at(key).warn(
                f"is indented with {_SPACES.get(key[0], 'an unusual space')}, so it stands beside {SECTION} and has "
                "no effect; indent it with plain spaces",
                "stray-key",
            )


def warn_of_unindented(
    config: Mapping[str, Any], root: Place, missing_keys: Collection[str], inner_keys: Collection[str]
) -> None:
    """Warn of top-level keys that belong in the section.

    `inner_keys`, of a schedule or a group, are common words. One counts only directly below the section.
    """
    for before, key in zip((None, *config), config):
        has_other_use = key in _COMMON_KEYS or (key == "groups" and not isinstance(config[key], Mapping))
        if not has_other_use and (key in missing_keys or (key in inner_keys and before == SECTION)):
            root.at(key).warn(
                f"stands beside {SECTION}, where it has no effect; indent it to put it in the section", "stray-key"
            )


def keys_beside(section: Place) -> dict[Any, Any]:
    """Rebuild the top level of the section's file, from its lines. A value tells only whether it is a mapping."""
    mappings = {path[0] for path in section.lines if len(path) == 2 and isinstance(path[1], str)}
    return {path[0]: {} if path[0] in mappings else None for path in section.lines if len(path) == 1}
