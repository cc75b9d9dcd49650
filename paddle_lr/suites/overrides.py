"""`-o KEY=VALUE`, and `-o ~KEY`, which removes a key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Optional

from ..config import values
from ..config.errors import ConfigError, Place, nearest, shown
from ..config.loading import can_merge, merged
from ..config.placed import SECTION, PlacedDict, place_of
from ..config.reader import read_value
from ..config.settings import DECAY, PEAK, is_scheduled
from ..config.shorthands import spelled_out
from .dialects import RUN_KEYS, SECTIONS, suite_of
from .hosted import replaced_keys
from .overlay import is_overlay
from .source import product

_SUITES_SCHEDULES = ("Optimizer.lr.", "LearningRate.", "lr_scheduler.")
# A dotted path, and the value as YAML. None removes the key.
Override = tuple[str, Optional[str]]


def parse_override(text: str) -> Override:
    key, equals, value = text.partition("=")
    key = key.strip()
    is_removal = not equals and key.startswith("~")
    if not (equals or is_removal) or not all(key.removeprefix("~").split(".")):
        raise ConfigError(f"expected KEY=VALUE, such as Global.epochs=10; got {shown(text)}")
    return (key[1:], None) if is_removal else (key, value)


def overridden(config: dict[Any, Any], overrides: Sequence[Override]) -> dict[Any, Any]:
    for path, text in overrides:
        suite = suite_of(config)
        words = path.split(".")
        container = config
        place = place_of(config, Place())
        if words[0] in replaced_keys(config) or _hidden_by_overlay(config, path):
            raise place.at(words[0]).error(
                f"-o {shown(path)} would have no effect, as OPTIMIZER replaces this key; change the key in OPTIMIZER"
            )
        for depth, word in enumerate(words, 1):
            if words[0] == SECTION and isinstance(container, dict) and depth > 1:
                _prepare_section(container, words[depth - 1 :], place)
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


def _prepare_section(container: dict[Any, Any], rest: Sequence[str], place: Place) -> None:
    """Spell out a shorthand that the `rest` of a path goes into, and refuse a rate that a peak would undo."""
    if rest[0] in ("beta1", "beta2") and "betas" in container:
        betas = spelled_out({"betas": container.pop("betas")}, place)
        container.update({**betas, **container})
    if len(rest) == 1:
        return
    if rest[0] == "grad_clip" and "grad_clip" in container:
        container.update(spelled_out({"grad_clip": container["grad_clip"]}, place))
    if rest[0] == "learning_rate" and rest[-1].endswith("learning_rate") and container.get(PEAK) is not None:
        raise place.at(PEAK).error(
            f"makes {shown(container[PEAK])} the highest rate, which would undo -o {shown('.'.join(rest))}; "
            "give the number to the outermost learning_rate"
        )


def _assign(container: Any, key: Any, text: str, place: Place, suite: str | None) -> None:
    # PaddleClas and PaddleSeg read their options as Python does.
    value: Any = None if suite in ("PaddleClas", "PaddleSeg") and text.strip() == "None" else read_value(text, place)
    if place.path[0] == SECTION and isinstance(container, dict):
        key, value = _in_section(container, key, value, place)
    if isinstance(container, PlacedDict):
        container.place = replace(container.place, children={**container.place.children, key: place})
        if suite == "PaddleDetection" and place.path[0] != SECTION and can_merge(container.get(key), value):
            value = merged(container[key], value)
    container[key] = value


def _in_section(container: dict[Any, Any], key: Any, value: Any, place: Place) -> tuple[Any, Any]:
    """Return what to assign. A new rate replaces an earlier peak."""
    if key == "learning_rate":
        container.pop(PEAK, None)
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    old = container.get(key)
    return _as_peak(key, old, value, place) if is_number and isinstance(old, Mapping) else (key, value)


def _hidden_by_overlay(config: Mapping[str, Any], path: str) -> bool:
    """Say whether `path` is a key of the suite's schedule that the section's `learning_rate` makes useless."""
    section = config.get(SECTION, {})
    if not is_overlay(section) or not path.startswith(_SUITES_SCHEDULES):
        return False
    is_peak = path.endswith((".learning_rate", ".base_lr"))
    return isinstance(section.get("learning_rate"), Mapping) or (
        is_peak and not {"learning_rate", PEAK}.isdisjoint(section)
    )


def _as_peak(key: Any, old: Mapping[Any, Any], peak: float, place: Place) -> tuple[Any, Any]:
    """Return the key and the value that give `old` this peak, if it is a schedule."""
    is_of_section_or_group = len(place.path) == 2 or (len(place.path) == 4 and place.path[1] == "groups")
    if key == "learning_rate" and is_of_section_or_group:
        return PEAK, peak
    if key in ("learning_rate", "schedule"):
        raise place.error(
            "is a schedule inside another, which a number would replace. To set the peak of the whole schedule, "
            "give the number to the outermost learning_rate"
        )
    if is_scheduled(old):
        return key, {**old, "phases": _scaled_phases(old["phases"], peak, place.at("phases"))}
    if key == DECAY and "value" in old:  # It keeps its kind, such as L1.
        inner = old["value"]
        strength = _as_peak("value", inner, peak, place.at("value"))[1] if isinstance(inner, Mapping) else peak
        return key, {**old, "value": strength}
    if key == "grad_clip" and "value" in old:
        return key, {**old, "value": peak}
    return key, peak


def _scaled_phases(written: Any, peak: float, place: Place) -> list[dict[str, Any]]:
    phases = values.list_of(values.mapping)(written, place)
    levels = [{key: values.rate(phase[key], place) for key in ("from", "to") if key in phase} for phase in phases]
    highest = max((level for ends in levels for level in ends.values()), default=0)
    if not highest or any("schedule" in phase for phase in phases):
        raise place.error("has no `from` or `to` that a number could scale; give the whole mapping")
    return [
        {**phase, **{key: product(level, peak / highest) for key, level in ends.items()}}
        for phase, ends in zip(phases, levels)
    ]


def _key_in(container: Any, word: str, place: Place, path: str) -> Any:
    if isinstance(container, dict):
        return word
    if not isinstance(container, list):
        raise place.error(f"-o {shown(path)} goes inside {shown(container)}, which has no keys")
    if not word.isdecimal() or int(word) >= len(container):
        raise place.error(f"-o {shown(path)} needs an index below {len(container)} for this list, not {shown(word)}")
    return int(word)
