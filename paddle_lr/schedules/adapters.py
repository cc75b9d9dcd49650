"""Schedulers made of other things: a number, a user's own scheduler, a scheduler on another clock."""

import copy
import inspect
from collections.abc import Mapping
from typing import Annotated, Any, Optional, Union

from paddle.optimizer.lr import LRScheduler

from ..config import values
from ..config.errors import Place, argument
from . import curves, user_curves
from .plateau import moved
from .scheduler import Scheduler, current_construction


class ConstantRate(Scheduler):
    def __init__(self, rate: float) -> None:
        super().__init__(curves.Constant(rate), rate, -1, False)


class Replayed(Scheduler):
    """A plain `LRScheduler` as a curve. Its rate may depend on the one before, so a copy is stepped in order."""

    def __init__(self, plain: LRScheduler) -> None:
        start = max(0, plain.last_epoch) if isinstance(plain.last_epoch, int) else 0
        original = copy.deepcopy(plain)
        original.verbose = False
        if start:
            original.step(0)
        curve = user_curves.Recurrence(float(original()), _Player(original).rate_at)
        if hasattr(plain, "warmup_steps"):
            self.warmup_steps = plain.warmup_steps  # `composite` asks for it.
        self.label = type(plain).__name__
        base_lr = getattr(plain, "base_lr", curve.at(0))
        super().__init__(curve, base_lr, start - 1, getattr(plain, "verbose", False))


class _Player:
    """Steps a copy of `original`, and starts over if an exception left the copy in doubt."""

    def __init__(self, original: LRScheduler) -> None:
        self._original = original
        self._copy = original
        self._step: Optional[int] = None

    def rate_at(self, step: int, previous: float) -> float:
        reached = self._step
        self._step = None
        if reached is None or reached > step:
            self._copy = copy.deepcopy(self._original)
            reached = 0
        for _ in range(step - reached):
            self._copy.step()
        self._step = step
        return float(self._copy())


class PerUpdate(Scheduler):
    """A schedule that counts epochs, stepped once per update."""

    iter_step = True

    def __init__(self, per_epoch: Scheduler, num_iters: Optional[int]) -> None:
        """`num_iters` may be None if the rate does not depend on the epoch."""
        width = num_iters or 1
        curve = per_epoch.curve if is_constant(per_epoch) else curves.Staircase(per_epoch.curve, width)
        plateaus = moved(per_epoch.plateaus, 0, width)
        super().__init__(curve, per_epoch.base_lr, per_epoch.first_step * width - 1, per_epoch.verbose, plateaus)
        self.num_iters = num_iters
        self.label = per_epoch.label


class PerEpoch(Scheduler):
    """A schedule that counts updates, read at whole epochs."""

    def __init__(self, per_update: Scheduler, num_iters: int) -> None:
        curve = curves.Stride(per_update.curve, num_iters)
        plateaus = moved(per_update.plateaus, 0, 1 / num_iters)
        super().__init__(curve, per_update.base_lr, per_update.first_step - 1, False, plateaus)
        self.num_iters = num_iters


def is_constant(scheduler: LRScheduler) -> bool:
    return isinstance(scheduler, Scheduler) and isinstance(scheduler.curve, curves.Constant)


def has_plateau(value: object) -> bool:
    return isinstance(value, Scheduler) and bool(value.plateaus)


def as_scheduler(value: Any, place: Place) -> Scheduler:
    """Convert a rate or any `LRScheduler` to one of our schedulers."""
    if isinstance(value, Scheduler):
        return value
    if not isinstance(value, LRScheduler):
        return ConstantRate(values.rate(value, place))
    first = next(iter(inspect.signature(value.step).parameters.values()), None)
    if first and first.kind is first.POSITIONAL_OR_KEYWORD and (first.name != "epoch" or first.default is first.empty):
        problem = f"{type(value).__name__}.step() takes {first.name}; to follow a metric, use custom_lr.ReduceOnPlateau"
        raise place.error(problem)
    return Replayed(value)


def schedule(value: Any, place: Place) -> Any:
    return value if isinstance(value, (LRScheduler, Mapping)) else values.rate(value, place)


Schedule = Annotated[Union[float, LRScheduler], schedule]


def nested(value: Any, place: Place, last_epoch: int, first: float, length: Optional[float] = None) -> Scheduler:
    """Return the schedule that begins at the tick `first` of an outer one.

    The outer one starts after `last_epoch`, and sets the position of both.
    """
    timeline, build = current_construction()
    if not isinstance(value, Mapping):
        inner = as_scheduler(value, place)
    elif build:
        inner = build(value, place, timeline.part(place, first, length))
    else:
        raise place.error("a mapping is for build_lr; a constructor takes a number or a scheduler")
    check_start(inner, last_epoch + 1, place)
    return inner


def check_start(inner: Scheduler, outer_start: int, place: Place) -> None:
    if inner.first_step not in (0, outer_start):
        place.at("last_epoch").warn(
            "has no effect in a nested schedule or a group; set it on the outermost one", "no-effect"
        )


def nested_argument(outer: Scheduler, key: str, last_epoch: int, first: float) -> Scheduler:
    """Return the schedule nested in the argument `key`. As in Paddle, its attribute then holds the scheduler."""
    value = getattr(outer, key)
    inner = nested(value, argument(key), last_epoch, first)
    if isinstance(value, Mapping):
        outer.__dict__[key] = inner
    return inner
