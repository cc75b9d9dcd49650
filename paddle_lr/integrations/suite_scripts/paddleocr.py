"""PaddleOCR imports its builder by name, and steps the scheduler after each batch."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ...config.values import setting
from .script import config_around, replace_everywhere
from .takeover import Takeover, following, run_of


def take_over(optimizers: Any) -> None:
    # Newer releases also expect a scheduler of the weight decay. Our one scheduler moves that too.
    no_decay_scheduler = [None] * hasattr(optimizers, "CosineWeightDecayScheduler")

    def build_optimizer(config: Any, epochs: int, step_each_epoch: int, model: Any) -> tuple[Any, ...]:
        whole, log = config_around("Optimizer", config), import_module("ppocr.utils.logging").get_logger()
        batch_size = setting(whole, "Train.loader.batch_size_per_card")
        takeover = Takeover(whole, run_of(step_each_epoch, epochs), batch_size, log, "`Global.use_ema: true`")
        return takeover.build(model), takeover.scheduler, *no_decay_scheduler

    replace_everywhere(optimizers, "build_optimizer", build_optimizer)


def follow_resume(checkpoints: Any) -> None:
    load_model = following(checkpoints.load_model, lambda state: state.get("start_epoch", 1) - 1)
    replace_everywhere(checkpoints, "load_model", load_model)
