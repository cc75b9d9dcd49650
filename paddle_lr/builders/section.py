"""From a whole config to a scheduler that is stepped per update, and its optimizer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Union

import paddle

from ..config import values
from ..config.arguments import require_key
from ..config.errors import Place
from ..config.loading import SECTION, load_config, place_of
from ..custom_lr._adapters import PerUpdate
from ..custom_lr._scheduler import Scheduler
from .lr import build_schedule
from .optimizer import build_optimizer, check_section_keys

Config = Union[str, os.PathLike[str], Mapping[str, Any]]


def schedule_from_config(
    config: Config, num_iters: int, *, epochs: float | None = None, global_batch_size: int | None = None
) -> Scheduler:
    """Build the schedule of a config, given as a path or as a whole file's mapping.

    `num_iters` is the number of optimizer updates in an epoch. Step the result after every update: a schedule
    that counts epochs becomes a staircase.
    """
    config = _loaded(config)
    section, place = _section_of(config)
    if global_batch_size is not None:
        values.whole(1)(global_batch_size, Place(("global_batch_size",)))
    check_section_keys(section, place)
    require_key(section, "learning_rate", place)
    cfg = section["learning_rate"]
    scheduler = build_schedule(cfg, place_of(cfg, place.at("learning_rate")), num_iters, epochs)
    return scheduler if scheduler.iter_step else PerUpdate(scheduler, int(num_iters))


def from_config(
    config: Config,
    model: paddle.nn.Layer,
    num_iters: int,
    *,
    epochs: float | None = None,
    global_batch_size: int | None = None,
) -> tuple[paddle.optimizer.Optimizer, Scheduler]:
    """Build the optimizer and the scheduler of a config. Call `scheduler.step()` after every `optimizer.step()`."""
    config = _loaded(config)
    scheduler = schedule_from_config(config, num_iters, epochs=epochs, global_batch_size=global_batch_size)
    return build_optimizer(config[SECTION], scheduler, model), scheduler


def _loaded(config: Config) -> Mapping[str, Any]:
    return load_config(config) if isinstance(config, (str, os.PathLike)) else values.mapping(config, Place(("config",)))


def _section_of(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Place]:
    root = place_of(config, Place())
    require_key(config, SECTION, root)
    place = place_of(config[SECTION], root.at(SECTION))
    return values.mapping(config[SECTION], place), place
