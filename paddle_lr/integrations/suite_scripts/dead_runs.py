"""A suite's script trains on for days with weights that are NaN, or with every update skipped. This ends it."""

from __future__ import annotations

from typing import Any

import paddle

from ...config.errors import printable
from ...optim.apply_update import first_not_finite
from ...optim.history import history_of
from ...optim.settings.table import name_in, trained_by
from ...paddle_internals.layers import has_memory
from ...paddle_internals.ops import cast
from .guard import DeadRun

# A look at the weights waits for the device.
_UPDATES_BETWEEN_LOOKS = 25
# By then a scaler has halved its scale at least 25 times.
_MOST_SKIPS = 50


def stop_if_dead(optimizer: Any) -> None:
    """Call this after each update, while the gradients are still there."""
    history = history_of(optimizer)
    remedy = "lower the learning rate, or check the data"
    if history.skips_in_a_row >= _MOST_SKIPS:
        raise DeadRun(
            f"the scaler has skipped {history.skips_in_a_row} updates in a row: "
            f"{first_not_finite(optimizer)} has NaN or infinity; {remedy}"
        )
    if history.attempts % _UPDATES_BETWEEN_LOOKS == 0:
        name = _first_with_nan(optimizer)
        if name is not None:
            raise DeadRun(f"{printable(name)} has become NaN, so the model cannot learn any more; {remedy}")


def _first_with_nan(optimizer: Any) -> str | None:
    parameters = list(filter(has_memory, trained_by(optimizer)))
    if not parameters:
        return None
    with paddle.no_grad():
        flags = [paddle.isnan(cast(parameter, "float32")).any().astype("int32") for parameter in parameters]
    has_nan = paddle.stack(flags).tolist()
    return name_in(optimizer, parameters[has_nan.index(1)]) if any(has_nan) else None
