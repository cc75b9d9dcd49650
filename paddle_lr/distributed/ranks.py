"""Agreement between the ranks of a distributed run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

_Value = TypeVar("_Value")


def are_connected() -> bool:
    return dist.get_world_size() > 1 and dist.is_initialized()


def from_every_rank(value: _Value) -> list[_Value]:
    """Wait for all ranks, and return each one's `value` in rank order. If they are not connected, return only ours."""
    if not are_connected():
        return [value]
    gathered: list[_Value] = []
    dist.all_gather_object(gathered, value)
    return gathered


def summed(numbers: Sequence[float]) -> list[float]:
    """Sum each number over all ranks, in one small collective."""
    return summed_array(np.array(numbers, "float64")).tolist() if are_connected() else list(numbers)


def summed_array(array: np.ndarray, group: Any = None) -> np.ndarray:
    totals = paddle.to_tensor(array)
    dist.all_reduce(totals, group=group)
    return totals.numpy()


def require_connection() -> None:
    if dist.get_world_size() > 1 and not are_connected():
        raise RuntimeError("call paddle.distributed.init_parallel_env() first, as the ranks must act together")


def all_or_none(work: Callable[[], _Value]) -> _Value:
    """Return the result of `work` on this rank. If it raises on any rank, raise on all, so that none keeps waiting."""
    try:
        result = work()
    except Exception as error:
        kinds = (FileNotFoundError, OSError, TypeError, ValueError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        from_every_rank((kind, f"rank {dist.get_rank()}: {error}"))
        raise
    no_failure: tuple[type[Exception], str] | None = None
    for failure in from_every_rank(no_failure):
        if failure:
            error_type, message = failure
            raise error_type(message)
    return result
