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
    """Wait for all ranks, and return each one's `value` in rank order. If they are not connected, return only ours.

    This pads each value to the longest in the device's memory. For one with arrays, use `arrays.gathered`.
    """
    if not are_connected():
        return [value]
    gathered: list[_Value] = []
    dist.all_gather_object(gathered, value)
    return gathered


def summed(numbers: Sequence[float]) -> list[float]:
    """Sum each number over all ranks, in one small collective."""
    return summed_array(np.array(numbers, "float64")).tolist() if are_connected() else list(numbers)


def summed_array(array: np.ndarray, group: Any = None) -> np.ndarray:
    """Sum a small float64 array over the ranks. The host adds, as most custom devices' collectives have no float64."""
    words = gathered_words(array.reshape(-1).view(np.int32), group)
    return words.view(np.float64).sum(axis=0).reshape(array.shape)


def gathered_words(words: np.ndarray, group: Any = None) -> np.ndarray:
    """Return a row for each rank, with its vector of int32. All have the same length."""
    rows: list[paddle.Tensor] = []
    dist.all_gather(rows, paddle.to_tensor(words), group)
    return paddle.stack(rows).numpy()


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
