"""The scheduler of a section that has more than one curve."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..config.settings import DEFAULT, SettingName
from . import analysis, curves
from .adapters import ConstantRate
from .curves import Curve
from .plateau import Listener
from .scheduler import Scheduler


class Readings(NamedTuple):
    """A section's curves at one step. They are read again only when the scheduler or a plateau has moved."""

    step: int
    timing: Any
    rates: Mapping[str, float]
    settings: Mapping[SettingName, float]


_UNREAD = Readings(-1, None, {}, {})


class SectionScheduler(Scheduler):
    """Follows the default rate. All other curves are read at its position, so one step moves them all."""

    iter_step = True

    def __init__(
        self,
        default: Scheduler,
        rates: Mapping[str, Curve],
        settings: Mapping[SettingName, Curve],
        plateaus: Sequence[Listener],
        timing: Any,
    ) -> None:
        self.rate_curves = rates
        self.setting_curves = settings
        self.timing = timing
        self.last_readings = _UNREAD
        self.num_iters = default.num_iters
        self.label = default.label
        super().__init__(rates[DEFAULT], default.base_lr, default.first_step - 1, default.verbose, plateaus)

    def observe(self, metric: Any) -> None:
        self.last_readings = _UNREAD
        super().observe(metric)

    def _move_to(self, position: float) -> None:
        self.last_readings = _UNREAD
        super()._move_to(position)

    def sweeping(self, sweep: Curve) -> SectionScheduler:
        """Return a stand-in that follows `sweep`.

        Groups keep the proportions of their peaks, and none waits for its thaw. The other settings hold.
        """
        peaks = {name: analysis.peak(curve) for name, curve in self.rate_curves.items()}
        unit = peaks[DEFAULT] or max(peaks.values())
        rates = {name: curves.scaled(sweep, peak / unit if unit else 1) for name, peak in peaks.items()}
        held = {name: curves.Constant(curve.at(self.last_epoch)) for name, curve in self.setting_curves.items()}
        return SectionScheduler(ConstantRate(sweep.at(0)), rates, held, [], self.timing)


class ThawListener(Protocol):
    def follow(self, scheduler: Any) -> None: ...


class StagedScheduler(SectionScheduler):
    """The scheduler of a section with `frozen: DURATION`. `thaws` has the step from which each such group trains.

    A forward pass asks no scheduler, so this one tells its listeners whenever it has passed such a step.
    """

    def __init__(self, thaws: Mapping[str, int], *arguments: Any) -> None:
        self.thaws = thaws
        self.waiting: frozenset[str] = frozenset()
        self.listeners: weakref.WeakSet[ThawListener] = weakref.WeakSet()
        super().__init__(*arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "listeners"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, listeners=weakref.WeakSet())

    def step(self, epoch: float | None = None) -> None:
        super().step(epoch)
        self._tell_listeners()

    def _move_to(self, position: float) -> None:
        super()._move_to(position)
        self._tell_listeners()

    def _tell_listeners(self) -> None:
        waiting = frozenset(group for group, step in self.thaws.items() if self.last_epoch < step)
        if waiting != self.waiting:
            self.waiting = waiting
            for listener in list(self.listeners):
                listener.follow(self)


def readings_of(scheduler: Any, timing: Any) -> Readings:
    """Return the current rates and settings for an optimizer whose section has this `timing`."""
    last = getattr(scheduler, "last_readings", _UNREAD)
    if last.timing is timing and last.step == scheduler.last_epoch:
        return last
    if not is_for(scheduler, timing):
        raise ValueError(
            "the optimizer's scheduler was replaced by one that lacks the schedules of its section; "
            "give it one from schedule_from_config on the same section"
        )
    step = scheduler.last_epoch
    rates = {name: curve.at(step) for name, curve in scheduler.rate_curves.items()}
    settings = {name: curve.at(step) for name, curve in scheduler.setting_curves.items()}
    scheduler.last_readings = Readings(step, timing, rates, settings)
    return scheduler.last_readings


def is_for(scheduler: Any, timing: Any) -> bool:
    return isinstance(scheduler, SectionScheduler) and (scheduler.timing is timing or scheduler.timing == timing)


def rate_curves(scheduler: Scheduler) -> Mapping[str, Curve]:
    return scheduler.rate_curves if isinstance(scheduler, SectionScheduler) else {DEFAULT: scheduler.curve}


def thaws_of(scheduler: Any) -> Mapping[str, int]:
    return scheduler.thaws if isinstance(scheduler, StagedScheduler) else {}


def applied_curves(scheduler: Scheduler) -> Mapping[str, Curve]:
    """Return the `rate_curves`, but at 0 for as long as a group is frozen."""
    applied = dict(rate_curves(scheduler))
    for group, step in thaws_of(scheduler).items():
        applied[group] = curves.chain(curves.Constant(0.0), curves.Piece(step, applied[group], 0))
    return applied


def setting_curves(scheduler: Any) -> Mapping[SettingName, Curve]:
    return scheduler.setting_curves if isinstance(scheduler, SectionScheduler) else {}
