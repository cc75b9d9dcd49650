"""How long a fused update takes on this machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import paddle

from ..optim.rules.adamw import AdamW

_TENSORS = 200
_SHAPE = [128, 128]
_ROUNDS = 9
_STEPS = 5


def fused_beside_paddles() -> str:
    timers = [_timer(AdamW, fused=True), _timer(paddle.optimizer.AdamW)]
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    ours, paddles = map(statistics.median, zip(*rounds))
    return f"{ours / paddles:.2f} of Paddle's time, {1000 * ours:.2f} ms for {_TENSORS} tensors of 128 x 128"


def _timer(cls: type, **options: bool) -> Callable[[], float]:
    parameters = [paddle.create_parameter(_SHAPE, "float32") for _ in range(_TENSORS)]
    for parameter in parameters:
        parameter.grad = paddle.ones(_SHAPE)
    optimizer = cls(1e-3, parameters=parameters, **options)

    def seconds_of_a_step() -> float:
        start = time.perf_counter()
        for _ in range(_STEPS):
            optimizer.step()
        parameters[-1].numpy()  # This waits for the device.
        return (time.perf_counter() - start) / _STEPS

    return seconds_of_a_step
