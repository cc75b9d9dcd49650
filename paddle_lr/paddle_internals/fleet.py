"""How fleet has divided the ranks. Its accessor fails, in more than one way, before `fleet.init`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

from .gradients import gradient_of

AxisName = Literal["data", "sharding", "model", "pipe", "sep"]


class Axis(NamedTuple):
    rank: int = 0
    size: int = 1
    group: Any = None


def _topology() -> Any:
    return getattr(fleet.fleet, "_hcg", None)


def axis(name: AxisName) -> Axis:
    """Return this rank's place on one axis. `model` is tensor parallelism, and `sep` divides each sequence."""
    topology = _topology()
    if topology is None:
        return Axis()
    size = getattr(topology, f"get_{name}_parallel_world_size")()
    if size == 1:
        return Axis()
    rank = topology.get_stage_id() if name == "pipe" else getattr(topology, f"get_{name}_parallel_rank")()
    return Axis(rank, size, getattr(topology, f"get_{name}_parallel_group")())


def data_rank_and_count() -> tuple[int, int]:
    """Ranks that hold parts of one model, or of one sequence, read the same data. Those that shard do not."""
    topology = _topology()
    if topology is None:
        return dist.get_rank(), dist.get_world_size()
    # Context-parallel ranks are among those that shard.
    options = {"with_context_parallel": True} if getattr(topology, "_cp_degree", 1) > 1 else {}
    shard = topology.get_sharding_parallel_rank(**options)
    shards = topology.get_sharding_parallel_world_size(**options)
    return topology.get_data_parallel_rank() * shards + shard, topology.get_data_parallel_world_size() * shards


def model_degrees() -> list[int]:
    """Return how many ranks work on one batch, in each way."""
    return [axis("model").size, axis("pipe").size, axis("sep").size]


def leads_its_stage() -> bool:
    """Return True on one rank of each stage of a pipeline."""
    return not any(axis(name).rank for name in ("data", "sharding", "model", "sep"))


def sharding_option(name: str) -> bool:
    """Return an option such as `split_param`, or False without sharding."""
    if axis("sharding").size == 1:
        return False
    return bool(getattr(fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"], name))


def splits_the_model() -> bool:
    """Return whether a rank holds only a part of the weights, or of the optimizer's state."""
    return any(axis(name).size > 1 for name in ("model", "pipe", "sharding"))


def average_gradients(optimizer: Any) -> None:
    """Run the first half of the step of fleet's optimizer. With `WITHOUT_AVERAGING`, its step is the second."""
    parameters = list(optimizer._parameter_list)
    if sharding_option("split_param") and not _has_slice_gradients(optimizer, parameters):
        optimizer.reduce_gradients(parameters, _topology())  # Paddle 3.0 would fail to average no gradients.
    else:
        optimizer._hybrid_sync_grad(parameters)
    if sharding_option("split_param"):
        optimizer._assign_slice_grad()
        prepare_new_slices(tensor for tensor in optimizer._local_parameter_list if tensor._is_initialized())


def _has_slice_gradients(optimizer: Any, parameters: list[paddle.Tensor]) -> bool:
    return any(gradient_of(tensor) is not None for tensor in optimizer.filter_parameters(parameters, _topology()))


def prepare_new_slices(slices: Iterable[paddle.Tensor], parameters: Iterable[paddle.Tensor] = ()) -> None:
    """Do what fleet forgets for the first update under `split_param`. Call this once the slices have gradients.

    Fleet averages over the data-parallel ranks before it fills the slices, and does not copy a tied weight's mark.
    """
    new = [tensor for tensor in slices if not hasattr(tensor, "_is_prepared")]
    if not new:
        return
    marks = {parameter.name: getattr(parameter, "is_firstly_shared", True) for parameter in parameters}
    for tensor in new:
        tensor._is_prepared = True
        tensor.is_firstly_shared = marks.get(tensor.name, True)
    if axis("data").size * axis("sep").size > 1:
        fused_allreduce_gradients(new, _topology())


WITHOUT_AVERAGING = {"_hybrid_sync_grad": lambda _: None}


def is_tensor_parallel(parameter: paddle.Tensor) -> bool:
    return bool(getattr(parameter, "is_distributed", False)) and axis("model").size > 1


def is_tied_across_stages(parameter: paddle.Tensor) -> bool:
    return hasattr(parameter, "is_firstly_shared")


def is_expert(parameter: paddle.Tensor) -> bool:
    """`DataParallel` leaves such a parameter to its own rank."""
    return bool(getattr(parameter, "no_sync", False))
