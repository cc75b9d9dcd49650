"""`build_lr`: a `learning_rate` mapping as a scheduler."""

from __future__ import annotations

import numbers
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from ..config import durations, values
from ..config.arguments import Schema, schema_of
from ..config.errors import Place, constructing, shown
from ..config.nodes import MAX_LEVELS
from ..config.placed import SECTION, place_of
from ..config.timeline import Timeline, required_iters
from ..custom_lr import ReduceOnPlateau
from ..schedules.adapters import PerEpoch, as_scheduler, has_plateau
from ..schedules.phases import MAX_PHASES
from ..schedules.scheduler import Construction, Scheduler, during
from .registry import SCHEDULERS

_OUR_KEYS = ("name", "iter_step")
_LENGTH_KEYS = ("warmup_steps", "T_max", "T_0", "total_steps", "decay_steps", "step_size_up")
# A length of this many runs was not meant in epochs.
_MOST_RUNS = 5
_NOT_A_LENGTH = re.compile(r"(^|_)(ratio|pct|percent|frac|fraction|proportion|factor|gamma|rate|lr)s?$", re.IGNORECASE)


def build_lr(
    cfg: Mapping[str, Any] | float,
    num_iters: int | None = None,
    *,
    epochs: float | None = None,
    max_steps: int | None = None,
) -> Scheduler:
    """Build a scheduler from the value of a `learning_rate` key. For a whole file, use `schedule_from_config`.

    Step the result after each update if its `iter_step` is true, and else after each epoch.

    Args:
        cfg: A mapping with `name` and that scheduler's arguments, or a number. It is not changed.
        num_iters: The number of updates in an epoch. It is needed only if something counts epochs.
        epochs: The length of the run in epochs. Percentages need this or `max_steps`.
        max_steps: The length of the run in updates.

    Example:
        >>> import paddle_lr
        >>> cfg = {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": "10%"}
        >>> paddle_lr.build_lr(cfg, max_steps=40).lr_at(2)
        0.05
    """
    place = place_of(cfg, Place(("learning_rate",)))
    if isinstance(cfg, Mapping) and (SECTION in cfg or place.path == (SECTION,)):
        raise place.error(
            f"build_lr takes the learning_rate of an {SECTION} section; schedule_from_config takes a file"
        )
    if num_iters is not None:
        num_iters = values.whole(1)(num_iters, place.at("num_iters"))
    timeline = Timeline.given(num_iters, epochs, max_steps)
    scheduler = build_schedule(cfg, place, timeline)
    scheduler.set_run(timeline, [scheduler.curve])
    return scheduler


def build_schedule(cfg: Any, place: Place, timeline: Timeline) -> Scheduler:
    if isinstance(cfg, Mapping):
        return _build_node(_Enclosure(), cfg, place, timeline)
    constant = as_scheduler(values.rate(cfg, place), place)
    constant.num_iters = timeline.num_iters
    return constant


@dataclass(frozen=True)
class _Enclosure:
    """What a node inherits. `iter_step` is None until a node above has settled the clock."""

    iter_step: bool | None = None
    depth: int = 0
    nodes: Iterator[int] = field(default_factory=count)


def _build_node(outer: _Enclosure, cfg: Mapping[Any, Any], place: Place, timeline: Timeline) -> Scheduler:
    place = place_of(cfg, place)
    if outer.depth >= MAX_LEVELS:
        raise place.error(
            f"the schedule contains itself, or is nested more than {MAX_LEVELS} levels deep; write it with fewer levels"
        )
    if next(outer.nodes) > MAX_PHASES:
        raise place.error(f"with its repeats, the schedule has more than {MAX_PHASES:,} parts; use fewer repeats")
    cls = SCHEDULERS.named_in(cfg, place)
    schema = schema_of(cls)
    settled = _settled_iter_step(cls, cfg, place, outer)
    iter_step = bool(settled)
    given = {key: value for key, value in cfg.items() if key not in _OUR_KEYS}
    timeline = replace(timeline, iter_step=iter_step)
    _inject_num_iters(given, schema, place, timeline)
    schema.check_keys(given, place, extra=_OUR_KEYS)
    # A plateau counts metrics, and no ticks.
    if not iter_step and not issubclass(cls, ReduceOnPlateau):
        required_iters(timeline.num_iters, place, f"without `iter_step: true`, {cls.__name__} counts epochs, and so")
    if settled is None:
        _refuse_lengths_in_updates(cls, given, place, timeline)

    inner = replace(outer, iter_step=settled, depth=outer.depth + 1)
    arguments = {key: _argument(key, value, schema, place.at(key), inner, timeline) for key, value in given.items()}
    if not issubclass(cls, Scheduler) and any(map(has_plateau, arguments.values())):
        raise place.error(
            f"{cls.__name__} is not from custom_lr, so metrics would not reach the ReduceOnPlateau inside it; "
            "nest it in Phases or LinearWarmup"
        )
    construction = Construction(timeline, build_nested=partial(_build_node, inner))
    with during(construction), constructing(cls.__name__, place):
        scheduler = as_scheduler(_construct(cls, arguments), place)
    scheduler.iter_step = iter_step
    scheduler.num_iters = timeline.num_iters
    if outer.depth and arguments.get("verbose"):
        place.at("verbose").warn("has no effect in a nested schedule; set it on the outermost one", "no-effect")
    is_in_epochs = outer.depth and iter_step and not outer.iter_step
    return PerEpoch(scheduler, timeline.updates_per_epoch(place)) if is_in_epochs else scheduler


