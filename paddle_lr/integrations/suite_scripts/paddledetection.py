"""PaddleDetection and PaddleYOLO call two registered classes, and step the first one's result after each batch."""

from __future__ import annotations

import sys
from typing import Any

from ...config.values import setting
from ...paddle_internals.optimizers import snapshot_momentum
from ...paddle_internals.trainer import before_callbacks
from ...suites.paddledetection import SUMMING_ARCHITECTURES, YOLO_ARCHITECTURES
from .accumulation import once_an_update
from .guard import Takeovers
from .patching import replace_everywhere
from .range_test import ENDLESS
from .script_config import with_overrides
from .takeover import Host, Takeover, following, run_of


def take_over(takeovers: Takeovers, optimizers: Any) -> None:
    config = sys.modules["ppdet.core.workspace"].global_config
    log = sys.modules[optimizers.OptimizerBuilder.__module__].logger
    by_scheduler: dict[Any, Takeover] = {}

    def build_scheduler(_: Any, step_per_epoch: int) -> Any:
        run = run_of(step_per_epoch, config["epoch"])
        batch_size = setting(config, "TrainReader.batch_size")
        host = Host(
            run, batch_size, log, "`use_ema: true`", sums_batches=config.get("architecture") in SUMMING_ARCHITECTURES
        )
        takeover = Takeover(takeovers, with_overrides(config, takeovers.overrides), host)
        by_scheduler[takeover.scheduler] = takeover
        return takeover.scheduler

    def build_optimizer(_: Any, learning_rate: Any, model: Any) -> Any:
        takeover = by_scheduler[learning_rate]
        optimizer = takeover.build(model)
        if config.get("architecture") in YOLO_ARCHITECTURES:
            takeover.before_update = snapshot_momentum(optimizer)
        return optimizer

    optimizers.LearningRate.__call__ = build_scheduler
    optimizers.OptimizerBuilder.__call__ = build_optimizer
    for name in ("ModelEMA", "SimpleModelEMA"):
        average = getattr(sys.modules.get("ppdet.optimizer.ema"), name, None)
        if average:
            average.update = once_an_update(takeovers, average.update)


def follow_resume(takeovers: Takeovers, checkpoints: Any) -> None:
    replace_everywhere(checkpoints, "load_weight", following(takeovers, checkpoints.load_weight, int))


def follow_trainer(takeovers: Takeovers, trainers: Any) -> None:
    """A trainer has its own copy of the config. It makes the callbacks that save after it has built its optimizer."""

    def prepare_range_test(trainer: Any) -> None:
        trainer.cfg.update(epoch=ENDLESS, snapshot_epoch=ENDLESS, save_dir=takeovers.scratch, use_vdl=False)
        trainer.end_epoch = ENDLESS

    if takeovers.is_range_test:
        before_callbacks(trainers.Trainer, prepare_range_test)
