"""One small model, trained in one process or under any parallel mode. A mode such as `v2+mp` has several parts."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

import paddle_lr
from paddle_lr.paddle_internals.fleet import data_rank_and_count

from .shims import SHIMS

UPDATES, BATCH = 6, 12
LEVELS = ("os", "os_g", "p_g_os")
AXES = {"dp": "dp", "v1": "sharding", "v2": "sharding", "fusion": "sharding", "mp": "mp", "pp": "pp"}
_random = np.random.default_rng(0)
INPUTS, TARGETS = (_random.normal(size=(UPDATES, BATCH, width)).astype("float32") for width in (6, 4))


class Block(nn.Layer):
    """The sizes are no multiples of Paddle's alignment, so slices have padding and end within rows."""

    def __init__(self, is_parallel=False):
        super().__init__()
        self.norm = nn.LayerNorm(14)
        if is_parallel:
            self.wide = meta_parallel.ColumnParallelLinear(14, 54, has_bias=True, gather_output=False)
            self.narrow = meta_parallel.RowParallelLinear(54, 14, has_bias=True, input_is_parallel=True)
        else:
            self.wide, self.narrow = nn.Linear(14, 54), nn.Linear(54, 14)

    def forward(self, x):
        return x + self.narrow(paddle.tanh(self.wide(self.norm(x))))


def network(parts=(), **options):
    layers = [(nn.Linear, 6, 14), *[(Block, "mp" in parts)] * 4, (nn.Linear, 14, 4)]
    if "pp" in parts:
        descriptions = [meta_parallel.LayerDesc(*layer) for layer in layers]
        topology = fleet.get_hybrid_communicate_group().topology()
        return meta_parallel.PipelineLayer(descriptions, topology=topology, loss_fn=nn.MSELoss(), **options)
    return nn.Sequential(*(cls(*arguments) for cls, *arguments in layers))


START = {
    name: 0.3 * _random.normal(size=tensor.shape).astype("float32") for name, tensor in network().named_parameters()
}


def connect(mode, **sharding_options):
    parts = mode.split("+")
    for part in filter(SHIMS.__contains__, parts):
        SHIMS[part]()
    if parts[0] not in AXES:
        return dist.init_parallel_env()
    degrees = {f"{AXES[part]}_degree": 2 if len(parts) > 1 else dist.get_world_size() for part in parts}
    strategy, micro_batch = fleet.DistributedStrategy(), BATCH // 2 // degrees.get("sharding_degree", 1)
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, **degrees}
    for name, value in {"split_param": "v2" in parts, "tensor_fusion": "fusion" in parts, **sharding_options}.items():
        setattr(strategy.hybrid_configs["sharding_configs"], name, value)
    strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": micro_batch}
    fleet.init(is_collective=True, strategy=strategy)


def own_share(whole, shape):
    """Of an array, for a parameter of this shape."""
    for axis in np.flatnonzero(np.array(shape) != whole.shape):
        whole = np.split(whole, 2, axis)[fleet.get_hybrid_communicate_group().get_model_parallel_rank()]
    return whole


def started(parts=(), scale=1):
    model = network(parts)
    for name, parameter in model.named_parameters():
        parameter.set_value(scale * own_share(START[name], parameter.shape))
    return model


def distance(found, expected):
    return max(float(np.abs(array - own_share(expected[name], array.shape)).max()) for name, array in found.items())


class Training:
    """With `scale` 0, the weights are far from any that a load should bring."""

    def __init__(self, section, mode="", scale=1):
        section, self.parts, self.mode = dict(section), mode.split("+"), mode
        model, has_main_gradients = started(self.parts, scale), section.pop("main_grad", False)
        self.parameters = dict(model.named_parameters())
        if mode.startswith("auto"):
            dist.shard_layer(model, mesh := dist.ProcessMesh([0, 1], dim_names=["dp"]))
            self.parameters, self.mesh = dict(model.named_parameters()), mesh
        if has_main_gradients:
            wrapped = MixPrecisionLayer(model, "bfloat16")
            model = model if "pp" in self.parts else wrapped
        optimizer, self.scheduler = paddle_lr.from_config({"max_steps": UPDATES, "OPTIMIZER": section}, model)
        self.inner, optimizer = optimizer, MixPrecisionOptimizer(optimizer) if has_main_gradients else optimizer
        if mode.startswith("auto"):
            stage = getattr(dist, f"ShardingStage{mode[-1]}")("dp", mesh) if mode != "auto" else None
            optimizer = dist.shard_optimizer(optimizer, stage)
        elif mode in LEVELS:
            model, optimizer, _ = dist.sharding.group_sharded_parallel(model, optimizer, mode, segment_size=60)
        elif mode:
            model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
        self.model, self.optimizer = model, optimizer

    def batch(self, step):
        arrays = INPUTS[step], TARGETS[step]
        if self.mode.startswith("auto"):
            return [dist.shard_tensor(array, self.mesh, [dist.Shard(0)]) for array in arrays]
        rank, count = data_rank_and_count() if self.mode else (0, 1)
        return [paddle.to_tensor(array[rank::count]) for array in arrays]

    def until(self, updates):
        for step in range(self.scheduler.last_epoch, updates):
            inputs, targets = self.batch(step)
            if "pp" in self.parts:
                self.model.train_batch([inputs, targets], self.optimizer, self.scheduler)
            else:
                nn.functional.mse_loss(self.model(inputs), targets).backward()
                paddle_lr.apply_update(self.optimizer)
        return self

    def save(self, path):
        paddle_lr.save_checkpoint(path, model=self.model, optimizer=self.optimizer)
        return self

    def load(self, path):
        paddle_lr.load_checkpoint(path, model=self.model, optimizer=self.optimizer)
        return self

    def weights(self):
        return {name: _values(parameter) for name, parameter in self.parameters.items()}

    def averages(self):
        with paddle_lr.averaged_weights(self.optimizer):
            return self.weights()


def _values(parameter):
    if getattr(parameter, "fw_storage", None) is not None:
        dist.all_gather(slices := [], parameter.fw_storage.detach())
        return paddle.concat(slices).numpy()[: np.prod(parameter.shape)].reshape(parameter.shape)
    return (dist.unshard_dtensor(parameter) if parameter.is_dist() else parameter).numpy()
