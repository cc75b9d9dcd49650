"""From the command's arguments to configs and their schedules."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..builders.review import review_schedules
from ..builders.section import checked_plan, schedule_of, warn_of_refusal
from ..config.errors import Place
from ..config.loading import read_config
from ..config.placed import place_of
from ..config.section import Section
from ..config.settings import DEFAULT, SettingName
from ..config.timeline import Timeline, UnknownEpochLength
from ..schedules import analysis
from ..schedules.adapters import has_plateau
from ..schedules.curves import Curve
from ..schedules.scheduler import Scheduler
from ..schedules.section_scheduler import applied_curves, setting_curves
from ..suites.batching import batching_of
from ..suites.overrides import overridden
from ..suites.plans import Plan, one_by_one
from .output import UsageError, reported

_MOST_UPDATES = 10**15
# A class from another package is stepped through the whole run.
MOST_REPLAYED = 10**7
_GIVE_ITERS = "give --iters-per-epoch, or --samples"


def require_files(paths: Sequence[str], *, or_folders: bool = False) -> None:
    for path in paths:
        if not os.path.exists(path):
            raise UsageError(f"there is no file {path}")
        if os.path.isdir(path) and not or_folders:
            raise UsageError(f"{path} is a folder; name a file in it")


def chosen(file: str, args: Namespace) -> list[tuple[str, Mapping[str, Any]]]:
    """Return a config for each of the file's optimizers, or for the one asked for. Of several, each has a label."""
    configs = one_by_one(overridden(read_config(file), args.overrides))
    if args.optimizer and args.optimizer > len(configs):
        raise UsageError(f"--optimizer is {args.optimizer}, but {file} has {len(configs)}")
    if args.optimizer or len(configs) == 1:
        return [("", configs[(args.optimizer or 1) - 1])]
    return [(f"optimizer {number}", config) for number, config in enumerate(configs, 1)]


def with_epoch_length(args: Namespace, config: Mapping[str, Any]) -> Namespace:
    """Return the options with what `--samples` means for this config. Its own batch size is for one card."""
    if not args.samples:
        return args
    root = place_of(config, Place())
    batching = batching_of(config)
    batch_size = args.global_batch_size or (batching.batch_size or 0) * batching.accumulate
    if not batch_size:
        raise root.error("the file does not tell the size of its batches; give --global-batch-size with --samples")
    updates = batching.updates_in(args.samples, batch_size)
    if not updates:
        raise root.error(f"{args.samples:,} samples do not fill one batch, so there is no update; lower the batch size")
    return Namespace(**{**vars(args), "iters_per_epoch": updates, "global_batch_size": batch_size})


def given_run(args: Namespace) -> Timeline:
    return Timeline.given(args.iters_per_epoch, args.epochs, args.max_steps)


def updates_in(plan: Plan) -> int:
    count = plan.timeline.whole_updates
    if count > _MOST_UPDATES:
        raise plan.section.place.error(f"the run has more than {_MOST_UPDATES:.0e} updates; check its length")
    return count


class Preview(NamedTuple):
    """A schedule over a run of so many `updates`. A run without epochs counts as one."""

    label: str
    section: Section
    scheduler: Scheduler
    num_iters: int
    updates: int
    has_epochs: bool

    @classmethod
    def of(cls, label: str, plan: Plan, scheduler: Scheduler) -> Preview:
        num_iters = plan.timeline.num_iters
        count = updates_in(plan)
        return cls(label, plan.section, scheduler, num_iters or count, count, num_iters is not None)

    @property
    def curves(self) -> Mapping[str, Curve]:
        """The learning rates, by group."""
        return applied_curves(self.scheduler)

    @property
    def settings(self) -> Mapping[SettingName, Curve]:
        return setting_curves(self.scheduler)

    @property
    def first(self) -> int:
        """The curves' step at the first update."""
        return self.scheduler.last_epoch

    @property
    def has_plateau(self) -> bool:
        return has_plateau(self.scheduler)

    def sampled(self, curve: Curve, points: int) -> tuple[list[int], list[float]]:
        """Return a sample of the updates, counted from 0, and their rates."""
        steps = analysis.sample_steps(curve, self.first, self.updates, points)
        return [step - self.first for step in steps], list(map(curve.at, steps))


def setting_label(name: SettingName) -> str:
    return name.key if name.owner == DEFAULT else f"{name.owner}.{name.key}"


def previews(file: str, args: Namespace) -> list[Preview]:
    found = []
    with reported(file):
        for label, config in chosen(file, args):
            try:
                options = with_epoch_length(args, config)
                plan = _whole_plan(config, options)
                scheduler = schedule_of(plan, options.global_batch_size)
            except UnknownEpochLength:
                raise UsageError(_GIVE_ITERS) from None
            warn_of_refusal(plan)
            found.append(Preview.of(label, plan, scheduler))
            review_schedules(plan, scheduler, MOST_REPLAYED)
    return found


def _whole_plan(config: Mapping[str, Any], args: Namespace) -> Plan:
    plan = checked_plan(config, given_run(args))
    if not plan.timeline.has_length:
        raise UsageError("the file has no `epochs` or `max_steps`; give --epochs or --max-steps")
    if plan.timeline.updates is None:
        raise UsageError(_GIVE_ITERS)
    if plan.section.scale_lr and not args.global_batch_size:
        raise UsageError("the file has scale_lr; give --global-batch-size")
    return plan
