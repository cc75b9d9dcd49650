"""Checking a run's arguments, and building its optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..builders.optimizer import optimizer_of
from ..builders.section import checked_plan, schedule_of, whole_section
from ..config import values
from ..config.errors import Place, shown
from ..config.timeline import Timeline, UnknownEpochLength
from ..data.base import BaseLoader
from ..data.indexed import IndexedLoader
from ..optim.names import Model, layers_of, named_parameters
from ..paddle_internals.fleet import data_rank_and_count
from ..schedules.scheduler import Scheduler
from ..suites.plans import Plan
from .across_ranks import refuse_other_modes


class Built(NamedTuple):
    plan: Plan
    num_iters: int | None
    optimizer: paddle.optimizer.Optimizer
    scheduler: Scheduler


def build(config: Mapping[str, Any], model: Model, loader: Any, accumulate: int) -> Built:
    if not isinstance(loader, BaseLoader):
        raise TypeError(f"loader must come from paddle_lr.create_dataloader; got {type(loader).__name__}")
    named = named_parameters(model)
    refuse_other_modes(layers_of(model))
    num_iters = math.ceil(len(loader) / accumulate) if isinstance(loader, IndexedLoader) else None
    try:
        plan = checked_plan(config, Timeline(num_iters))
        scheduler = schedule_of(plan, loader.batch_sampler.batch_size * data_rank_and_count()[1] * accumulate)
    except UnknownEpochLength as error:
        problem = "depends on the number of updates in an epoch, which a stream does not have; write max_steps"
        raise UnknownEpochLength(f"{problem}, and count in steps", error.key_path, error.file, error.line) from None
    section = whole_section(plan)
    has_16_bits = any(own.dtype in (paddle.float16, paddle.bfloat16) for own in named.values() if not own.stop_gradient)
    optimizer = optimizer_of(section, scheduler, model, has_16_bits and "multi_precision" not in section.written)
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        raise section.place.at("name").error(
            "LBFGS computes the loss again within an update, which Run cannot do; write the loop with from_config"
        )
    return Built(plan, num_iters, optimizer, scheduler)


def check_saving(output_dir: Any, save_every: Any, keep: Any, best: Any, *, is_stream: bool) -> None:
    if keep is not None:
        values.whole(1)(keep, Place(("keep",)))
    if output_dir is None and (save_every is not None or best is not None):
        raise ValueError("save_every and best need an output_dir")
    if output_dir is not None and is_stream and save_every is None:
        raise ValueError('a stream may never end an epoch, so its output_dir needs save_every, such as "500 steps"')


def check_direction(best: str | None, scheduler: Scheduler) -> None:
    if best and any(own.plateau.maximize != (best == "max") for own in scheduler._plateaus):
        raise ValueError(
            f'best="{best}" and ReduceOnPlateau follow the same metric in opposite directions; '
            f"write `mode: {best}` for ReduceOnPlateau, or change best"
        )


def check_scaler(scaler: Any) -> None:
    if scaler is None or not scaler.is_enable() or not scaler.is_use_dynamic_loss_scaling():
        return
    try:
        float(paddle.ones([1]))
    except TypeError:
        raise ValueError(
            f"Paddle's GradScaler would fail at its first overflow with NumPy {np.__version__}; "
            'run `pip install "numpy<2.3"`, or use bfloat16, which needs no scaler'
        ) from None


def count_of(count: Any) -> float:
    number = count.item() if hasattr(count, "item") else count
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ValueError(f"count must be a number that is not negative, such as the batch's tokens; got {shown(count)}")
    return number
