"""The rates of a section: the default one and each group's, scaled for the batch size, on one clock."""

from __future__ import annotations

import graphlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..config import durations, values
from ..config.arguments import check_keys
from ..config.errors import Place, nearest, shown
from ..config.placed import place_of
from ..config.timeline import Timeline
from ..paddle_internals.optimizers import scheduler_of
from ..schedules import analysis, curves
from ..schedules.adapters import ConstantRate, PerUpdate, check_start
from ..schedules.plateau import Listener
from ..schedules.scheduler import Scheduler
from .decay import read_strength
from .lr import build_schedule

DEFAULT = "default"
_RATE_KEYS = ("learning_rate", "groups", "scale_lr")
_TRAINING_KEYS = ("learning_rate", "weight_decay", "layer_decay")
_REF_KEYS = ("ref", "scale", "delay")


class SectionScheduler(Scheduler):
    """Its own rate is the default one. The groups' curves are read at its position, so one step moves them all."""

    iter_step = True

    def __init__(
        self, default: Scheduler, rates: Mapping[str, curves.Curve], plateaus: list[Listener], origin: Any
    ) -> None:
        self._group_curves, self._origin, self.num_iters = rates, origin, default.num_iters
        super().__init__(rates[DEFAULT], default.base_lr, default._start - 1, default.verbose, plateaus)

    def _sweeping(self, sweep: curves.Curve) -> SectionScheduler:
        """A stand-in for this scheduler that follows `sweep`. The groups keep the proportions of their peaks."""
        peaks = {name: analysis.peak(curve) for name, curve in self._group_curves.items()}
        unit = peaks[DEFAULT] or max(peaks.values())
        rates = {name: curves.scaled(sweep, peak / unit if unit else 1) for name, peak in peaks.items()}
        return SectionScheduler(ConstantRate(sweep.at(0)), rates, [], self._origin)

    def _rates_at(self, position: int) -> dict[str, float]:
        return {name: curve.at(position) for name, curve in self._group_curves.items()}


def curves_of(scheduler: Scheduler) -> Mapping[str, curves.Curve]:
    return scheduler._group_curves if isinstance(scheduler, SectionScheduler) else {DEFAULT: scheduler._curve}


def group_lrs(optimizer: Any) -> dict[str, float]:
    """The present rate of `default` and of each group, before `layer_decay` and `ParamAttr` multipliers."""
    scheduler = scheduler_of(optimizer)
    if isinstance(scheduler, SectionScheduler):
        return scheduler._rates_at(scheduler.last_epoch)
    return {DEFAULT: float(optimizer.get_lr())}


def section_schedule(
    section: Mapping[str, Any], place: Place, run: Timeline, global_batch_size: int | None
) -> Scheduler:
    factor = _batch_factor(section.get("scale_lr"), place.at("scale_lr"), global_batch_size)
    default = _per_update(section["learning_rate"], place.at("learning_rate"), run)
    if not section.get("groups") and section.get("scale_lr") is None:
        return default
    groups = _checked_groups(section.get("groups") or {}, place.at("groups"))
    rates, plateaus = {DEFAULT: curves.scaled(default._curve, factor)}, {}
    for name in _in_dependency_order(groups, place.at("groups")):
        cfg, rate_place = groups[name].get("learning_rate"), place.at("groups", name, "learning_rate")
        if is_frozen(groups[name], place.at("groups", name)):
            rates[name] = curves.Constant(0.0)
        elif cfg is None:
            rates[name] = rates[DEFAULT]
        elif _is_ref(cfg):
            rates[name] = _following(rates[str(cfg["ref"])], cfg, rate_place, run)
        else:
            own = _per_update(cfg, rate_place, run)
            check_start(own, default._start, rate_place)
            rates[name], plateaus[name] = curves.scaled(own._curve, factor), own._plateaus
    # A saved state lists the plateaus in this order, which rearranging the groups does not change.
    listeners = [*default._plateaus, *(listener for name in sorted(plateaus) for listener in plateaus[name])]
    return SectionScheduler(default, {name: rates[name] for name in (DEFAULT, *groups)}, listeners, _origin(section))


def check_origin(scheduler: Any, section: Mapping[str, Any], place: Place) -> None:
    """Any other scheduler would leave `groups` or `scale_lr` without effect."""
    keys = [key for key in ("groups", "scale_lr") if section.get(key)]
    is_from_a_section = isinstance(scheduler, SectionScheduler)
    if (keys or is_from_a_section) and not (is_from_a_section and scheduler._origin == _origin(section)):
        raise place.at(*keys[:1]).error(
            "with groups or scale_lr, the scheduler must come from schedule_from_config on this same section; "
            "from_config builds both"
        )


def is_frozen(group: Mapping[str, Any], place: Place) -> bool:
    return values.flag(group.get("frozen", False), place.at("frozen"))


def has_own_rate(group: Mapping[str, Any], place: Place) -> bool:
    cfg = group.get("learning_rate")
    return cfg is not None and not _is_ref(cfg) and not is_frozen(group, place)


def _origin(section: Mapping[str, Any]) -> Any:
    return _snapshot([section.get(key) or None for key in _RATE_KEYS])


def _snapshot(value: Any, depth: int = 0) -> Any:
    """A copy of the containers. Functions are kept, as a copy of one need not equal it."""
    if depth > 100 or isinstance(value, str) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping):
        return {key: _snapshot(item, depth + 1) for key, item in value.items()}
    return [_snapshot(item, depth + 1) for item in value]


