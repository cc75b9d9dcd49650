"""PaddleSeg reads a property of its builder, and steps the optimizer's own scheduler after each batch."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cached_property, partial, partialmethod, wraps
from typing import Any

import paddle

from ...config.errors import ConfigError
from ...config.timeline import Timeline, UnknownEpochLength
from ...distributed.ranks import summed
from ...paddle_internals.optimizers import scheduler_of
from ...schedules.adapters import has_plateau
from ...schedules.scheduler import Scheduler
from .accumulation import once_an_update
from .guard import Takeovers
from .patching import replace_everywhere
from .range_test import ENDLESS
from .script_config import with_overrides
from .takeover import Host, Takeover, following


def take_over(takeovers: Takeovers, builders: Any) -> None:
    optimizer = cached_property(partial(_build, takeovers, builders.logger))
    optimizer.__set_name__(builders.SegBuilder, "optimizer")
    builders.SegBuilder.optimizer = optimizer
    builders.SegBuilder.lr_scheduler = property(lambda builder: scheduler_of(builder.optimizer))


def follow_resume(takeovers: Takeovers, utils: Any) -> None:
    replace_everywhere(utils, "resume", following(takeovers, utils.resume, lambda done: done or 0))


def follow_training(takeovers: Takeovers, training: Any) -> None:
    train = training.train

    @wraps(train)
    def train_in_windows(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(train).bind(*args, **kwargs)
        call.apply_defaults()
        if takeovers.is_range_test:
            call.arguments.update(iters=ENDLESS, save_interval=ENDLESS, save_dir=takeovers.scratch, use_vdl=False)
        for takeover in takeovers.built:
            if takeover.windows:
                takeover.windows.save_interval = call.arguments["save_interval"]
        return train(*call.args, **call.kwargs)

    replace_everywhere(training, "train", train_in_windows)
    move_average = once_an_update(takeovers, training.update_ema_model)

    def update_ema_model(average: Any, model: Any, step: int = 0, **options: Any) -> None:
        size = max((takeover.windows.size for takeover in takeovers.built if takeover.windows), default=1)
        move_average(average, model, step=math.ceil(step / size), **options)

    training.update_ema_model = update_ema_model


def _build(takeovers: Takeovers, log: Any, builder: Any) -> Any:
    config = builder.config
    try:
        host = Host(Timeline.given(max_steps=config.iters), config.batch_size, log, "option --use_ema")
        takeover = Takeover(takeovers, with_overrides(config.dic, takeovers.overrides), host)
    except UnknownEpochLength as error:
        problem = "PaddleSeg has no epochs; give lengths in steps or %"
        if "iter_step" in error.problem:
            problem += ", and write `iter_step: true`"
        raise ConfigError(problem, error.key_path) from None
    scheduler = takeover.scheduler
    if has_plateau(scheduler):
        # PaddleSeg gives the loss only to an instance of Paddle's class.
        bases = (type(scheduler), paddle.optimizer.lr.ReduceOnPlateau)
        scheduler.__class__ = type(
            type(scheduler).__name__, bases, {"step": partialmethod(_step_with_loss, type(scheduler).step)}
        )
    return takeover.build(builder.model, gets_metrics=True)


def _step_with_loss(scheduler: Scheduler, step: Callable[[Scheduler], None], loss: Any) -> None:
    """Step with the mean loss of the ranks. Each has a loss of its own, and all must get one rate."""
    total, ranks = summed([loss.item(), 1])
    scheduler.observe(total / ranks)
    step(scheduler)
