"""How fleet has divided the ranks. Its accessor fails, in more than one way, before `fleet.init`."""

from __future__ import annotations

from typing import Any

import paddle.distributed as dist
from paddle.distributed import fleet


def _topology() -> Any:
    return getattr(fleet.fleet, "_hcg", None)


def data_rank_and_count() -> tuple[int, int]:
    """Ranks that hold parts of one model read the same data. Those that shard the optimizer do not."""
    if (topology := _topology()) is None:
        return dist.get_rank(), dist.get_world_size()
    shards = topology.get_sharding_parallel_world_size()
    rank = topology.get_data_parallel_rank() * shards + topology.get_sharding_parallel_rank()
    return rank, topology.get_data_parallel_world_size() * shards


def shards_the_optimizer() -> bool:
    return (topology := _topology()) is not None and topology.get_sharding_parallel_world_size() > 1


def splits_the_model() -> bool:
    """Whether a rank holds only a part of the weights, or of the optimizer's state."""
    if (topology := _topology()) is None:
        return False
    sizes = ("get_model_parallel_world_size", "get_pipe_parallel_world_size", "get_sharding_parallel_world_size")
    return any(getattr(topology, size)() > 1 for size in sizes)