def _per_update(cfg: Any, place: Place, run: Timeline) -> Scheduler:
    scheduler = build_schedule(cfg, place_of(cfg, place), run)
    return scheduler if scheduler.iter_step else PerUpdate(scheduler, run.ticks_per_epoch(place))


def _batch_factor(cfg: Any, place: Place, global_batch_size: int | None) -> float:
    if global_batch_size is not None:
        global_batch_size = values.whole(1)(global_batch_size, Place(("global_batch_size",)))
    if cfg is None:
        return 1.0
    check_keys(values.mapping(cfg, place), ("reference_batch_size", "rule"), ["reference_batch_size"], place)
    reference = values.whole(1)(cfg["reference_batch_size"], place.at("reference_batch_size"))
    rule = values.one_of(("linear", "sqrt"), cfg.get("rule", "linear"), place.at("rule"), "rule")
    if global_batch_size is None:
        raise place.error("needs the samples of one update over all ranks; pass global_batch_size= to the builder")
    return global_batch_size / reference if rule == "linear" else math.sqrt(global_batch_size / reference)


def _checked_groups(cfg: Any, place: Place) -> Mapping[str, Mapping[str, Any]]:
    for name, group in values.mapping(cfg, place).items():
        at = place.at(name)
        if not isinstance(name, str):
            raise at.error(f"a group's name must be text; put {shown(name)} in quotes")
        if name == DEFAULT:
            raise at.error("this name is for the parameters outside all groups, which the section's own keys govern")
        required = [] if "regex" in values.mapping(group, at) else ["params"]
        check_keys(group, ("params", "regex", *_TRAINING_KEYS, "frozen"), required, at)
        globs_of(group, at)
        patterns_of(group, at)
        layer_decay_of(group, at)
        read_strength(group.get("weight_decay"), at.at("weight_decay"))
        for key in _TRAINING_KEYS:
            if is_frozen(group, at) and group.get(key) is not None:
                at.at(key).warn("has no effect in a frozen group")
    return cfg


def globs_of(group: Mapping[str, Any], place: Place) -> list[str]:
    if "params" not in group:
        return []
    globs = [group["params"]] if isinstance(group["params"], str) else group["params"]
    if not isinstance(globs, (list, tuple)) or not globs or not all(isinstance(glob, str) for glob in globs):
        raise place.at("params").error(f'expected globs in quotes, such as ["encoder.*"]; got {shown(globs)}')
    return list(globs)


def patterns_of(group: Mapping[str, Any], place: Place) -> list[re.Pattern[str]]:
    written = [group["regex"]] if isinstance(group.get("regex"), str) else group.get("regex", [])
    if "regex" in group and not written:
        raise place.at("regex").error('expected regular expressions in quotes, such as ["norm|bias"]')
    return values.list_of(values.regex)(written, place.at("regex"))


def layer_decay_of(group: Mapping[str, Any], place: Place) -> float | None:
    cfg, place = group.get("layer_decay"), place.at("layer_decay")
    return None if cfg is None else values.share(values.positive(cfg, place), place)


def _is_ref(cfg: Any) -> bool:
    return isinstance(cfg, Mapping) and ("ref" in cfg or ("name" not in cfg and any(key in cfg for key in _REF_KEYS)))


def _in_dependency_order(groups: Mapping[str, Mapping[str, Any]], place: Place) -> list[str]:
    referred: dict[str, list[str]] = {}
    for name, group in groups.items():
        cfg: Any = group.get("learning_rate")
        referred[name] = [_target(cfg, groups, place, name)] if _is_ref(cfg) else []
    try:
        return [name for name in graphlib.TopologicalSorter(referred).static_order() if name != DEFAULT]
    except graphlib.CycleError as error:
        members = error.args[1][::-1]
        problem = f"these groups refer to each other in a cycle: {' -> '.join(map(shown, members))}"
        raise place.at(members[0], "learning_rate", "ref").error(problem) from None


def _target(cfg: Mapping[str, Any], groups: Mapping[str, Mapping[str, Any]], place: Place, name: str) -> str:
    check_keys(cfg, _REF_KEYS, ["ref"], place.at(name, "learning_rate"))
    target, at = str(cfg["ref"]), place.at(name, "learning_rate", "ref")
    if target != DEFAULT and target not in groups:
        names = [DEFAULT, *(other for other in groups if other != name)]
        raise at.error(f"unknown group {shown(target)}{nearest(target, names)}; there are {shown(names)}")
    if target != DEFAULT and is_frozen(groups[target], place.at(target)):
        raise at.error(f"the group {shown(target)} is frozen, and has no rate to follow")
    return target


def _following(curve: curves.Curve, cfg: Mapping[str, Any], place: Place, run: Timeline) -> curves.Curve:
    delay = round(durations.span_with_unit(cfg.get("delay", 0), place.at("delay"), run))
    if delay and (length := run.ticks_left(place)) is not None and delay >= length:
        place.at("delay").warn(f"takes {delay} steps and the run has {round(length)}, so the group never moves")
    following = curves.scaled(curve, values.rate(cfg.get("scale", 1), place.at("scale")), delay)
    if not math.isfinite(following.at(delay)):
        raise place.at("scale").error("with the scales of the groups that it follows, the rate is not finite")
    return following
