"""The warnings about a section's schedules that take the length of the run to see."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import is_dataclass

from ..config.groups import Ref
from ..config.placed import Located, place_of
from ..config.section import Section
from ..config.settings import DEFAULT
from ..schedules import analysis, curves
from ..schedules.lint import Review
from ..schedules.scheduler import Scheduler
from ..schedules.section_scheduler import applied_curves, rate_curves
from ..schedules.user_curves import FromFunction, Recurrence
from ..suites.plans import Plan

_PEAK_SAMPLES = 1000


def review_schedules(plan: Plan, scheduler: Scheduler, most_replayed: int = 0) -> None:
    """Warn of doubtful schedules, if the length of the run is known.

    A user's code is run ahead only for up to `most_replayed` steps. In training it is not, as it may have a state.
    """
    if plan.timeline.updates is not None:
        for review in _reviews(plan, scheduler):
            if _can_run_ahead(review, most_replayed):
                review.warn()


def peaks_in_run(plan: Plan, scheduler: Scheduler) -> dict[str, float]:
    """Return the highest rate that each group gets in the run. A user's code is not run ahead for that."""
    peaks = {}
    for name, curve in applied_curves(scheduler).items():
        if not _has_users_code(curve):
            steps = analysis.sample_steps(curve, scheduler.first_step, plan.timeline.whole_updates, _PEAK_SAMPLES)
            peaks[name] = max(map(curve.at, steps))
    return peaks


def _can_run_ahead(review: Review, most_replayed: int) -> bool:
    segments = analysis.segments(review.curve)
    if not most_replayed:
        return not any(_has_users_code(segment.shape) for segment in segments)
    replayed = (segment for segment in segments if isinstance(segment.shape, Recurrence))
    return all(review.count / segment.width <= most_replayed for segment in replayed)


def _has_users_code(part: object) -> bool:
    if isinstance(part, (list, tuple)):
        return any(map(_has_users_code, part))
    if isinstance(part, (FromFunction, Recurrence)):
        return True
    return is_dataclass(part) and _has_users_code(list(vars(part).values()))


def _reviews(plan: Plan, scheduler: Scheduler) -> Iterator[Review]:
    section = plan.section
    count = plan.timeline.whole_updates
    num_iters = plan.timeline.num_iters
    rates = rate_curves(scheduler)

    def review_of(curve: curves.Curve, written: Located) -> Review:
        place = place_of(*written)
        return Review(curve, written.value, place, scheduler.last_epoch, count, num_iters or count, bool(num_iters))

    if section.learning_rate.value or not section.groups:  # Beside groups, a default of 0 trains only them.
        yield review_of(rates[DEFAULT], section.learning_rate)
    for name, group in section.groups.items():
        rate = group.learning_rate
        curve = rates[name]
        if isinstance(rate, Located) and not group.is_frozen:
            yield review_of(curve, rate)
        elif isinstance(rate, Ref) and rate.delay and isinstance(curve, curves.Scaled) and 0 < curve.delay < count:
            followed = review_of(curve.curve, _written_rate(section, rate))
            yield followed.delayed(round(curve.delay), rate.place.at("delay"))


def _written_rate(section: Section, rate: Located | Ref | None) -> Located:
    """Return the schedule at the end of a chain of references."""
    while isinstance(rate, Ref):
        rate = None if rate.target == DEFAULT else section.groups[rate.target].learning_rate
    return rate or section.learning_rate
