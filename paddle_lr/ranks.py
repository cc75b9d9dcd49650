"""Agreement between the ranks of a distributed run."""

from __future__ import annotations

from typing import TypeVar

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
