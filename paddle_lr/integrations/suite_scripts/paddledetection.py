"""PaddleDetection and PaddleYOLO call two registered classes, and step the first one's result after each batch."""

from __future__ import annotations

import sys
from typing import Any

from ...config.values import setting
from ...paddle_internals.optimizers import hold_momentum
from ...suites.paddledetection import YOLO_ARCHITECTURES
from .guard import Takeovers
from .takeover import Takeover, following, replace_everywhere, run_of


def take_over(takeovers: Takeovers, optimizers: Any) -> None:
    config = sys.modules["ppdet.core.workspace"].global_config
    log = sys.modules[optimizers.OptimizerBuilder.__module__].logger
    by_scheduler: dict[Any, Takeover] = {}

    def build_scheduler(_: Any, step_per_epoch: int) -> Any:
        batch_size = setting(config, "TrainReader.batch_size")
        run = run_of(step_per_epoch, config["epoch"])
        takeover = Takeover(takeovers, config, run, batch_size, log, "`use_ema: true`")
        by_scheduler[takeover.scheduler] = takeover
        return takeover.scheduler

    def build_optimizer(_: Any, learning_rate: Any, model: Any) -> Any:
        optimizer = by_scheduler[learning_rate].build(model)
        if config.get("architecture") in YOLO_ARCHITECTURES:
            hold_momentum(optimizer)
        return optimizer

    optimizers.LearningRate.__call__ = build_scheduler
    optimizers.OptimizerBuilder.__call__ = build_optimizer


def follow_resume(takeovers: Takeovers, checkpoints: Any) -> None:
    replace_everywhere(checkpoints, "load_weight", following(takeovers, checkpoints.load_weight, int))
