"""The warning for a shipped config that runs with its own learning rate, on a much smaller batch."""

from __future__ import annotations

import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..config.errors import ConfigError, Place
from ..config.loading import read_config
from ..config.placed import SECTION
from ..config.timeline import Timeline
from ..schedules import analysis
from ..schedules.scheduler import Scheduler
from ..suites.batching import batching_of
from ..suites.paddledetection import SUMMING_ARCHITECTURES
from ..suites.paddleocr import batch_size_of
from ..suites.plans import Plan
from ..suites.shipped import cards_for, shipped_files
from .section import checked_plan, schedule_of

_SMALLEST_SHARE = 1 / 4
_ANY_NUM_ITERS = 1000
_SCALE_LINEARLY = ("sgd", "momentum")


class Recipe(NamedTuple):
    """What a shipped config was made for. `batch_size` is the samples that one card puts into an update."""

    cards: int
    batch_size: int
    peak: float
    is_from_paddlex: bool = False


def recipe_in(path: str) -> Recipe | None:
    """Return the recipe of a shipped config, or of the one that this file includes, if that can be told."""
    with warnings.catch_warnings(), suppress(ConfigError):  # The suite may read what we cannot.
        warnings.simplefilter("ignore")  # They are given for the run's own config.
        read_config(path)
        for shipped in shipped_files(Path(path)):
            with suppress(ConfigError):  # A fragment, say.
                recipe = _recipe_of(shipped)
                if recipe:
                    return recipe
    return None


def _recipe_of(shipped: Path) -> Recipe | None:
    config = read_config(shipped)
    config.pop(SECTION, None)
    batching = batching_of(config)
    batch_size = batching.batch_size or batch_size_of(config) or config.get("batch_size")  # The last is PaddleSeg's.
    architecture = config.get("architecture")
    # Where the loss grows with the cards or the batch, the step already shrinks with them.
    cards = 1 if architecture == "YOLOv6" else cards_for(shipped, config)
    if not cards or not batch_size or architecture in SUMMING_ARCHITECTURES:
        return None
    scheduler = schedule_of(checked_plan(config, Timeline(_ANY_NUM_ITERS)), None)
    return Recipe(cards, batch_size * batching.accumulate, analysis.peak(scheduler.curve))


def warn_of_small_batch(recipe: Recipe, plan: Plan, scheduler: Scheduler, global_batch_size: int) -> None:
    made_for = recipe.cards * recipe.batch_size
    share = global_batch_size / made_for
    if share > _SMALLEST_SHARE or not plan.suite or plan.section.scale_lr:
        return
    if not math.isclose(analysis.peak(scheduler.curve), recipe.peak, rel_tol=0.01):  # The user has chosen another.
        return
    is_linear = str(plan.section.written.get("name")).lower() in _SCALE_LINEARLY
    rate = float(f"{recipe.peak * (share if is_linear else math.sqrt(share)):.2g}")
    key = "Global.update_freq" if plan.suite == "PaddleClas" and not recipe.is_from_paddlex else f"{SECTION}.accumulate"
    Place().warn(
        f"the suite's config is for a global batch of {made_for} ({recipe.cards} x {recipe.batch_size}), and this run "
        f"has {global_batch_size}. Unless you have already lowered its learning rate {recipe.peak:g}, lower it to "
        f"{rate:g}, or make one update of several batches with {key}",
        "small-batch",
        {(SECTION, "learning_rate"): rate},
    )
