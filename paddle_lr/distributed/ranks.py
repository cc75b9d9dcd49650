"""Agreement between the ranks of a distributed run."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist

_Value = TypeVar("_Value")


def are_connected() -> bool:
    return dist.get_world_size() > 1 and dist.is_initialized()


def from_every_rank(value: _Value) -> list[_Value]:
    """Each rank's `value`, in rank order. Waits for all ranks if they are connected; else just this one's."""
    if not are_connected():
        return [value]
    gathered: list[_Value] = []
    dist.all_gather_object(gathered, value)
    return gathered


def summed(numbers: Sequence[float]) -> list[float]:
    """Over all ranks, in one small collective."""
    return summed_array(np.array(numbers, "float64")).tolist() if are_connected() else list(numbers)


def summed_array(array: np.ndarray, group: Any = None) -> np.ndarray:
    dist.all_reduce(totals := paddle.to_tensor(array), group=group)
    return totals.numpy()


def mean(number: float) -> float:
    """Over all ranks. It is not finite if one of theirs is not."""
    everyone = from_every_rank(number)
    return statistics.fmean(everyone) if all(map(math.isfinite, everyone)) else sum(everyone)


def require_connection() -> None:
    if dist.get_world_size() > 1 and not are_connected():
        raise RuntimeError("call paddle.distributed.init_parallel_env() first, as the ranks must act together")


def all_or_none(work: Callable[[], _Value]) -> _Value:
    """The result of `work` on this rank. If it raises on any rank it raises on all, so that none is left waiting."""
    try:
        result = work()
    except Exception as error:
        kinds = (FileNotFoundError, OSError, TypeError, ValueError, Exception)
        kind = next(kind for kind in kinds if isinstance(error, kind))
        from_every_rank((RuntimeError if kind is Exception else kind, f"rank {dist.get_rank()}: {error}"))
        raise
    no_failure: tuple[type[Exception], str] | None = None
    for failure in from_every_rank(no_failure):
        if failure:
            raise failure[0](failure[1])
    return result
