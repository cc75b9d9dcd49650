"""Telling which suite a config belongs to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..config.errors import Place, nearest
from ..config.placed import SECTION, PlacedDict, place_of
from . import trainer_arguments
from .overlay import is_overlay

TRAINER = "Trainer"
_TRAINER_MARKS = (
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "num_train_epochs",
    "per_device_train_batch_size",
    "ppt_learning_rate",
)
# Other tools' files have these too.
_MARKS_BESIDE_A_RATE = (
    *("warmup_ratio", "warmup_steps", "max_grad_norm", "gradient_accumulation_steps", "output_dir"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "model_name_or_path"),
)
# The top-level keys that hold a schedule and an optimizer, and the keys that set the run.
SECTIONS = (SECTION, "Optimizer", "LearningRate", "OptimizerBuilder", "lr_scheduler", "optimizer")
RUN_KEYS: Mapping[str | None, tuple[str, ...]] = {
    None: ("epochs", "max_steps"),
    "PaddleClas": ("Global.epochs", "Global.iter_per_epoch", "Global.update_freq"),
    "PaddleOCR": ("Global.epoch_num",),
    "PaddleDetection": ("epoch",),
    "PaddleSeg": ("iters",),
    TRAINER: tuple(trainer_arguments.DEFAULTS),
}
# These suites split a config over files. A whole one has a schedule and the length of its run.
_PARTS = {"PaddleDetection": ("LearningRate", "epoch"), "PaddleSeg": ("lr_scheduler", "iters")}


def suite_of(config: Mapping[str, Any]) -> str | None:
    """Return the suite's name.

    It is None for a section with a `name`, also PaddleVideo's, and for a file without the optimizer of a suite.
    """
    if SECTION in config:
        return _host_of_overlay(config) if is_overlay(config[SECTION]) else None
    if is_trainer_arguments(config):
        return TRAINER
    found = [suite for suite, (schedule, _) in _PARTS.items() if schedule in config] + _clas_or_ocr(config)
    if len(found) > 1:
        raise place_of(config, Place()).error(f"has the keys of both {' and '.join(found)}; remove those of one")
    # Without its schedule, a file is still known by the rest, so that the error is in its suite's words.
    for suite, (schedule, length) in _PARTS.items():
        if length in config and _has_section(config, schedule):
            found.append(suite)
    if found:
        return found[0]
    if "OptimizerBuilder" in config:
        return "PaddleDetection"
    return "PaddleSeg" if {"optimizer", "iters"} <= config.keys() else None


def _host_of_overlay(config: Mapping[str, Any]) -> str | None:
    others = config.copy() if isinstance(config, PlacedDict) else dict(config)
    del others[SECTION]
    suite = suite_of(others)
    # Beside a schedule alone, a user's own script may read keys such as `num_train_epochs`.
    if suite == TRAINER and "learning_rate" not in others and "learning_rate" in config[SECTION]:
        return suite if "lr_scheduler_type" in others else None
    return suite


def _clas_or_ocr(config: Mapping[str, Any]) -> list[str]:
    """Return which of PaddleClas and PaddleOCR the file fits. They share their sections' names."""
    optimizer = config.get("Optimizer")
    settings = config.get("Global")
    has_lr = isinstance(optimizer, Mapping) and isinstance(optimizer.get("lr"), Mapping)
    if not has_lr and not {"Optimizer", "Global"} <= config.keys():
        return []
    for keys, marks in ((config, ("Arch", "Architecture")), (settings, ("epochs", "epoch_num"))):
        if isinstance(keys, Mapping) and any(mark in keys for mark in marks):
            return [suite for suite, mark in zip(("PaddleClas", "PaddleOCR"), marks) if mark in keys]
    return ["PaddleClas"]


def _has_section(config: Mapping[str, Any], section: str) -> bool:
    """Return whether a mapping has this name, or a misspelling of it.

    Only mappings count, as other tools' files have a plain `learning_rate` beside an `epoch`.
    """
    return _has_roughly({key: value for key, value in config.items() if isinstance(value, Mapping)}, [section])


def _has_roughly(config: Mapping[str, Any], keys: Iterable[str]) -> bool:
    """Return whether all `keys` are there. A typo counts, so that it is reported."""
    return all(key in config or nearest(key, config, cutoff=0.85) for key in keys)


def is_whole(config: Mapping[str, Any]) -> bool:
    """Return whether it has an optimizer, and is not just a part that a suite's other files include."""
    if suite := suite_of(config):
        return _has_roughly(config, _PARTS.get(suite, ()))
    return SECTION in config or bool(misspelt_sections(config))


def misspelt_sections(config: Mapping[str, Any]) -> list[str]:
    near_misses = (key for key in config if nearest(key, [SECTION], cutoff=0.85))
    return [key for key in near_misses if isinstance(config[key], Mapping) and "learning_rate" in config[key]]


def is_trainer_arguments(config: Mapping[str, Any]) -> bool:
    """Return whether this is a Trainer's argument file, which is flat where the optimizer is concerned.

    A `name` shows a section that has lost its header.
    """
    is_nested = any(isinstance(config.get(key), (Mapping, list)) for key in (*SECTIONS, "learning_rate"))
    if is_nested or SECTION in config or "OptimizerBuilder" in config or misspelt_sections(config):
        return False
    has_rate = "learning_rate" in config and config.keys().isdisjoint(("name", *trainer_arguments.OTHER_TOOLS_KEYS))
    marks = (*_TRAINER_MARKS, *_MARKS_BESIDE_A_RATE) if has_rate else _TRAINER_MARKS
    return any(key in config for key in marks)
