"""The curves of a section, on one clock: the default rate, each group's, and the scheduled settings."""

from __future__ import annotations

import math

from ..config import durations, values
from ..config.errors import Place
from ..config.groups import Ref, in_dependency_order
from ..config.placed import Located, assembled, place_of
from ..config.section import Section
from ..config.settings import DECAY, DEFAULT, PEAK, Scheduled
from ..config.timeline import Timeline
from ..schedules import analysis, curves
from ..schedules.adapters import PerUpdate, check_start, has_plateau
from ..schedules.scheduler import Scheduler
from ..schedules.section_scheduler import SectionScheduler, StagedScheduler, rate_curves, setting_curves
from .lr import build_schedule


def section_schedule(section: Section, timeline: Timeline, global_batch_size: int | None) -> Scheduler:
    if global_batch_size is not None:
        global_batch_size = values.whole(1)(global_batch_size, Place(("global_batch_size",)))
    factor = section.scale_lr.factor(global_batch_size) if section.scale_lr else 1.0
    scheduler = _per_update(section.learning_rate, timeline)
    if section.needs_section_scheduler:
        scheduler = _with_other_curves(scheduler, section, timeline, factor)
    scheduler.set_run(timeline, [*rate_curves(scheduler).values(), *setting_curves(scheduler).values()])
    return scheduler


def _with_other_curves(default: Scheduler, section: Section, timeline: Timeline, factor: float) -> Scheduler:
    rates = {DEFAULT: _with_peak(curves.scaled(default.curve, factor), section.peak, factor, section.place)}
    plateaus = {}
    for group in in_dependency_order(section.groups):
        rate = group.learning_rate
        if group.is_frozen:
            rates[group.name] = curves.Constant(0.0)
        elif rate is None:
            rates[group.name] = rates[DEFAULT]
        elif isinstance(rate, Ref):
            rates[group.name] = _following(rates[rate.target], rate, timeline)
        else:
            scheduler = _per_update(rate, timeline)
            check_start(scheduler, default.first_step, rate.place)
            rates[group.name] = curves.scaled(scheduler.curve, factor)
            plateaus[group.name] = scheduler.plateaus
        if not group.is_frozen:
            rates[group.name] = _with_peak(rates[group.name], group.peak, factor, group.place)
    # A saved state lists the plateaus in this order, which rearranging the groups does not change.
    listeners = list(default.plateaus)
    for name in sorted(plateaus):
        listeners += plateaus[name]
    settings = {setting.name: _setting_curve(setting, timeline) for setting in section.scheduled}
    in_order = {name: rates[name] for name in (DEFAULT, *section.groups)}
    arguments = (default, in_order, settings, listeners, section.timing)
    thaws = {
        name: default.first_step + _frozen_updates(group.frozen_for, timeline)
        for name, group in section.groups.items()
        if group.frozen_for
    }
    return StagedScheduler(thaws, *arguments) if thaws else SectionScheduler(*arguments)


def _with_peak(curve: curves.Curve, peak: float | None, factor: float, place: Place) -> curves.Curve:
    """Scale the curve to `peak` times the `factor` of `scale_lr`."""
    if peak is None:
        return curve
    highest = analysis.peak(curve)
    if not highest:
        raise place.at(PEAK).error("the schedule is always 0, so it has no peak to set; write another one")
    return curves.scaled(curve, factor * peak / highest)


def _frozen_updates(duration: Located, timeline: Timeline) -> int:
    updates = round(durations.span_with_unit(*duration, timeline))
    if timeline.updates is not None and updates >= timeline.updates:
        duration.place.warn(
            f"takes {updates} steps and the run has {timeline.whole_updates}, so the group never moves; shorten it, "
            "or write `frozen: true`",
            "zero-rate",
        )
    return updates


def _per_update(rate: Located, timeline: Timeline) -> Scheduler:
    scheduler = build_schedule(rate.value, place_of(*rate), timeline)
    return scheduler if scheduler.iter_step else PerUpdate(scheduler, timeline.num_iters)


def _following(curve: curves.Curve, ref: Ref, timeline: Timeline) -> curves.Curve:
    place = ref.place.at("delay")
    delay = round(durations.span_with_unit(ref.delay, place, timeline))
    length = timeline.updates
    if delay and length is not None and delay >= length:
        place.warn(
            f"takes {delay} steps and the run has {round(length)}, so the group never moves; shorten the delay",
            "zero-rate",
        )
    following = curves.scaled(curve, ref.scale, delay)
    if not math.isfinite(following.at(delay)):
        raise ref.place.at("scale").error(
            "with the scales of the groups that it follows, the learning rate is not finite; lower the scales"
        )
    return following


def _setting_curve(setting: Scheduled, timeline: Timeline) -> curves.Curve:
    """Build a scheduled setting as `Phases` with a base of 1, under which its fractions are absolute values."""
    place = setting.place
    key = setting.name.key
    has_shapes = any("schedule" not in phase for phase in setting.written["phases"])
    base = {"learning_rate": 1.0} if has_shapes else {}
    entries = {name: Located(value, place.at(name)) for name, value in setting.written.items()}
    phases = build_schedule(assembled(place, {"name": "Phases", **base, **entries}), place, timeline)
    if has_plateau(phases):
        raise place.error(f"{key} cannot follow ReduceOnPlateau; only a learning rate can. Use shapes in its phases")
    highest = analysis.peak(phases.curve)
    if key != DECAY and (highest > 1 or (key == "beta1" and highest == 1)):
        raise place.error(f"reaches {highest:g}, but {key} must stay below 1; `from` and `to` are absolute values")
    return phases.curve