def _refuse_lengths_in_updates(cls: type, given: Mapping[Any, Any], place: Place, timeline: Timeline) -> None:
    """Refuse lengths that look like updates, where a schedule counts epochs only because `iter_step` is not written."""
    if timeline.updates is None or timeline.num_iters is None:
        return
    epochs = timeline.updates / timeline.num_iters
    for key in _LENGTH_KEYS:
        length = values.with_numbers(given.get(key))
        if isinstance(length, numbers.Real) and float(length) >= _MOST_RUNS * epochs:
            raise place.at(key).error(
                f"{cls.__name__} counts epochs, so this is {length} epochs, but the run has only {float(epochs):.4g}. "
                "On the outermost schedule, write `iter_step: true` to count updates, or `iter_step: false` if you "
                "mean epochs"
            )


def _construct(cls: type, arguments: dict[str, Any]) -> Any:
    if "num_iters" not in arguments or "num_iters" in schema_of(cls).parameters:
        return cls(**arguments)
    # `**kwargs` may be there to take num_iters, or to pass everything on to a class that does not.
    try:
        return cls(**arguments)
    except TypeError as refusal:
        try:
            return cls(**{key: value for key, value in arguments.items() if key != "num_iters"})
        except KeyError:
            raise refusal from None


def _settled_iter_step(cls: type, cfg: Mapping[Any, Any], place: Place, outer: _Enclosure) -> bool | None:
    """Return whether the node counts updates, or None if it counts epochs only because nothing says otherwise."""
    if "iter_step" in cfg:
        written = values.flag(cfg["iter_step"], place.at("iter_step"))
        if outer.iter_step and not written:
            place.at("iter_step").warn(
                "has no effect: the enclosing schedule counts updates, and so does this one; remove it", "no-effect"
            )
        return outer.iter_step or written
    if outer.iter_step is not None or not getattr(cls, "iter_step", False):
        return outer.iter_step
    if outer.depth:
        place.warn(
            f"{cls.__name__} counts updates, but the enclosing schedule counts epochs and reads it once an epoch; "
            "set iter_step on the outermost schedule so that both count the same",
            "units",
        )
    return True


def _inject_num_iters(given: dict[Any, Any], schema: Schema, place: Place, timeline: Timeline) -> None:
    """Add the run's `num_iters` to `given`. As in PaddleVideo, it replaces a written one only under `iter_step`."""
    if not schema.takes("num_iters"):
        return
    written = given.get("num_iters")
    num_iters = timeline.num_iters
    if not timeline.iter_step:
        if "num_iters" not in given and "num_iters" in schema.required:
            raise place.at("num_iters").error(
                "is supplied only to a schedule with iter_step: true; write that, or write num_iters"
            )
    elif num_iters is not None:
        if "num_iters" in given and values.with_numbers(written) != num_iters:
            place.at("num_iters").warn(
                f"{shown(written)} is replaced by the run's {num_iters}; remove this key", "no-effect"
            )
        given["num_iters"] = num_iters
    elif written is None and "num_iters" in schema.parameters:
        required_iters(num_iters, place, "this schedule")


def _argument(key: str, value: Any, schema: Schema, place: Place, inner: _Enclosure, timeline: Timeline) -> Any:
    if schema.check_for(key):
        return value  # Our own constructors check their arguments themselves.
    if key == "learning_rate" and isinstance(value, Mapping):
        return _build_node(inner, value, place, timeline)
    if key == "learning_rate" and isinstance(value, (str, int, float)):
        return values.rate(value, place)
    if not schema.takes_text(key):
        value = _without_units(key, value, place, timeline)
    return schema.checked(key, value, place)


def _without_units(key: str, value: Any, place: Place, timeline: Timeline) -> Any:
    """Convert durations to numbers for a user's class. Only the argument's name tells what it counts."""
    if isinstance(value, (list, tuple)):
        return [_without_units(key, item, place.at(index), timeline) for index, item in enumerate(value)]
    if not durations.has_unit(value):
        return value
    if _NOT_A_LENGTH.search(key):
        raise place.error(f"{shown(value)} is a duration, which this argument does not seem to take; write a number")
    measure = durations.EPOCHS if "epoch" in key.lower() else durations.TICKS
    amount = measure(value, place, timeline)
    return amount if isinstance(amount, int) else float(amount)
