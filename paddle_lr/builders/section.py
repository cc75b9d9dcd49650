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
from ..config.placed import SECTION, place_of
from ..config.section import Section
from ..config.timeline import Timeline
from ..optim.settings.names import Model
from ..schedules.scheduler import Scheduler
from ..suites.dialects import TRAINER
from ..suites.hosted import replaced_keys
from ..suites.plans import Plan, plan_of
from ..suites.source import NoOptimizer
from .choices import check_section_keys, takes_betas, warn_of_misplaced_keys
from .optimizer import optimizer_of, refuse_accumulation
from .review import review_schedules
from .section_schedule import section_schedule

Config = Union[str, os.PathLike[str], Mapping[str, Any]]


def schedule_from_config(
    config: Config,
    num_iters: int | None = None,
    *,
    epochs: float | Fraction | None = None,
    max_steps: int | None = None,
    global_batch_size: int | None = None,
) -> Scheduler:
    """Build the scheduler of a config, without the optimizer. Step it after each update, also if it counts epochs.

    Args:
        config: The path of a file, a whole file's mapping, or the config object that a suite has made of it.
        num_iters: The number of updates in an epoch. It is needed only if something counts epochs.
        epochs: The length of the run, in place of the file's.
        max_steps: The length of the run in updates, in place of the file's.
        global_batch_size: The samples in one update over all ranks, for `scale_lr`.

    Example:
        >>> import paddle_lr
        >>> rate = {"name": "StepDecay", "learning_rate": 1, "step_size": "2 epochs", "gamma": 0.5}
        >>> scheduler = paddle_lr.schedule_from_config({"OPTIMIZER": {"learning_rate": rate}}, num_iters=100)
        >>> scheduler.lr_at(199), scheduler.lr_at(200)
        (1.0, 0.5)
    """
    plan = checked_plan(loaded(config), Timeline.given(num_iters, epochs, max_steps))
    scheduler = reviewed_schedule_of(plan, global_batch_size)
    warn_of_refusal(plan)
    return scheduler


def from_config(
    config: Config,
    model: Model,
    num_iters: int | None = None,
    *,
    epochs: float | Fraction | None = None,
    max_steps: int | None = None,
    global_batch_size: int | None = None,
) -> tuple[paddle.optimizer.Optimizer, Scheduler]:
    """Build the optimizer and the scheduler of a config. Call `scheduler.step()` after every `optimizer.step()`.

    Args:
        config: The path of a file, a whole file's mapping, or the config object that a suite has made of it.
        model: A layer, or a mapping or list of layers, whose keys or indices then start the parameters' names.
        num_iters: The number of updates in an epoch. It is needed only if something counts epochs.
        epochs: The length of the run, in place of the file's.
        max_steps: The length of the run in updates, in place of the file's.
        global_batch_size: The samples in one update over all ranks, for `scale_lr`.

    Example:
        >>> import paddle, paddle_lr
        >>> rate = {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": "10%"}
        >>> config = {"max_steps": 100, "OPTIMIZER": {"name": "AdamW", "learning_rate": rate}}
        >>> optimizer, scheduler = paddle_lr.from_config(config, paddle.nn.Linear(2, 2))
        >>> scheduler.lr_at(5)
        0.05
    """
    plan = checked_plan(loaded(config), Timeline.given(num_iters, epochs, max_steps))
    refuse_accumulation(plan.section)
    scheduler = reviewed_schedule_of(plan, global_batch_size)
    return optimizer_of(whole_section(plan), scheduler, model), scheduler


def loaded(config: Config) -> Mapping[str, Any]:
    if isinstance(config, (str, os.PathLike)):
        return read_config(config)
    if not isinstance(config, Mapping) and hasattr(config, "dic"):  # PaddleSeg's config object.
        config = vars(config)["dic"]
    return values.mapping(config, Place(("config",)))


def checked_plan(config: Mapping[str, Any], given: Timeline) -> Plan:
    plan = plan_of(config, given, takes_betas)
    try:
        check_section_keys(plan.section)
    except ConfigError as error:
        if plan.suite is None or (error.key_path.startswith(SECTION) and not plan.refusal):
            raise
        return plan.without_optimizer(plan.refusal or error)
    if SECTION in config and plan.suite != TRAINER:  # A trainer's own keys look like ours.
        warn_of_misplaced_keys(plan.section, config, place_of(config, Place()))
    if "learning_rate" not in plan.section.written and replaced_keys(config):
        raise plan.section.place.at("learning_rate").error(
            "this key is missing: a section with a `name` replaces the suite's schedule too. "
            "`paddle-lr convert` prints that schedule, for you to copy"
        )
    require_key(plan.section.written, "learning_rate", plan.section.place)
    return plan


def schedule_of(plan: Plan, global_batch_size: int | None) -> Scheduler:
    return section_schedule(plan.section, plan.timeline, global_batch_size)


def reviewed_schedule_of(plan: Plan, global_batch_size: int | None) -> Scheduler:
    """Build the scheduler of a run that is about to train, with the warnings that `paddle-lr check` gives."""
    scheduler = schedule_of(plan, global_batch_size)
    review_schedules(plan, scheduler)
    return scheduler


def whole_section(plan: Plan) -> Section:
    if plan.refusal:
        raise plan.refusal
    return plan.section


def warn_of_refusal(plan: Plan) -> None:
    if plan.refusal and not isinstance(plan.refusal, NoOptimizer):
        warnings.warn(plan.refusal.as_warning("only the schedule is translated, and not the optimizer: "), stacklevel=3)
