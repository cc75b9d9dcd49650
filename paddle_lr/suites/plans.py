"""Any config that we read, as our section and its run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..config.arguments import require_key
from ..config.errors import ConfigError, Place, nearest
from ..config.loading import INCLUDE_KEYS
from ..config.placed import SECTION, Located, assembled, located_items, place_of
from ..config.section import Section
from ..config.settings import PEAK
from ..config.shorthands import TakesBetas, spelled_out
from ..config.timeline import Timeline
from ..config.top_level import warn_of_false_indents
from . import paddleclas, paddledetection, paddleocr, paddleseg, trainer_arguments
from .dialects import TRAINER, misspelt_sections, suite_of
from .hosted import hosted_run, warn_of_other_length
from .overlay import has_schedule, laid_over, overlay_entries
from .source import Source
from .unsupported import refuse_unsupported

_TRANSLATORS = {
    "PaddleClas": paddleclas.translate,
    "PaddleOCR": paddleocr.translate,
    "PaddleDetection": paddledetection.translate,
    "PaddleSeg": paddleseg.translate,
    TRAINER: trainer_arguments.translate,
}


class Plan(NamedTuple):
    """`suite` is the one whose keys were translated.

    If its optimizer is beyond us, `refusal` says why, and the section has only what a schedule needs.
    """

    section: Section
    timeline: Timeline
    suite: str | None = None
    refusal: ConfigError | None = None

    def without_optimizer(self, refusal: ConfigError) -> Plan:
        place = self.section.place
        entries = located_items(self.section.written, place)
        schedule = {key: entries[key] for key in ("learning_rate", PEAK, "scale_lr") if key in entries}
        return self._replace(section=Section.read(assembled(place, schedule), place), refusal=refusal)


def one_by_one(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return a config for each optimizer. Only PaddleClas has several."""
    is_list = suite_of(config) == "PaddleClas" and isinstance(config["Optimizer"], list) and config["Optimizer"]
    return list(paddleclas.one_by_one(config)) if is_list else [config]


def plan_of(config: Mapping[str, Any], given: Timeline, takes_betas: TakesBetas = lambda _: False) -> Plan:
    """Read or translate `config`. `given` is what the caller says of the run, and it outranks the file."""
    root = place_of(config, Place())
    refuse_unsupported(config, root)
    suite = suite_of(config)
    if includes := [key for key in INCLUDE_KEYS if key in config]:
        raise root.at(includes[0]).error("includes are relative to a file; pass its path, or the result of load_config")
    if suite is None:
        _require_section(config, root)
        warn_of_false_indents(config, root)
        return _written_plan(config, root, given, takes_betas)
    source = Source.of_file(config, root, suite)
    overlay = overlay_entries(config)
    refusal = None
    try:
        translation = _TRANSLATORS[suite](source, given)
    except ConfigError as error:
        if not has_schedule(overlay):
            raise
        return _written_plan(config, root, given, takes_betas)._replace(suite=suite, refusal=error)
    try:
        optimizer = translation.optimizer()
    except ConfigError as error:
        optimizer = assembled(root, {})
        refusal = error
    for key in set(misspelt_sections(config)).intersection(source.unread()) - {SECTION}:
        root.at(key).warn(f"has no effect, so {suite}'s own keys apply (did you mean {SECTION!r}?)", "misspelt-key")
    if SECTION in config:
        warn_of_false_indents(config, root)
        warn_of_other_length(config, root, given)
    entries = located_items(optimizer, root)
    groups = {"groups": entries.pop("groups")} if "groups" in entries else {}
    rate = translation.learning_rate
    entries["learning_rate"] = rate if isinstance(rate, Located) else Located(rate, optimizer.place)
    written = assembled(optimizer.place, laid_over(entries | groups, overlay, suite))
    return Plan(Section.read(written, written.place), translation.timeline, suite, refusal)


def _written_plan(config: Mapping[str, Any], root: Place, given: Timeline, takes_betas: TakesBetas) -> Plan:
    written = spelled_out(config[SECTION], root.at(SECTION), takes_betas)
    section = Section.read(written, place_of(written, root.at(SECTION)))
    return Plan(section, hosted_run(config, root, given))


def _require_section(config: Mapping[str, Any], root: Place) -> None:
    if SECTION not in config and not any(nearest(key, [SECTION]) for key in config):
        raise root.error(
            f"this file is of no known kind: it has no {SECTION} section, and no optimizer of a suite or a trainer "
            f"that we read; add an {SECTION} section"
        )
    require_key(config, SECTION, root)
