"""`find_lr`, the learning rate range test."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import paddle
from tqdm import tqdm

from ..config import values
from ..config.errors import Place, shown
from ..distributed import ranks
from ..optim.traits import traits_of
from ..paddle_internals.optimizers import innermost, scheduler_of
from ..run import reducers
from ..run.accumulation import Accumulator
from ..schedules.scheduler import Scheduler
from .batches import endless_batches
from .restoring import restored_afterwards
from .result import RangeTest
from .sweep import Sweep


def find_lr(
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    loader: Iterable[Any],
    loss_fn: Callable[..., paddle.Tensor],
    *,
    start_lr: float = 1e-7,
    end_lr: float = 10.0,
    steps: int = 100,
    smoothing: float = 0.8,
    divergence: float = 4.0,
    scaler: paddle.amp.GradScaler | None = None,
    progress: bool = True,
    accumulate: int = 1,
) -> RangeTest:
    """Suggest a learning rate: train briefly while it rises exponentially, and watch the loss (Smith, 2017).

    Afterwards the model, the optimizer, the loader and the random state are as before. Call it on every rank.

    Args:
        model: The model. It is in training mode during the test.
        optimizer: Its optimizer.
        loader: A `DataLoader` or a list of batches. It is read again if it runs out.
        loss_fn: `loss_fn(model, batch)` gives the loss. One of Paddle's own losses, such as `CrossEntropyLoss()`, is
            given `model(*batch[:-1])` and `batch[-1]`.
        start_lr: The first learning rate.
        end_lr: The last learning rate.
        steps: The number of learning rates, with one update at each.
        smoothing: The weight of the past in the running mean of the loss.
        divergence: Stop when that mean is this many times its lowest and worse than at the start, or is not finite.
        scaler: A `GradScaler`. `loss_fn` does the `auto_cast`.
        progress: Whether rank 0 shows a progress bar.
        accumulate: The batches in one update, each with the same weight.

    Returns:
        An object with `lrs`, `losses`, `suggestion` and `plot(path=None)`. `suggestion` is the learning rate at which
        the loss has made half of its fall. It is None, with a warning, if the loss fell no more than its noise.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(1, 1)
        >>> optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        >>> batches = [(paddle.ones([4, 1]), paddle.full([4, 1], 5.0))]
        >>> result = paddle_lr.find_lr(model, optimizer, batches, paddle.nn.MSELoss(), progress=False)
        >>> 0.01 < result.suggestion < 0.1
        True
    """
    start_lr = values.positive(start_lr, Place(("start_lr",)))
    end_lr = values.positive(end_lr, Place(("end_lr",)))
    steps = values.whole(2)(steps, Place(("steps",)))
    smoothing = values.share(smoothing, Place(("smoothing",)))
    accumulate = values.whole(1)(accumulate, Place(("accumulate",)))
    if end_lr <= start_lr or smoothing == 1 or values.number(divergence, Place(("divergence",))) <= 1:
        raise ValueError("end_lr must be above start_lr, smoothing below 1, and divergence above 1")
    if not traits_of(type(innermost(optimizer))).follows_schedule:
        raise TypeError(
            f"{type(optimizer).__name__} reads its learning rate once, and cannot follow a rising one; "
            "choose another optimizer"
        )
    sweep = Sweep(start_lr, end_lr, steps, smoothing, divergence)
    scheduler = sweep.in_place_of(scheduler_of(optimizer))
    is_shown = progress and paddle.distributed.get_rank() == 0
    batches = endless_batches(loader)
    bar = tqdm(desc="find_lr", total=steps, leave=False, disable=not is_shown)
    with bar, restored_afterwards(model, optimizer, loss_fn, scheduler, scaler), closing(batches), ExitStack() as stack:
        accumulator = Accumulator([model], reducers.reducer_for(optimizer, [model]), scaler, accumulate)
        stack.enter_context(accumulator.active())
        losses = _losses(model, accumulator, batches, _on_batches(loss_fn), scheduler)
        while not sweep.is_over:
            rate = scheduler.last_lr
            sweep.add(next(losses))
            if sweep.losses:
                bar.set_postfix(lr=f"{rate:.1e}", loss=f"{sweep.losses[-1]:.4g}", refresh=False)
            bar.update()
    if not sweep.losses:
        raise ValueError(
            "the loss of the first batch is not finite, whatever the learning rate; check the data and loss_fn"
        )
    return _result(sweep)


def _on_batches(loss_fn: Callable[..., paddle.Tensor]) -> Callable[[Any, Any], paddle.Tensor]:
    """Return a function of a model and a batch. Paddle's own losses take an output and a label, so they are wrapped."""
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    modules = (getattr(source, "__module__", None) for source in (function, *type(function).__mro__))
    if {"paddle.nn.layer.loss", "paddle.nn.functional.loss"}.isdisjoint(modules):
        return loss_fn

    def loss_of(model: Any, batch: Any) -> paddle.Tensor:
        if not isinstance(batch, (list, tuple)) or len(batch) < 2:
            raise TypeError("Paddle's losses need batches of inputs and a label; pass a loss_fn(model, batch)")
        return loss_fn(model(*batch[:-1]), batch[-1])

    return loss_of


def _losses(
    model: Any, accumulator: Accumulator, batches: Iterator[Any], loss_of: Callable[..., Any], scheduler: Scheduler
) -> Iterator[float]:
    """Make one update after another, and yield the mean loss of each one's batches over all ranks."""

    def forward() -> paddle.Tensor:
        loss = loss_of(model, next(batches))
        if not paddle.is_tensor(loss) or math.prod(loss.shape) != 1:
            raise TypeError(f"loss_fn(model, batch) must give a tensor of one number, got {shown(loss)}")
        return loss

    while True:
        position = scheduler.last_epoch
        for _ in range(accumulator.size):
            accumulator.add(ranks.all_or_none(forward), count=1)
        loss = accumulator.update().loss
        scheduler.step(position + 1)  # Even after an update that was skipped.
        yield loss if loss is not None and math.isfinite(loss) else math.nan


def _result(sweep: Sweep) -> RangeTest:
    result = sweep.result()
    if result.suggestion is None:
        remedy = (
            "lower start_lr" if len(sweep.losses) < sweep.steps / 2 else "raise end_lr or steps, and check the loss"
        )
        warnings.warn(f"the loss did not fall, so there is no suggestion; {remedy}", stacklevel=3)
    elif len(sweep.losses) == sweep.steps and sweep.is_still_falling:
        warnings.warn(
            "the loss was still falling at end_lr, so a higher learning rate may be better; raise end_lr", stacklevel=3
        )
    return result
