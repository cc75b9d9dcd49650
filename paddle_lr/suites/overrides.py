"""`-o KEY=VALUE`, and `-o ~KEY`, which removes a key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Optional

from ..config.errors import Place, nearest, shown
from ..config.loading import can_merge, merged
from ..config.placed import SECTION, PlacedDict, place_of
from ..config.reader import read_value
from ..config.section import PEAK
from .dialects import RUN_KEYS, SECTIONS, suite_of
from .hosted import replaced_keys

# A dotted path, and the value as YAML. None removes the key.
Override = tuple[str, Optional[str]]


def overridden(config: dict[Any, Any], overrides: Sequence[Override]) -> dict[Any, Any]:
    for path, text in overrides:
        suite = suite_of(config)
        words = path.split(".")
        container = config
        place = place_of(config, Place())
        if words[0] in replaced_keys(config):
            raise place.at(words[0]).error(
                f"-o {shown(path)} would have no effect, as OPTIMIZER replaces this key; change the key in OPTIMIZER"
            )
        for depth, word in enumerate(words, 1):
            key = _key_in(container, word, place, path)
            is_new = isinstance(container, dict) and key not in container
            place = place.at(key)
            # A new key in an optimizer's section is checked with the rest of it.
            may_be_new = words[0] in SECTIONS and (depth > 1 or (key == SECTION and suite is not None))
            if is_new and (text is None or not (may_be_new or path in RUN_KEYS[suite])):
                siblings = [".".join([*words[: depth - 1], str(sibling)]) for sibling in container]
                hint = nearest(path, [*RUN_KEYS[suite], *siblings], cutoff=0.6)
                raise place.error(f"-o {shown(path)} would have no effect, as the file has no such key{hint}")
            if depth < len(words):
                if is_new or container[key] is None:
                    container[key] = {}
                container = container[key]
            elif text is None:
                del container[key]
            else:
                _assign(container, key, text, Place(place.path, "<command line>"), suite)
    return config


def _assign(container: Any, key: Any, text: str, place: Place, suite: str | None) -> None:
    # PaddleClas and PaddleSeg read their options as Python does.
    value: Any = None if suite in ("PaddleClas", "PaddleSeg") and text.strip() == "None" else read_value(text, place)
    is_schedule = place.path == (SECTION, "learning_rate") and isinstance(container.get(key), Mapping)
    if is_schedule and not isinstance(value, Mapping):
        key = PEAK
    if isinstance(container, PlacedDict):
        container.place = replace(container.place, children={**container.place.children, key: place})
        if suite == "PaddleDetection" and place.path[0] != SECTION and can_merge(container.get(key), value):
            value = merged(container[key], value)
    container[key] = value


def _key_in(container: Any, word: str, place: Place, path: str) -> Any:
    if isinstance(container, dict):
        return word
    if not isinstance(container, list):
        raise place.error(f"-o {shown(path)} goes inside {shown(container)}, which has no keys")
    if not word.isdecimal() or int(word) >= len(container):
        raise place.error(f"-o {shown(path)} needs an index below {len(container)} for this list, not {shown(word)}")
    return int(word)
