"""Checking a run's arguments, and building its optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import paddle

from ..builders.optimizer import optimizer_of
from ..builders.section import checked_plan, reviewed_schedule_of, whole_section
from ..config import values
from ..config.errors import Place, shown
from ..config.section import accumulate_in
from ..config.timeline import Timeline, UnknownEpochLength
from ..data.base import BaseLoader
from ..data.indexed import IndexedLoader
from ..optim.settings.names import Model, bare, layers_of
from ..paddle_internals.fleet import data_rank_and_count
from ..schedules.plateau import follow_direction
from ..schedules.scheduler import Scheduler
from ..suites.plans import Plan
from .reducers import refuse_unsupported_parallelism


class Built(NamedTuple):
    plan: Plan
    num_iters: int | None
    accumulate: int
    optimizer: paddle.optimizer.Optimizer
    scheduler: Scheduler


def build(config: Mapping[str, Any], model: Model, loader: Any, accumulate: int | None) -> Built:
    if accumulate is None:
        accumulate = accumulate_in(config) or 1
    accumulate = values.whole(1)(accumulate, Place(("accumulate",)))
    if not isinstance(loader, BaseLoader):
        raise TypeError(f"loader must come from paddle_lr.create_dataloader; got {type(loader).__name__}")
    bare(model)  # This checks its type.
    refuse_unsupported_parallelism(layers_of(model))
    num_iters = math.ceil(len(loader) / accumulate) if isinstance(loader, IndexedLoader) else None
    try:
        plan = checked_plan(config, Timeline(num_iters))
        plan.section.require_accumulate(accumulate, "Run's argument `accumulate`")
        _, rank_count = data_rank_and_count()
        samples_per_update = loader.batch_sampler.batch_size * rank_count * accumulate
        scheduler = reviewed_schedule_of(plan, samples_per_update)
    except UnknownEpochLength as error:
        problem = "depends on the number of updates in an epoch, which a stream does not have; write max_steps"
        raise UnknownEpochLength(f"{problem}, and count in steps", error.key_path, error.file, error.line) from None
    section = whole_section(plan)
    optimizer = optimizer_of(section, scheduler, model)
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        raise section.place.at("name").error(
            "LBFGS computes the loss again within an update, which Run cannot do; write the loop with from_config"
        )
    return Built(plan, num_iters, accumulate, optimizer, scheduler)


def check_saving(output_dir: Any, save_every: Any, keep: Any, best: Any, *, is_stream: bool) -> None:
    if keep is not None:
        values.whole(1)(keep, Place(("keep",)))
    if output_dir == "":
        raise ValueError("output_dir is empty; name a folder, or pass None to save nothing")
    if output_dir is None and (save_every is not None or best is not None):
        raise ValueError("save_every and best need an output_dir")
    if output_dir is not None and is_stream and save_every is None:
        raise ValueError('a stream may never end an epoch, so its output_dir needs save_every, such as "500 steps"')


def follow_best(best: str | None, scheduler: Scheduler) -> None:
    if best and not follow_direction(scheduler.plateaus, maximize=best == "max"):
        raise ValueError(
            f'best="{best}" and ReduceOnPlateau follow the same metric in opposite directions; '
            "remove the `mode` of ReduceOnPlateau, or change best"
        )


def count_of(count: Any) -> float:
    number = count.item() if hasattr(count, "item") else count
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ValueError(f"count must be a number that is not negative, such as the batch's tokens; got {shown(count)}")
    return number
