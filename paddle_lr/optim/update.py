"""`apply_update`, for a loop of one's own."""

from __future__ import annotations

from typing import Any

import paddle

from ..paddle_internals.optimizers import has_skipped, innermost, scheduler_of
from ..paddle_internals.sharding import is_sharded
from .combined import members_of
from .counting import Counting, count_update


def apply_update(optimizer: paddle.optimizer.Optimizer, scaler: Any = None) -> bool:
    """Update the weights, clear the gradients and step the optimizer's scheduler. Call it after `backward()`.

    A scheduler from `build_lr` that counts epochs is not stepped: do that after each epoch.

    Args:
        optimizer: An optimizer, or a wrapper around it such as `LookAhead`.
        scaler: A `GradScaler`, if the loss was scaled.

    Returns:
        False if the scaler skipped the update. The scheduler then stays where it is.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer, scheduler = paddle_lr.from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 0.5}}, model)
        >>> model.bias.sum().backward()
        >>> paddle_lr.apply_update(optimizer), model.bias.tolist(), scheduler.last_epoch
        (True, [-0.5, -0.5], 1)
    """
    inner = innermost(optimizer)
    if scaler is None:
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()
    clear_gradients(optimizer)
    is_skipped = has_skipped(scaler)
    if not isinstance(inner, Counting):
        count_update(inner, is_skipped)
    if not is_skipped and counts_updates(scheduler := scheduler_of(inner)):
        scheduler.step()
    return not is_skipped


def clear_gradients(optimizer: Any) -> None:
    """Under LARS, Lion or Muon, an unused layer with a gradient of zeros would go on moving at the full rate."""
    inner = innermost(optimizer)
    if is_sharded(optimizer):  # The gradients are parts of buffers, and an unused layer gets zeros anyway.
        optimizer.clear_grad()
        return
    if getattr(inner, "_drops_gradients", False):
        optimizer.clear_grad(set_to_zero=False)
        return
    optimizer.clear_grad()
    for member in members_of(inner).values():
        if getattr(member, "_drops_gradients", False):
            member.clear_grad(set_to_zero=False)


def counts_updates(scheduler: Any) -> bool:
    """One that was constructed by hand has no clock, and is taken to count updates, as by Paddle's own loops."""
    has_clock = getattr(scheduler, "num_iters", None) is not None
    return scheduler is not None and (not has_clock or getattr(scheduler, "iter_step", True))
