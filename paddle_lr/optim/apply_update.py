"""`apply_update`, for a loop of one's own."""

from __future__ import annotations

import math
from typing import Any

import paddle

from ..config.errors import printable
from ..distributed import ranks
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.gradients import LARGEST_NORM, gradient_of, outside_auto_cast, squared_norm, trainable
from ..paddle_internals.optimizers import innermost, scheduler_of
from ..paddle_internals.scalers import has_skipped, has_turned_itself_off, printable_scale, scale_of
from ..paddle_internals.sharding import is_sharded, local_tensor
from .history import history_of, record_clear, record_update
from .settings.table import name_in, updated_by, updater_of

# A scaler never stops halving its scale. Below this, the gradients are NaN whatever the scale.
_SMALLEST_SCALE = 2**-10
# For a scale that cannot fall. One that can takes about this many skips to get there.
_MOST_SKIPS = 50


def apply_update(optimizer: paddle.optimizer.Optimizer, scaler: Any = None) -> bool:
    """Update the weights, clear the gradients and step the optimizer's scheduler. Call it after `backward()`.

    A scheduler from `build_lr` that counts epochs is not stepped: do that after each epoch.

    Args:
        optimizer: An optimizer, or a wrapper around it such as `LookAhead`.
        scaler: A `GradScaler`, if the loss was scaled.

    Returns:
        False if the scaler skipped the update. The scheduler then stays where it is.

    Raises:
        FloatingPointError: The scaler has lowered its scale far below 1, and a gradient is still not finite.
            If the scale is fixed or off, 50 skipped updates in a row raise it.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer, scheduler = paddle_lr.from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 0.5}}, model)
        >>> model.bias.sum().backward()
        >>> paddle_lr.apply_update(optimizer), model.bias.tolist(), scheduler.last_epoch
        (True, [-0.5, -0.5], 1)
    """
    if has_turned_itself_off(scaler) and not _are_gradients_finite(optimizer):
        is_applied = False
        record_update(innermost(optimizer), is_skipped=True)
    else:
        is_applied = step_optimizer(optimizer, scaler)
    is_hopeless = not is_applied and _is_hopeless(scaler, history_of(optimizer).skips_in_a_row)
    subject = first_not_finite(optimizer) if is_hopeless else None
    finish_update(optimizer, is_applied)
    if is_hopeless:
        raise FloatingPointError(
            f"{subject} has NaN or infinity, and the scaler cannot help; lower the learning rate, or check the data"
        )
    return is_applied


def _is_hopeless(scaler: Any, skips_in_a_row: int) -> bool:
    if scaler.is_enable() and scaler.is_use_dynamic_loss_scaling():
        return scale_of(scaler) < _SMALLEST_SCALE
    return skips_in_a_row >= _MOST_SKIPS


def step_optimizer(optimizer: Any, scaler: Any) -> bool:
    """Update the weights, and say whether the scaler has let that happen."""
    history = history_of(optimizer)
    attempts = history.attempts
    if scaler is None:
        optimizer.step()
    else:
        scaler.step(optimizer)
        with printable_scale(scaler):
            scaler.update()
    is_applied = not has_skipped(scaler)
    if history.attempts == attempts:  # The step has not passed through an updater, which would have recorded it.
        record_update(innermost(optimizer), not is_applied)
    return is_applied


def finish_update(optimizer: Any, is_applied: bool) -> None:
    """Clear the gradients, and step the scheduler if the update was applied."""
    clear_gradients(optimizer)
    history_of(optimizer).is_cleared_with_update = True
    scheduler = scheduler_of(innermost(optimizer))
    if is_applied and counts_updates(scheduler):
        scheduler.step()


def first_not_finite(optimizer: Any) -> str:
    """Name the first gradient with NaN or infinity, for a message."""
    for parameter in updated_by(optimizer):
        gradient = gradient_of(parameter)
        if gradient is not None and not squared_norm([local_tensor(gradient)]) < LARGEST_NORM**2:
            return f"the gradient of {printable(name_in(optimizer, parameter))}"
    return "the gradient"


def _are_gradients_finite(optimizer: Any) -> bool:
    """Say whether the gradients of all ranks are finite, so that all get the same answer."""
    gradients = (gradient_of(parameter) for parameter in updated_by(optimizer))
    with paddle.no_grad(), outside_auto_cast():
        squares = squared_norm(local_tensor(gradient) for gradient in gradients if gradient is not None)
    return math.isfinite(ranks.summed([squares])[0])


def clear_gradients(optimizer: Any) -> None:
    """Clear the gradients, and drop them if zeros would move a weight.

    Under LARS, Lion or Muon, an unused layer with a gradient of zeros would keep moving at the full rate.
    """
    owed_zeros = history_of(optimizer).owed_zeros
    if owed_zeros:
        owed_zeros.drop(trainable(parameters_of(optimizer)))
        record_clear(optimizer)
        return
    updater = updater_of(optimizer)
    # Under sharding, the gradients are parts of buffers, and an unused layer gets zeros anyway.
    if updater is None or updater.is_combined or not updater.first_member.drops_gradients or is_sharded(optimizer):
        optimizer.clear_grad()
        return
    optimizer.clear_grad(set_to_zero=False)
    updater.first_member.saw_clear()  # Clearing `main_grad` passes no hook.


def counts_updates(scheduler: Any) -> bool:
    """Say whether the scheduler steps after each update.

    One that was constructed by hand has no clock, and is taken to count updates, as by Paddle's own loops.
    """
    has_clock = getattr(scheduler, "num_iters", None) is not None
    return scheduler is not None and (not has_clock or getattr(scheduler, "iter_step", True))
