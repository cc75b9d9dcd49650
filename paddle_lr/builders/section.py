"""From a whole config to a scheduler that is stepped per update, and its optimizer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Union

import paddle

from ..config import values
from ..config.arguments import require_key
from ..config.errors import ConfigError, Place
from ..config.loading import read_config
from ..config.timeline import Timeline
from ..schedules.scheduler import Scheduler
from ..suites.plans import Plan, plan_of
from ..suites.source import NoOptimizer
from .group_rates import section_schedule
from .optimizer import build_optimizer, check_section_keys

Config = Union[str, os.PathLike[str], Mapping[str, Any]]
_NUM_ITERS = Place(("num_iters",))


def schedule_from_config(
    config: Config, num_iters: int, *, epochs: float | Fraction | None = None, global_batch_size: int | None = None
) -> Scheduler:
    """Build the schedule of a config, ours or a suite's, given as a path or as a whole file's mapping.

    `num_iters` is the number of optimizer updates in an epoch. Step the result after every update: a schedule
    that counts epochs becomes a staircase. `epochs` defaults to the config's, and `scale_lr` needs `global_batch_size`.
    """
    plan = checked_plan(loaded(config), values.whole(1)(num_iters, _NUM_ITERS), epochs)
    scheduler = schedule_of(plan, global_batch_size)
    warn_of_refusal(plan)
    return scheduler


def from_config(
    config: Config,
    model: paddle.nn.Layer,
    num_iters: int,
    *,
    epochs: float | Fraction | None = None,
    global_batch_size: int | None = None,
) -> tuple[paddle.optimizer.Optimizer, Scheduler]:
    """Build the optimizer and the scheduler of a config. Call `scheduler.step()` after every `optimizer.step()`."""
    plan = checked_plan(loaded(config), values.whole(1)(num_iters, _NUM_ITERS), epochs)
    scheduler = schedule_of(plan, global_batch_size)
    return build_optimizer(whole_section(plan), scheduler, model), scheduler


def loaded(config: Config) -> Mapping[str, Any]:
    return read_config(config) if isinstance(config, (str, os.PathLike)) else values.mapping(config, Place(("config",)))


def checked_plan(config: Mapping[str, Any], num_iters: int | None, epochs: float | Fraction | None) -> Plan:
    plan = plan_of(config, num_iters, epochs)
    try:
        check_section_keys(plan.section, plan.place)
    except ConfigError as error:
        if plan.suite is None:
            raise
        plan = plan.without_optimizer(error)
    require_key(plan.section, "learning_rate", plan.place)
    return plan


def schedule_of(plan: Plan, global_batch_size: int | None) -> Scheduler:
    run = Timeline(plan.num_iters, plan.epochs)
    return section_schedule(plan.section, plan.place, run, global_batch_size)


def whole_section(plan: Plan) -> Mapping[str, Any]:
    if plan.refusal:
        raise plan.refusal
    return plan.section


def warn_of_refusal(plan: Plan) -> None:
    if plan.refusal and not isinstance(plan.refusal, NoOptimizer):
        warnings.warn(plan.refusal.as_warning("only the schedule is translated, and not the optimizer: "), stacklevel=3)
