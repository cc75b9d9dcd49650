"""PaddleSeg reads a property of its builder, and steps the optimizer's own scheduler after each batch."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import paddle

from ...config.errors import ConfigError
from ...config.timeline import Timeline, UnknownEpochLength
from ...distributed.ranks import summed
from ...paddle_internals.optimizers import scheduler_of
from ...schedules.adapters import has_plateau
from ...schedules.scheduler import Scheduler
from .script import replace_everywhere
from .takeover import Takeover, following


def take_over(builders: Any) -> None:
    optimizer = cached_property(partial(_build, builders.logger))
    optimizer.__set_name__(builders.SegBuilder, "optimizer")
    builders.SegBuilder.optimizer = optimizer
    builders.SegBuilder.lr_scheduler = property(lambda builder: scheduler_of(builder.optimizer))


def follow_resume(utils: Any) -> None:
    replace_everywhere(utils, "resume", following(utils.resume, lambda done: done or 0))


def _build(log: Any, builder: Any) -> Any:
    config = builder.config
    try:
        takeover = Takeover(
            config.dic, Timeline.given(max_steps=config.iters), config.batch_size, log, "option --use_ema"
        )
    except UnknownEpochLength as error:
        problem = "PaddleSeg has no epochs; give lengths in steps or %, and write `iter_step: true`"
        raise ConfigError(problem, error.key_path) from None
    if has_plateau(scheduler := takeover.scheduler):
        # PaddleSeg gives the loss only to an instance of Paddle's class.
        bases = (type(scheduler), paddle.optimizer.lr.ReduceOnPlateau)
        scheduler.__class__ = type(type(scheduler).__name__, bases, {"step": _step_with_loss})
    return takeover.build(builder.model, gets_metrics=True)


def _step_with_loss(scheduler: Scheduler, loss: Any) -> None:
    """Each rank has a loss of its own, and all must get one rate."""
    total, ranks = summed([loss.item(), 1])
    scheduler.observe(total / ranks)
    Scheduler.step(scheduler)
