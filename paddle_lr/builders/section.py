"""From a whole config to a scheduler that is stepped per update, and its optimizer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Union

import paddle

from ..config import values
from ..config.arguments import require_key
from ..config.errors import Place
from ..config.loading import SECTION, load_config, place_of
from ..custom_lr._scheduler import Scheduler
from .group_rates import section_schedule
from .lr import run_of
from .optimizer import build_optimizer, check_section_keys

Config = Union[str, os.PathLike[str], Mapping[str, Any]]


def schedule_from_config(
    config: Config, num_iters: int, *, epochs: float | Fraction | None = None, global_batch_size: int | None = None
) -> Scheduler:
    """Build the schedule of a config, given as a path or as a whole file's mapping.

    `num_iters` is the number of optimizer updates in an epoch. Step the result after every update: a schedule
    that counts epochs becomes a staircase. `epochs` defaults to the config's, and `scale_lr` needs `global_batch_size`.
    """
    config = loaded(config)
    section, place = section_of(config)
    check_section_keys(section, place)
    require_key(section, "learning_rate", place)
    epochs_place = place_of(config, Place()).at("epochs") if epochs is None else Place(("epochs",))
    num_iters_place = place.at("learning_rate", "num_iters")
    run = run_of(num_iters, num_iters_place, config.get("epochs") if epochs is None else epochs, epochs_place)
    return section_schedule(section, place, run, global_batch_size)


def from_config(
    config: Config,
    model: paddle.nn.Layer,
    num_iters: int,
    *,
    epochs: float | Fraction | None = None,
    global_batch_size: int | None = None,
) -> tuple[paddle.optimizer.Optimizer, Scheduler]:
    """Build the optimizer and the scheduler of a config. Call `scheduler.step()` after every `optimizer.step()`."""
    config = loaded(config)
    scheduler = schedule_from_config(config, num_iters, epochs=epochs, global_batch_size=global_batch_size)
    return build_optimizer(config[SECTION], scheduler, model), scheduler


def loaded(config: Config) -> Mapping[str, Any]:
    return load_config(config) if isinstance(config, (str, os.PathLike)) else values.mapping(config, Place(("config",)))


def section_of(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Place]:
    root = place_of(config, Place())
    require_key(config, SECTION, root)
    place = place_of(config[SECTION], root.at(SECTION))
    return values.mapping(config[SECTION], place), place
