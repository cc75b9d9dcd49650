"""The loss of a loop that is not ours. Only `paddle-lr find` may look at it this way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle


def on_backward(call: Callable[[paddle.Tensor], None]) -> None:
    """From now on, give `call` each loss whose `backward` is called, as it was before a `GradScaler` scaled it."""
    backward = paddle.Tensor.backward
    scale = paddle.amp.GradScaler.scale
    unscaled: dict[int, paddle.Tensor] = {}

    @functools.wraps(scale)
    def noted_scale(scaler: Any, var: paddle.Tensor) -> paddle.Tensor:
        scaled = scale(scaler, var)
        unscaled[id(scaled)] = var.detach()
        return scaled

    @functools.wraps(backward)
    def noted_backward(loss: paddle.Tensor, *args: Any, **kwargs: Any) -> None:
        call(unscaled.get(id(loss), loss).detach())
        unscaled.clear()
        backward(loss, *args, **kwargs)

    paddle.amp.GradScaler.scale = noted_scale
    paddle.Tensor.backward = noted_backward
