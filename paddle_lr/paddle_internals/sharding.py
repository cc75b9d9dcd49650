"""Where each parallel mode keeps a rank's part of a parameter, and which part that rank's optimizer updates."""

from __future__ import annotations

import gc
import math
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import paddle
import paddle.distributed as dist
from paddle.base.framework import EagerParamBase
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizer,
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import GroupShardedOptimizerStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3

from ..distributed.parts import Part
from ..distributed.ranks import are_connected
from . import fleet
from .accumulators import parameters_of
from .dtypes import as_array
from .ops import fill_from, filled
from .wrappers import model_wrappers, optimizer_wrappers

_SLICE_PREFIX = "slice@"
_MOST_PADDING = 2048  # Elements, on any device.
_UNWRAPPED = (
    "the ranks shard the optimizer, but this is not its wrapper; "
    "pass what fleet.distributed_optimizer or group_sharded_parallel returned"
)


class LocalShard(NamedTuple):
    """`tensor` starts with the elements of `part`; any rest is padding. Without a part, it is this rank's alone."""

    tensor: paddle.Tensor
    part: Part | None

    @property
    def whole_shape(self) -> list[int]:
        return list(self.tensor.shape if self.part is None else self.part.shape)

    @property
    def is_whole(self) -> bool:
        return self.part is None or self.part.is_whole


def slice_name(generated_name: str) -> str:
    return _SLICE_PREFIX + generated_name


def parameter_name(generated_name: str) -> str:
    """Paddle names a slice after its parameter."""
    return generated_name.removeprefix(_SLICE_PREFIX)


def local_tensor(tensor: paddle.Tensor) -> paddle.Tensor:
    """Return what this rank has of the tensor, as a plain tensor."""
    if tensor.is_dist():
        return tensor._local_value()
    storage = getattr(tensor, "fw_storage", None)
    return tensor if storage is None else storage


def are_plain(tensors: Sequence[paddle.Tensor]) -> bool:
    """Say whether each is its own `local_tensor`, more quickly than by asking for each."""
    return not any(map(paddle.Tensor.is_dist, tensors)) and not any(map(hasattr, tensors, repeat("fw_storage")))


def has_temporary_slices(parameter: paddle.Tensor) -> bool:
    """Stage 3 makes a new slice for each update."""
    return hasattr(parameter, "fw_storage")


def may_be_sliced(parameter: paddle.Tensor) -> bool:
    return has_temporary_slices(parameter) or fleet.sharding_option("split_param")


def group_of_slices(slices: Iterable[tuple[paddle.Tensor, paddle.Tensor]]) -> Any:
    """Return the ranks among which the slices of these (parameter, slice) pairs are divided. None stands for all."""
    _, size, group = fleet.axis("sharding")
    count = size if group else dist.get_world_size()
    for parameter, local_slice in slices:
        if not hasattr(parameter, "fw_storage"):
            continue
        padding = local_slice.shape[0] * count - parameter._numel()
        if not 0 <= padding < _MOST_PADDING + count:
            raise ValueError(
                f"the norm of the whole {parameter.name} is needed, but its slices are in an unknown group of ranks; "
                "give group_sharded_parallel all ranks, or fleet's sharding group"
            )
    return group


def start_of_slice(parameter: paddle.Tensor, local_slice: paddle.Tensor) -> int:
    """Return the index in the flat parameter of the first element of this rank's slice. That may be all of it."""
    if local_slice is parameter:
        return 0
    if has_temporary_slices(parameter):
        return dist.get_rank(group_of_slices([(parameter, local_slice)])) * local_slice.shape[0]
    return (local_slice.data_ptr() - parameter.data_ptr()) // parameter.element_size()  # Both are views of one buffer.


