"""Any config that we read, as our section and its run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..config.arguments import require_key
from ..config.errors import ConfigError, Place, nearest
from ..config.loading import INCLUDE_KEYS
from ..config.placed import SECTION, Located, assembled, place_of
from ..config.section import Section
from ..config.timeline import Timeline
from ..config.top_level import warn_of_false_indents, with_written_length
from . import paddleclas, paddledetection, paddleocr, paddleseg
from .source import Source

_TRANSLATORS = {
    "PaddleClas": paddleclas.translate,
    "PaddleOCR": paddleocr.translate,
    "PaddleDetection": paddledetection.translate,
    "PaddleSeg": paddleseg.translate,
}
# The top-level keys that hold a schedule and an optimizer, and the keys that set the run.
SECTIONS = (SECTION, "Optimizer", "LearningRate", "OptimizerBuilder", "lr_scheduler", "optimizer")
RUN_KEYS: Mapping[str | None, tuple[str, ...]] = {
    None: ("epochs", "max_steps"),
    "PaddleClas": ("Global.epochs", "Global.iter_per_epoch", "Global.update_freq"),
    "PaddleOCR": ("Global.epoch_num",),
    "PaddleDetection": ("epoch",),
    "PaddleSeg": ("iters",),
}
# These suites split a config over files. A whole one has a schedule and the length of its run.
_PARTS = {"PaddleDetection": ("LearningRate", "epoch"), "PaddleSeg": ("lr_scheduler", "iters")}


class Plan(NamedTuple):
    """If a suite's optimizer is beyond us, `refusal` says why, and the section has its `learning_rate` alone."""

    section: Section
    timeline: Timeline
    suite: str | None = None
    refusal: ConfigError | None = None

    def without_optimizer(self, refusal: ConfigError) -> Plan:
        place = self.section.place
        section = Section.read(assembled(place, {"learning_rate": self.section.learning_rate}), place)
        return self._replace(section=section, refusal=refusal)


def suite_of(config: Mapping[str, Any]) -> str | None:
    """None for our own section, which is PaddleVideo's too, and for a file without an optimizer."""
    if SECTION in config:
        return None
    found = [suite for suite, (schedule, _) in _PARTS.items() if schedule in config] + _with_global(config)
    if len(found) > 1:
        raise place_of(config, Place()).error(f"has the keys of both {' and '.join(found)}; remove those of one")
    # Without its schedule, a file is still known by the rest, so that the error is in its suite's words.
    found += [suite for suite, (schedule, length) in _PARTS.items() if length in config and _has_own(config, schedule)]
    if found:
        return found[0]
    if "OptimizerBuilder" in config:
        return "PaddleDetection"
    return "PaddleSeg" if {"optimizer", "iters"} <= config.keys() else None


def _with_global(config: Mapping[str, Any]) -> list[str]:
    """PaddleClas and PaddleOCR share their sections' names."""
    optimizer, settings = config.get("Optimizer"), config.get("Global")
    has_lr = isinstance(optimizer, Mapping) and isinstance(optimizer.get("lr"), Mapping)
    if not has_lr and not {"Optimizer", "Global"} <= config.keys():
        return []
    for keys, marks in ((config, ("Arch", "Architecture")), (settings, ("epochs", "epoch_num"))):
        if isinstance(keys, Mapping) and any(mark in keys for mark in marks):
            return [suite for suite, mark in zip(("PaddleClas", "PaddleOCR"), marks) if mark in keys]
    return ["PaddleClas"]


def _has_own(config: Mapping[str, Any], section: str) -> bool:
    """Under a misspelt name. Other tools' files have a plain `learning_rate` beside an `epoch`."""
    return _has_about({key: value for key, value in config.items() if isinstance(value, Mapping)}, [section])


def _has_about(config: Mapping[str, Any], keys: Iterable[str]) -> bool:
    """A typo counts, so that it is reported."""
    return all(key in config or nearest(key, config, cutoff=0.85) for key in keys)


def is_whole(config: Mapping[str, Any]) -> bool:
    """Whether it has an optimizer, and is not just a part that a suite's other files include."""
    if suite := suite_of(config):
        return _has_about(config, _PARTS.get(suite, ()))
    near_misses = (value for key, value in config.items() if nearest(key, [SECTION], cutoff=0.85))
    return SECTION in config or any(isinstance(own, Mapping) and "learning_rate" in own for own in near_misses)


def one_by_one(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A config for each optimizer. Only PaddleClas has several."""
    is_list = suite_of(config) == "PaddleClas" and isinstance(config["Optimizer"], list) and config["Optimizer"]
    return list(paddleclas.one_by_one(config)) if is_list else [config]


def plan_of(config: Mapping[str, Any], given: Timeline) -> Plan:
    """`given` is what the caller says of the run. It outranks the file."""
    root, suite = place_of(config, Place()), suite_of(config)
    for key in set(INCLUDE_KEYS).intersection(config):
        raise root.at(key).error("includes are relative to a file; pass its path, or the result of load_config")
    if suite is None:
        require_key(config, SECTION, root)
        warn_of_false_indents(config, root)
        section = Section.read(config[SECTION], place_of(config[SECTION], root.at(SECTION)))
        return Plan(section, with_written_length(given, config, root))
    translation = _TRANSLATORS[suite](Source(config, root, suite), given)
    refusal = None
    try:
        optimizer = translation.optimizer()
    except ConfigError as error:
        optimizer, refusal = assembled(root, {}), error
    entries = {key: Located(value, optimizer.place.at(key)) for key, value in optimizer.items()}
    groups = {"groups": entries.pop("groups")} if "groups" in entries else {}
    written = assembled(optimizer.place, {**entries, "learning_rate": translation.learning_rate, **groups})
    return Plan(Section.read(written, written.place), translation.timeline, suite, refusal)
