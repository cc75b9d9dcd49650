"""Checking a run's arguments, and building its optimizer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import paddle

from ..builders.optimizer import optimizer_of
from ..builders.section import checked_plan, reviewed_schedule_of, whole_section
from ..checkpoint.assembly import Parts
from ..checkpoint.folder import MANIFEST
from ..config import values
from ..config.errors import Place, shown
from ..config.section import accumulate_in
from ..config.timeline import Timeline, UnknownEpochLength
from ..data.base import BaseLoader
from ..data.indexed import IndexedLoader
from ..optim.average import EMA
from ..optim.averaged_weights import averages_any
from ..optim.settings.names import Model, bare, layers_of
from ..optim.settings.table import trained_by
from ..paddle_internals.fleet import data_rank_and_count
from ..schedules.plateau import follow_direction
from ..schedules.scheduler import Scheduler
from ..suites.plans import Plan
from .reducers import refuse_unsupported_parallelism


class Built(NamedTuple):
    plan: Plan
    num_iters: int | None
    accumulate: int
    global_batch_size: int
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
    return Built(plan, num_iters, accumulate, samples_per_update, optimizer, scheduler)


class Saving(NamedTuple):
    """The arguments of `Run` that say what is saved, and from where it starts."""

    output_dir: Any
    save_every: Any
    keep: Any
    keep_every: Any
    best: Any
    patience: Any
    resume_from: Any

    def check(self, *, is_stream: bool) -> None:
        for name in ("keep", "patience"):
            if getattr(self, name) is not None:
                values.whole(1)(getattr(self, name), Place((name,)))
        if self.output_dir == "":
            raise ValueError("output_dir is empty; name a folder, or pass None to save nothing")
        if self.patience is not None and self.best is None:
            raise ValueError('patience needs best="min" or best="max", to know which metric is better')
        if self.output_dir is None and (self.save_every, self.keep_every, self.best) != (None, None, None):
            raise ValueError("save_every, keep_every and best need an output_dir")
        if self.output_dir is not None and is_stream and self.save_every is None:
            raise ValueError('a stream may never end an epoch, so its output_dir needs save_every, such as "500 steps"')
        if self.resume_from is not None and self.output_dir is not None:
            source, target = (Path(path).expanduser().resolve() for path in (self.resume_from, self.output_dir))
            if target == source or (target == source.parent and (source / MANIFEST).exists()):
                raise ValueError(
                    "resume_from is in output_dir, where a run always continues from the newest checkpoint; "
                    "give the new run an output_dir of its own"
                )


def checked_best_mode(best: str | None, scheduler: Scheduler) -> str | None:
    """Check the argument `best`, and make any `ReduceOnPlateau` follow its direction."""
    mode = best and values.one_of(("min", "max"), best, Place(("best",)))
    if mode and not follow_direction(scheduler.plateaus, maximize=mode == "max"):
        raise ValueError(
            f'best="{mode}" and ReduceOnPlateau follow the same metric in opposite directions; '
            "remove the `mode` of ReduceOnPlateau, or change best"
        )
    return mode


def find_averager(optimizer: Any, state: Mapping[str, Any]) -> Any:
    """Return the optimizer or `EMA` whose averages `evaluating` uses. If none has any, return the optimizer."""
    emas = [value for value in state.values() if isinstance(value, EMA)]
    trained = trained_by(optimizer)
    for holder in (optimizer, *emas):
        if averages_any(holder, trained):
            return holder
    return optimizer


def check_ranks_agree(parts: Parts, built: Built, section: Mapping[str, Any], saving: Saving, **options: Any) -> None:
    settings = {f"the config's {key}": value for key, value in section["keys"].items()}
    lengths = {
        "the batches of an epoch": built.num_iters is None or len(parts.loader),
        "accumulate": built.accumulate,
        "the length of the run": section["length"],
    }
    problem = parts.disagreement(
        **settings, **lengths, patience=saving.patience, keep_every=saving.keep_every, **options
    )
    if problem:
        raise ValueError(problem)


def count_of(count: Any) -> float:
    number = count.item() if hasattr(count, "item") else count
    if not isinstance(number, (int, float)) or not 0 <= number < math.inf:
        raise ValueError(f"count must be a number that is not negative, such as the batch's tokens; got {shown(count)}")
    return number
