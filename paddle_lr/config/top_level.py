"""The keys that stand beside `OPTIMIZER`: the length of the run, and keys that have slipped out of the section."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from . import values
from .errors import ConfigError, Place
from .placed import SECTION
from .timeline import Timeline, read_epochs

_SPACES = {"\N{NO-BREAK SPACE}": "a no-break space", "\N{IDEOGRAPHIC SPACE}": "a full-width space"}


def with_written_length(timeline: Timeline, config: Mapping[str, Any], root: Place) -> Timeline:
    """The file's length holds only where the caller gave none."""
    if timeline.has_length:
        return timeline
    epochs, max_steps = read_epochs(config.get("epochs"), root.at("epochs")), None
    with suppress(ConfigError):  # Scripts have this key for their own use, often as -1.
        max_steps = values.whole(1)(config.get("max_steps"), root)
    if epochs and max_steps:
        root.at("max_steps").warn("has no effect beside `epochs`, which gives the length of the run; keep one of them")
    return replace(timeline, epochs=epochs, max_steps=None if epochs else max_steps)


def warn_of_false_indents(config: Mapping[str, Any], root: Place) -> None:
    """To YAML, any space but the plain one is a part of the key."""
    for key in config:
        if isinstance(key, str) and key[:1].isspace() and key[0] != " ":
            root.at(key).warn(
                f"is indented with {_SPACES.get(key[0], 'an unusual space')}, so it stands beside {SECTION} and has "
                "no effect; indent it with plain spaces"
            )


def warn_of_unindented(config: Mapping[str, Any], root: Place, section_keys: Collection[str]) -> None:
    for key, value in config.items():
        # An experiment has a name, and a convolution has groups.
        has_other_use = key == "name" or (key == "groups" and not isinstance(value, Mapping))
        if key in section_keys and key not in config[SECTION] and not has_other_use:
            root.at(key).warn(f"stands beside {SECTION}, where it has no effect; indent it to put it in the section")
