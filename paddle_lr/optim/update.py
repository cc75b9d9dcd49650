"""`apply_update`, for a loop of one's own."""

from __future__ import annotations

from typing import Any

import paddle

from ..paddle_internals.optimizers import has_skipped, scheduler_of


def apply_update(optimizer: paddle.optimizer.Optimizer, scaler: Any = None) -> bool:
    """After `backward()`: update the weights, clear the gradients and step the optimizer's scheduler.

    If the `GradScaler` skips the update, the rate holds and the result is false. A scheduler from `build_lr` that
    counts epochs is left for the caller to step.
    """
    if scaler is None:
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()
    optimizer.clear_grad()
    if has_skipped(scaler):
        return False
    if counts_updates(scheduler := scheduler_of(optimizer)):
        scheduler.step()
    return True


def counts_updates(scheduler: Any) -> bool:
    """One that was constructed by hand has no clock, and is taken to count updates, as by Paddle's own loops."""
    has_clock = getattr(scheduler, "num_iters", None) is not None
    return scheduler is not None and (not has_clock or getattr(scheduler, "iter_step", True))
