"""How the gradients of a run's ranks become one: by `DataParallel`'s average, or through fleet's optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim.settings.table import name_in, trained_by
from ..paddle_internals import fleet
from ..paddle_internals.gradients import average_over_ranks, gradient_of, has_main_gradient, squared_norm
from ..paddle_internals.optimizers import replaced
from ..paddle_internals.sharding import sharding_of
from ..paddle_internals.wrappers import FLEET_MODELS, GROUP_SHARDED_MODELS, for_main_gradients

Parameters = Sequence[paddle.Tensor]


def refuse_unsupported_parallelism(layers: Sequence[paddle.nn.Layer]) -> None:
    """Raise an error under a kind of parallelism for which there is no reducer."""
    sublayers = [sublayer for layer in layers for sublayer in layer.sublayers(include_self=True)]
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    modes = {
        "a pipeline, whose train_batch runs the loop": fleet.axis("pipe").size > 1,
        "sep_degree, under which fleet adds the gradients and does not average them": fleet.axis("sep").size > 1,
        "group_sharded_parallel": any(isinstance(sublayer, GROUP_SHARDED_MODELS) for sublayer in sublayers),
        "distributed tensors": any(parameter.is_dist() for parameter in parameters),
        "the sharding option tensor_fusion": fleet.sharding_option("tensor_fusion"),
        "the sharding option comm_overlap": fleet.sharding_option("comm_overlap"),
    }
    for mode, is_in_use in modes.items():
        if is_in_use:
            raise ValueError(f"Run does not work with {mode}; write the loop with from_config and save_checkpoint")


def reducer_for(optimizer: Any) -> DataParallel:
    """Return the reducer that fits how the ranks divide the work."""
    has_main = [has_main_gradient(parameter) for parameter in trained_by(optimizer)]
    if any(has_main) and not all(has_main):
        raise ValueError("only some parameters have main_grad; wrap all that trains in MixPrecisionLayer")
    if any(has_main):
        optimizer = for_main_gradients(optimizer)
    reducer_class = Hybrid if fleet.splits_the_model() else DataParallel
    return reducer_class(optimizer, any(has_main))


class DataParallel:
    """The reducer for `paddle.DataParallel`, and for one rank.

    If `is_plain`, each parameter's `grad` is what the optimizer will get.
    """

    _wrapper_classes: Any = paddle.DataParallel
    _wrapping = "paddle.DataParallel(model)"

    def __init__(self, optimizer: Any, has_main_gradients: bool) -> None:
        self.optimizer = optimizer
        self.is_plain = not has_main_gradients

    def check_wrappers(self, layers: Sequence[paddle.nn.Layer]) -> None:
        if not ranks.are_connected():
            return
        wrapped = set()
        for layer in layers:
            for sublayer in layer.sublayers(include_self=True):
                if isinstance(sublayer, self._wrapper_classes):
                    wrapped.update(sublayer.parameters())
        unwrapped = [parameter for parameter in trained_by(self.optimizer) if parameter not in wrapped]
        if unwrapped:
            raise ValueError(
                f"there are {paddle.distributed.get_world_size()} ranks, but {self._names(unwrapped)} "
                f"would be trained apart on each; pass the model as {self._wrapping}"
            )

    def average(self, used: Parameters) -> None:
        """Average the gradients of `used`, the parameters that have one on all ranks."""
        average_over_ranks(used)

    def gradients(self, parameters: Parameters) -> dict[paddle.Tensor, paddle.Tensor]:
        """Return the gradient that this rank's optimizer gets for each parameter. Call it after `average`."""
        gradients = {}
        for parameter in parameters:
            gradient = gradient_of(parameter)
            if gradient is not None:
                gradients[parameter] = gradient
        return gradients

    def squared_norm(self, gradients: dict[paddle.Tensor, paddle.Tensor], parameters: Parameters) -> float:
        """Return the squared global norm. It is the same on all ranks, so that all skip the same updates."""
        if not ranks.are_connected() or not any(map(fleet.is_expert, parameters)):
            return squared_norm(gradients.values())
        shared = squared_norm(gradient for parameter, gradient in gradients.items() if not fleet.is_expert(parameter))
        experts = squared_norm(gradient for parameter, gradient in gradients.items() if fleet.is_expert(parameter))
        return shared + ranks.summed([experts])[0]

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _names(self, parameters: Parameters) -> str:
        return shown([name_in(self.optimizer, parameter) for parameter in parameters])


class Hybrid(DataParallel):
    """The reducer for fleet's sharding and tensor parallelism.

    Fleet's own step would average and update at once, with no norm in between.
    """

    _wrapper_classes = FLEET_MODELS
    _wrapping = "fleet.distributed_model(model)"

    def __init__(self, optimizer: Any, has_main_gradients: bool) -> None:
        super().__init__(optimizer, has_main_gradients)
        experts = [parameter for parameter in trained_by(optimizer) if fleet.is_expert(parameter)]
        if experts:
            raise ValueError(f"fleet would average {self._names(experts)} despite no_sync; use paddle.DataParallel")
        self.optimizer = paddle.distributed.fleet.distributed_optimizer(optimizer)
        self.is_plain = False
        self._sharding = sharding_of(self.optimizer)

    def average(self, used: Parameters) -> None:
        fleet.average_gradients(self.optimizer)

    def gradients(self, parameters: Parameters) -> dict[paddle.Tensor, paddle.Tensor]:
        gradients = {}
        for parameter in parameters:
            shard = self._sharding.updated(parameter)
            gradient = gradient_of(shard.tensor) if shard else None
            if gradient is not None:
                gradients[parameter] = gradient
        return gradients

    def squared_norm(self, gradients: dict[paddle.Tensor, paddle.Tensor], parameters: Parameters) -> float:
        pairs = gradients.items()
        parts = squared_norm(gradient for parameter, gradient in pairs if fleet.is_tensor_parallel(parameter))
        copies = squared_norm(gradient for parameter, gradient in pairs if not fleet.is_tensor_parallel(parameter))
        (total,) = ranks.summed([parts + copies / fleet.axis("model").size])
        return total / fleet.axis("data").size

    def stepping(self) -> AbstractContextManager[None]:
        return replaced(self.optimizer, fleet.WITHOUT_AVERAGING)
