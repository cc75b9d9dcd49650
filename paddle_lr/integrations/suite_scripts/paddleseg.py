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
from .guard import Takeovers
from .takeover import Takeover, following, replace_everywhere


def take_over(takeovers: Takeovers, builders: Any) -> None:
    optimizer = cached_property(partial(_build, takeovers, builders.logger))
    optimizer.__set_name__(builders.SegBuilder, "optimizer")
    builders.SegBuilder.optimizer = optimizer
    builders.SegBuilder.lr_scheduler = property(lambda builder: scheduler_of(builder.optimizer))


def follow_resume(takeovers: Takeovers, utils: Any) -> None:
    replace_everywhere(utils, "resume", following(takeovers, utils.resume, lambda done: done or 0))


def _build(takeovers: Takeovers, log: Any, builder: Any) -> Any:
    config = builder.config
    try:
        run = Timeline.given(max_steps=config.iters)
        takeover = Takeover(takeovers, config.dic, run, config.batch_size, log, "option --use_ema")
    except UnknownEpochLength as error:
        problem = "PaddleSeg has no epochs; give lengths in steps or %, and write `iter_step: true`"
        raise ConfigError(problem, error.key_path) from None
    scheduler = takeover.scheduler
    if has_plateau(scheduler):
        # PaddleSeg gives the loss only to an instance of Paddle's class.
        bases = (type(scheduler), paddle.optimizer.lr.ReduceOnPlateau)
        scheduler.__class__ = type(type(scheduler).__name__, bases, {"step": _step_with_loss})
    return takeover.build(builder.model, gets_metrics=True)


def _step_with_loss(scheduler: Scheduler, loss: Any) -> None:
    """Step with the mean loss of the ranks. Each has a loss of its own, and all must get one rate."""
    total, ranks = summed([loss.item(), 1])
    scheduler.observe(total / ranks)
    Scheduler.step(scheduler)
