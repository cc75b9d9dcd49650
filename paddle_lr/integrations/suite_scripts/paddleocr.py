"""PaddleOCR imports its builder by name, and steps the scheduler after each batch."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from ...suites.paddleocr import batch_size_of
from .guard import Takeovers
from .takeover import Takeover, config_around, following, replace_everywhere, run_of


def take_over(takeovers: Takeovers, optimizers: Any) -> None:
    # Newer releases also expect a scheduler of the weight decay. Our one scheduler moves that too.
    expects_decay_scheduler = hasattr(optimizers, "CosineWeightDecayScheduler")

    def build_optimizer(config: Any, epochs: int, step_each_epoch: int, model: Any) -> tuple[Any, ...]:
        whole = config_around("Optimizer", config)
        log = import_module("ppocr.utils.logging").get_logger()
        run = run_of(step_each_epoch, epochs)
        takeover = Takeover(takeovers, whole, run, batch_size_of(whole), log, "`Global.use_ema: true`")
        optimizer = takeover.build(model)
        if expects_decay_scheduler:
            return optimizer, takeover.scheduler, None
        return optimizer, takeover.scheduler

    replace_everywhere(optimizers, "build_optimizer", build_optimizer)


def follow_resume(takeovers: Takeovers, checkpoints: Any) -> None:
    load_model = following(takeovers, checkpoints.load_model, lambda state: state.get("start_epoch", 1) - 1)
    replace_everywhere(checkpoints, "load_model", load_model)
