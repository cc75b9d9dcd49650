"""What Paddle's parallel modes put around a model or an optimizer. None has a public way to look inside."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

FLEET_MODELS = (MetaParallelBase,)
GROUP_SHARDED_MODELS = (GroupShardedStage2, GroupShardedStage3)
INNER_OPTIMIZER_NAMES = ("_inner_opt", "inner_optimizer", "_optim")
_MODEL_WRAPPERS = (paddle.DataParallel, MixPrecisionLayer, *FLEET_MODELS, *GROUP_SHARDED_MODELS)


def model_wrappers(layer: paddle.nn.Layer) -> Iterator[paddle.nn.Layer]:
    """Yield each wrapper from the outermost on, and then the model itself."""
    yield layer
    if isinstance(layer, _MODEL_WRAPPERS):
        yield from model_wrappers(next(layer.children()))


def optimizer_wrappers(optimizer: Any) -> Iterator[Any]:
    """Yield each wrapper from the outermost on, and then the optimizer itself.

    The wrappers are fleet's, `LookAhead`, and those of `group_sharded_parallel`.
    """
    yield optimizer
    attributes = getattr(optimizer, "__dict__", {})
    for name in INNER_OPTIMIZER_NAMES:
        inner = attributes.get(name, optimizer)
        # Stage 3 wraps nothing, and makes the optimizer its own `_optim`.
        if inner is not optimizer:
            if inner is not None:
                yield from optimizer_wrappers(inner)
            return


def for_main_gradients(optimizer: Any) -> Any:
    """Return the optimizer in a wrapper that reads and clears `main_grad`, which Paddle's optimizers do not do."""
    is_wrapped = any(isinstance(wrapper, MixPrecisionOptimizer) for wrapper in optimizer_wrappers(optimizer))
    return optimizer if is_wrapped else MixPrecisionOptimizer(optimizer)