def box_of(tensor: paddle.Tensor) -> Part:
    """Return this rank's box of a distributed tensor, a tensor-parallel one, or a whole one."""
    shape = list(tensor.shape)
    corner = [0] * len(shape)
    size = list(shape)
    if tensor.is_dist():
        mesh = tensor.process_mesh
        is_partial = any(placement.is_partial() for placement in tensor.placements)
        if dist.get_rank() not in mesh.process_ids or is_partial:
            raise ValueError(f"{tensor.name} is partial, or its mesh lacks some ranks; that is not supported")
        position = mesh.process_ids.index(dist.get_rank())
        for index, placement in enumerate(tensor.placements):
            if placement.is_shard():
                along = placement.get_dim()
                rank = position // math.prod(mesh.shape[index + 1 :]) % mesh.shape[index]
                step = -(-size[along] // mesh.shape[index])
                corner[along] += rank * step
                size[along] = max(0, min(step, size[along] - rank * step))
    elif fleet.is_tensor_parallel(tensor):
        along = getattr(tensor, "split_axis", None)
        if along is None:
            raise ValueError(f"{tensor.name} is tensor-parallel, but does not say along which axis; set its split_axis")
        rank, count, _ = fleet.axis("model")
        shape[along] = count * size[along]
        corner[along] = rank * size[along]
    return Part.box(shape, corner, size)


def fill(tensor: paddle.Tensor, value: Any) -> None:
    """Fill a tensor from a value of its shape. A value that has `elements` gives only those before the padding."""
    if tensor.is_dist() and paddle.is_tensor(value) and value.is_dist():
        value = placed_like(value, tensor.placements)
    elif tensor.is_dist():
        box = box_of(tensor)
        value = value[tuple(slice(first, first + size) for first, size in zip(box.corner, box.size))]
    fill_from(local_tensor(tensor), value.elements() if hasattr(value, "elements") else as_array(value))


def placed_like(tensor: paddle.Tensor, placements: Any) -> paddle.Tensor:
    """Return this rank's part of a distributed tensor under these placements. An update briefly leaves others."""
    if not tensor.is_dist():
        return tensor
    if tensor.placements == placements:
        return tensor._local_value()
    return dist.reshard(tensor.detach(), tensor.process_mesh, placements)._local_value()


class Sharding:
    """This describes an optimizer that updates all that its rank holds. Each way to shard has a subclass."""

    is_sharded = False

    def __init__(self, wrapper: Any = None) -> None:
        self._wrapper = wrapper

    def local_shard(self, tensor: paddle.Tensor) -> LocalShard:
        """Return this rank's shard of any tensor of the model."""
        is_rank_local = (
            getattr(tensor, "is_distributed", False) and not fleet.is_tensor_parallel(tensor) and not tensor.is_dist()
        )
        if are_connected() and (is_rank_local or (fleet.is_expert(tensor) and not tensor.stop_gradient)):
            if self.is_sharded:
                raise ValueError(f"{tensor.name} differs between the ranks, which is not supported under sharding")
            return LocalShard(tensor, None)
        if not self.is_sharded and getattr(tensor, "fw_storage", None) is not None:
            raise ValueError("the ranks shard the model; pass what group_sharded_parallel returned")
        return LocalShard(local_tensor(tensor), box_of(tensor))

    def updated(self, parameter: paddle.Tensor) -> LocalShard | None:
        """Return the tensor that the optimizer is given for the parameter, or None if that is left to other ranks."""
        return self.local_shard(parameter)._replace(tensor=parameter)

    def local_weight(self, parameter: paddle.Tensor) -> LocalShard | None:
        """Return the part of the parameter's values that this rank answers for."""
        return self.local_shard(parameter)

    def broadcast(self, parameters: Collection[paddle.Tensor]) -> None:
        """Give each rank's own weights, at least of these, to the others. All ranks must call this."""

    def put_back(self, tensor: paddle.Tensor, array: Any) -> None:
        """`array` is an earlier value of `local_tensor(tensor)`. All ranks must call this."""
        fill_from(local_tensor(tensor), array)


class _WholeTensors(Sharding):
    """In fleet's V1, and at the levels `os` and `os_g`, each parameter belongs to one rank."""

    is_sharded = True

    def updated(self, parameter: paddle.Tensor) -> LocalShard | None:
        wrapper = self._wrapper
        if isinstance(wrapper, DygraphShardingOptimizer):
            owners = wrapper._param2rank
            rank = wrapper._sharding_rank
        else:
            owners = wrapper.param2rank
            rank = wrapper._rank
        return self.local_shard(parameter) if owners.get(parameter.name, rank) == rank else None

    local_weight = updated

    def broadcast(self, parameters: Collection[paddle.Tensor]) -> None:
        if isinstance(self._wrapper, GroupShardedOptimizerStage2):
            return self._wrapper._broadcast_params()
        group = fleet.axis("sharding").group
        for rank, owned in self._wrapper._rank2params.items():  # Its own method leaves out some.
            for parameter in owned:
                if parameter in parameters:
                    dist.broadcast(parameter, group.ranks[rank], group)


class _Buffers(Sharding):
    """In fleet's V2, the parameters lie in flat buffers, which the ranks divide evenly."""

    is_sharded = True

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        if not wrapper._comm_buffer_list:
            raise ValueError("with sharding_comm_overlap, fleet does not say before the first update who owns what")
        self._views: dict[str, Any] = {}
        for buffer in wrapper._comm_buffer_list:
            self._views.update(buffer._sharding_param_grad_view)

    def updated(self, parameter: paddle.Tensor) -> LocalShard | None:
        view = self._views.get(parameter.name)
        if view is None:
            return self.local_shard(parameter)
        box = self.local_shard(parameter).part
        start = view._param_begin - view._index
        stop = view._param_end - view._index
        if start >= stop:
            return None
        local_slice = self._wrapper._slice_params[parameter.name]
        view.fill_slice_param(local_slice)
        return LocalShard(local_slice, box and box.sliced(start, stop))

    local_weight = updated

    def broadcast(self, parameters: Collection[paddle.Tensor]) -> None:
        for buffer in self._wrapper._comm_buffer_list:
            buffer.sync_params()


class _Slices(Sharding):
    """At the level `p_g_os`, a rank has only its slice of each large parameter between two passes."""

    is_sharded = True

    def local_shard(self, tensor: paddle.Tensor) -> LocalShard:
        held = super().local_shard(tensor)
        if held.part is None or getattr(tensor, "fw_storage", None) is None:
            return held
        return held._replace(part=held.part.sliced(*self._range_of(tensor)))

    def updated(self, parameter: paddle.Tensor) -> LocalShard | None:
        if not hasattr(parameter, "fw_storage"):
            return self.local_shard(parameter)
        start, stop = self._range_of(parameter)
        local_slice = EagerParamBase([stop - start], parameter.dtype, name=slice_name(parameter.name))
        storage = parameter.fw_storage
        if storage is None:
            storage = filled(parameter, 0, shape=local_slice.shape)
        storage._share_buffer_to(local_slice)
        return LocalShard(local_slice, box_of(parameter).sliced(start, stop))

    def put_back(self, tensor: paddle.Tensor, array: Any) -> None:
        if (
            list(array.shape) != local_tensor(tensor).shape and local_tensor(tensor) is tensor
        ):  # By get_all_parameters().
            slices: list[paddle.Tensor] = []
            dist.all_gather(slices, paddle.to_tensor(array), self._wrapper._group)
            array = paddle.concat(slices).numpy()[: math.prod(tensor.shape)].reshape(tensor.shape)
        super().put_back(tensor, array)

    def _range_of(self, parameter: paddle.Tensor) -> tuple[int, int]:
        return self._wrapper._param2buffer[parameter.name][self._wrapper._rank]


def _sharding_wrapper(optimizer: Any) -> Any:
    for wrapper in optimizer_wrappers(optimizer):
        if isinstance(wrapper, (DygraphShardingOptimizer, DygraphShardingOptimizerV2, GroupShardedOptimizerStage2)):
            return wrapper
        if "update_slice" in getattr(wrapper, "__dict__", ()):
            return wrapper.update_slice.__self__
        name = type(wrapper).__name__
        if ("Sharding" in name or "Sharded" in name) and not isinstance(wrapper, paddle.optimizer.Optimizer):
            raise ValueError(
                f"paddle_lr does not know how {name} divides the state among the ranks; "
                "use fleet's sharding with or without split_param, or group_sharded_parallel"
            )
    return None


def is_sharded(optimizer: Any) -> bool:
    return _sharding_wrapper(optimizer) is not None


def all_parameters(optimizer: Any) -> list[paddle.Tensor]:
    """Return the model's parameters. Sharding leaves the optimizer itself only some of them, or slices."""
    wrapper = _sharding_wrapper(optimizer)
    return list(wrapper._ori_parameter_list) if isinstance(wrapper, GroupShardedStage3) else parameters_of(optimizer)


def drop_gradients(optimizer: Any) -> None:
    """Clear the gradients. Stage 3 can clear them by itself only after an update."""
    wrapper = _sharding_wrapper(optimizer)
    if not isinstance(wrapper, GroupShardedStage3):
        return optimizer.clear_grad()
    for parameter in filter(has_temporary_slices, wrapper._ori_parameter_list):
        parameter.bw_storage = None
    for storage in wrapper._grad_storages.values():
        storage.buffer.zero_()


def sharding_of(optimizer: Any) -> Sharding:
    wrapper = _sharding_wrapper(optimizer)
    if wrapper is None:
        if fleet.axis("sharding").size > 1 or (are_connected() and _is_inside_a_wrapper(optimizer)):
            raise ValueError(_UNWRAPPED)
        return Sharding()
    if getattr(wrapper, "offload", False) or getattr(wrapper, "_offload", False):
        raise ValueError("sharding with offload=True keeps the state in a form that is not supported")
    if isinstance(wrapper, DygraphShardingOptimizer) and (wrapper.tensor_fusion or wrapper.comm_overlap):
        raise ValueError(
            "with tensor_fusion or comm_overlap, the state belongs to no single parameter; use split_param"
        )
    if isinstance(wrapper, GroupShardedStage3):
        return _Slices(wrapper)
    return _Buffers(wrapper) if isinstance(wrapper, DygraphShardingOptimizerV2) else _WholeTensors(wrapper)


def sharding_of_model(layers: Sequence[paddle.nn.Layer]) -> Sharding:
    """Return the sharding of weights that have no optimizer."""
    for layer in layers:
        for wrapper in model_wrappers(layer):
            if isinstance(wrapper, GroupShardedStage3):
                return _Slices(wrapper)
    return Sharding()


def _is_inside_a_wrapper(optimizer: Any) -> bool:
    """The levels `os` and `os_g` leave no mark on it. The search is slow, so it waits for a parameter in a buffer."""
    parameters = parameters_of(optimizer)
    for parameter in parameters:
        if (
            hasattr(parameter, "fw_storage")
            or hasattr(parameter, "unslice")
            or parameter.name.startswith(_SLICE_PREFIX)
        ):
            return True
    with_memory = (parameter for parameter in parameters if not parameter.is_dist() and parameter._is_initialized())
    if not any(parameter._offset() for parameter in with_memory):
        return False
    wrappers = (candidate for candidate in gc.get_objects() if type(candidate) is GroupShardedOptimizerStage2)
    return any(optimizer is inner for wrapper in wrappers for inner in optimizer_wrappers(wrapper))
