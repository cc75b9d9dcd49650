"""PaddleOCR imports its builder by name, and steps the scheduler after each batch."""

from __future__ import annotations

import platform
from importlib import import_module
from typing import Any

from ...suites.paddleocr import batch_size_of
from .accumulation import once_an_update
from .guard import Takeovers
from .patching import config_around, replace_everywhere
from .range_test import ENDLESS, save_nothing
from .script_config import with_overrides
from .takeover import Host, Takeover, following, run_of


def take_over(takeovers: Takeovers, optimizers: Any) -> None:
    # Newer releases also expect a scheduler of the weight decay. Our one scheduler moves that too.
    expects_decay_scheduler = hasattr(optimizers, "CosineWeightDecayScheduler")

    def build_optimizer(config: Any, epochs: int, step_each_epoch: int, model: Any) -> tuple[Any, ...]:
        whole = config_around("Optimizer", config)
        log = import_module("ppocr.utils.logging").get_logger()
        run = run_of(step_each_epoch, epochs)
        # On Windows, the script leaves out the last batch of each epoch.
        skipped = int(platform.system() == "Windows")
        host = Host(run, batch_size_of(whole), log, "`Global.use_ema: true`", skipped_batches=skipped)
        takeover = Takeover(takeovers, with_overrides(whole, takeovers.overrides), host)
        optimizer = takeover.build(model)
        if takeovers.is_range_test:
            whole["Global"].update(epoch_num=ENDLESS, eval_batch_step=ENDLESS, save_model_dir=takeovers.scratch)
            whole["Global"].update(uniform_output_enabled=False)
        if expects_decay_scheduler:
            return optimizer, takeover.scheduler, None
        return optimizer, takeover.scheduler

    replace_everywhere(optimizers, "build_optimizer", build_optimizer)


def follow_resume(takeovers: Takeovers, checkpoints: Any) -> None:
    load_model = following(takeovers, checkpoints.load_model, lambda state: state.get("start_epoch", 1) - 1)
    replace_everywhere(checkpoints, "load_model", load_model)
    if takeovers.is_range_test and hasattr(checkpoints, "save_model"):
        replace_everywhere(checkpoints, "save_model", save_nothing)


def follow_average(takeovers: Takeovers, averages: Any) -> None:
    averages.ModelEMA.update = once_an_update(takeovers, averages.ModelEMA.update)
