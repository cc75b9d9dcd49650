"""Most of Paddle's parallel modes assume a GPU, or a collective that gloo lacks. These patches run them on CPU ranks.

They change where Paddle keeps memory and how it sends it, and nothing of who updates what.
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer import (
    DygraphShardingOptimizerV2,
)
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.meta_parallel.sharding import (
    group_sharded_optimizer_stage2,
    group_sharded_stage3,
    group_sharded_storage,
    group_sharded_utils,
)
from paddle.distributed.fleet.utils import tensor_fusion_helper


def _copy_of(module, **changes):
    return SimpleNamespace(**{**vars(module), **changes})


def _storage_stays_on_the_host():
    storage, add = group_sharded_storage.ParamStorage, group_sharded_storage.ParamStorage.add_rank_params
    storage.add_rank_params = lambda self, parameters, paddings, convert_gpu=None: add(
        self, parameters, paddings, False
    )
    group_sharded_storage.cvt_to_device = lambda tensor, *_, **__: tensor


def _buffers_know_the_cpu():
    tensor_fusion_helper.get_current_device_type = lambda: "cpu"
    tensor_fusion_helper.alignment["cpu"] = tensor_fusion_helper.alignment["gpu"]


def _fusion():
    _buffers_know_the_cpu()
    _storage_stays_on_the_host()


def _split_param():
    def reduce_all(_, buffer, op, group, **__):
        dist.all_reduce(buffer, op, group)
        return mock.Mock()

    def gather(self, *_, **__):
        group, size = self._comm_group, self.param_storage.shape[0] // self._comm_group.nranks
        for index, rank in enumerate(group.ranks):  # In place, as on a GPU.
            dist.broadcast(self.param_storage._slice(index * size, (index + 1) * size), rank, group)

    _buffers_know_the_cpu()
    dist.reduce_scatter, tensor_fusion_helper.FusedCommBuffer.sync_params = reduce_all, gather
    # A CPU's clear_gradient would give each gradient new memory, outside the buffer.
    DygraphShardingOptimizerV2.clear_grad = lambda self: [
        buffer.grad_storage.zero_() for buffer in self._comm_buffer_list
    ]


def _group_sharded():
    _storage_stays_on_the_host()
    for module in (group_sharded_optimizer_stage2, group_sharded_stage3):
        module.core = _copy_of(core, is_compiled_with_cuda=lambda: True)
    group_sharded_optimizer_stage2.paddle = _copy_of(paddle, get_device=lambda: "cpu:0")
    devices = _copy_of(paddle.device, get_all_custom_device_type=lambda: ["cpu"])
    sys.modules["paddle.distributed.sharding.group_sharded"].paddle = _copy_of(paddle, device=devices)
    group_sharded_stage3.GroupShardedClipGrad = lambda clip, _, group: group_sharded_utils.GroupShardedClipGrad(
        clip, "cpu:0", group
    )
    paddle.Tensor.cuda = lambda tensor, *_, **__: tensor


def _no_streams():
    def waiting(name):
        return lambda self, tensor, other=core.ReduceOp.SUM: getattr(self, name)(tensor, other, True)

    for name in ("all_reduce", "send", "recv"):
        setattr(core.ProcessGroupGloo, f"{name}_on_calc_stream", waiting(name))


def _tensor_parallel():
    _no_streams()
    paddle._C_ops.c_identity = lambda tensor, *_: paddle.assign(tensor)


def _pipeline():
    _no_streams()
    p2p_communication._coalescing_manager, dist.ParallelEnv._device_id = lambda *_, **__: nullcontext(), 0


def _stages():
    direct = dist.reshard

    def through_a_whole_copy(tensor, mesh, placements):
        if any(placement.is_partial() for placement in tensor.placements):
            tensor = direct(tensor, mesh, [dist.Replicate()] * mesh.ndim)
        return direct(tensor, mesh, placements)

    dist.reshard = dist.auto_parallel.api.reshard = through_a_whole_copy


SHIMS = {
    "v2": _split_param,
    "fusion": _fusion,
    "mp": _tensor_parallel,
    "pp": _pipeline,
    **dict.fromkeys(("os", "os_g", "p_g_os"), _group_sharded),
    **dict.fromkeys(("auto1", "auto2", "auto3"), _stages),
}
