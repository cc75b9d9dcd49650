"""What a `GradScaler` knows, and where it goes wrong."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from .ops import flattened


def is_scaling(scaler: Any) -> bool:
    """Ask this each time: under bfloat16, a scaler turns itself off when it first scales a loss."""
    return scaler is not None and scaler.is_enable()


def has_turned_itself_off(scaler: Any) -> bool:
    """A scaler that was off from the start has no scale."""
    return scaler is not None and not scaler.is_enable() and getattr(scaler, "_scale", None) is not None


def scale_of(scaler: Any) -> float:
    return scaler._scale.item()


def scale_tensor_of(scaler: Any) -> paddle.Tensor:
    return scaler._scale


def has_skipped(scaler: Any) -> bool:
    """Return whether the last update was skipped. The scale does not tell: it falls only at every second overflow."""
    if not is_scaling(scaler):
        return False
    return bool(scaler._cache_found_inf if hasattr(scaler, "_cache_found_inf") else scaler._cache_founf_inf)


def report(scaler: Any, optimizer: Any, has_overflow: bool) -> None:
    """Tell the scaler that the gradients need no unscaling, and whether to skip. It then reads no device."""
    state = scaler._optimizer_states[id(optimizer)]
    state["state"] = type(state["state"]).UNSCALED
    scaler._found_inf = has_overflow


@contextmanager
def printable_scale(scaler: Any) -> Iterator[None]:
    """After an overflow the scaler prints `float(scale)`, which NumPy 2.4 allows only without dimensions."""
    if not is_scaling(scaler):
        yield
        return
    scaler._scale = scaler._scale.reshape([])
    try:
        yield
    finally:
        scaler._scale = flattened(scaler._scale)
