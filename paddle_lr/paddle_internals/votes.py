"""Agreement between the ranks that does not wait for the work that a GPU still has to do."""

from __future__ import annotations

from functools import cache
from typing import Any

import paddle
import paddle.distributed as dist

from ..distributed.ranks import are_connected
from .ops import fill_in_place


def highest(number: int) -> int:
    """Return the highest of the ranks' small numbers. All ranks must call this."""
    if not are_connected():
        return number
    ballot, stream = _ballot_and_stream(paddle.get_device())
    if stream is None:
        _vote(ballot, number)
        return int(ballot.item())
    with paddle.device.stream_guard(stream):
        _vote(ballot, number)
        on_host = ballot._copy_to(paddle.CPUPlace(), False)  # `item()` and a blocking copy wait for every stream.
    stream.synchronize()
    return int(on_host.item())


def _vote(ballot: paddle.Tensor, number: int) -> None:
    fill_in_place(ballot, int(number))
    dist.all_reduce(ballot, op=dist.ReduceOp.MAX)


@cache
def _ballot_and_stream(device: str) -> tuple[paddle.Tensor, Any]:
    """The ballot is kept: new memory might be some that the kernels on the main stream still use."""
    ballot = paddle.zeros([1], "int32")
    if not device.startswith("gpu"):
        return ballot, None
    paddle.device.synchronize()
    return ballot, paddle.device.Stream()
