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


def refuse_other_modes(layers: Sequence[paddle.nn.Layer]) -> None:
    sublayers = [own for layer in layers for own in layer.sublayers(include_self=True)]
    modes = {
        "a pipeline, whose train_batch runs the loop": fleet.axis("pipe").size > 1,
        "sep_degree, under which fleet adds the gradients and does not average them": fleet.axis("sep").size > 1,
        "group_sharded_parallel": any(isinstance(own, GROUP_SHARDED_MODELS) for own in sublayers),
        "distributed tensors": any(own.is_dist() for layer in layers for own in layer.parameters()),
        **{f"the sharding option {name}": fleet.sharding_option(name) for name in ("tensor_fusion", "comm_overlap")},
    }
    for mode in filter(modes.get, modes):
        raise ValueError(f"Run does not work with {mode}; write the loop with from_config and save_checkpoint")


def for_this_mode(optimizer: Any) -> DataParallel:
    has_main = [has_main_gradient(own) for own in trained_by(optimizer)]
    if any(has_main) and not all(has_main):
        raise ValueError("only some parameters have main_grad; wrap all that trains in MixPrecisionLayer")
    optimizer = for_main_gradients(optimizer) if any(has_main) else optimizer
    return (Hybrid if fleet.splits_the_model() else DataParallel)(optimizer, any(has_main))


class DataParallel:
    """Or one rank. If `is_plain`, each parameter's `grad` is what the optimizer will get."""

    _wrapper_classes: Any = paddle.DataParallel
    _wrapping = "paddle.DataParallel(model)"

    def __init__(self, optimizer: Any, has_main_gradients: bool) -> None:
        self.optimizer, self.is_plain = optimizer, not has_main_gradients

    def check_wrappers(self, layers: Sequence[paddle.nn.Layer]) -> None:
        sublayers = [sublayer for layer in layers for sublayer in layer.sublayers(include_self=True)]
        wrapped = {p for own in sublayers if isinstance(own, self._wrapper_classes) for p in own.parameters()}
        if ranks.are_connected() and (bare := [own for own in trained_by(self.optimizer) if own not in wrapped]):
            raise ValueError(
                f"there are {paddle.distributed.get_world_size()} ranks, but {self._names(bare)} "
                f"would be trained apart on each; pass the model as {self._wrapping}"
            )

    def average(self, used: Parameters) -> None:
        """Of the parameters that have a gradient on all ranks."""
        average_over_ranks(used)

    def gradients(self, parameters: Parameters) -> dict[paddle.Tensor, paddle.Tensor]:
        """After `average`, what this rank's optimizer gets for each."""
        return {parameter: own for parameter in parameters if (own := gradient_of(parameter)) is not None}

    def squared_norm(self, gradients: dict[paddle.Tensor, paddle.Tensor], parameters: Parameters) -> float:
        """The same on all ranks, so that all skip the same updates."""
        if not ranks.are_connected() or not any(map(fleet.is_expert, parameters)):
            return squared_norm(gradients.values())
        shared = squared_norm(own for key, own in gradients.items() if not fleet.is_expert(key))
        return shared + ranks.summed([squared_norm(own for key, own in gradients.items() if fleet.is_expert(key))])[0]

    def stepping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _names(self, parameters: Parameters) -> str:
        return shown([name_in(self.optimizer, own) for own in parameters])


class Hybrid(DataParallel):
    """Fleet's sharding and tensor parallelism. Its step would average and update at once, with no norm in between."""

    _wrapper_classes, _wrapping = FLEET_MODELS, "fleet.distributed_model(model)"

    def __init__(self, optimizer: Any, has_main_gradients: bool) -> None:
        super().__init__(optimizer, has_main_gradients)
        if experts := list(filter(fleet.is_expert, trained_by(optimizer))):
            raise ValueError(f"fleet would average {self._names(experts)} despite no_sync; use paddle.DataParallel")
        self.optimizer, self.is_plain = paddle.distributed.fleet.distributed_optimizer(optimizer), False
        self._sharding = sharding_of(self.optimizer)

    def average(self, used: Parameters) -> None:
        fleet.average_gradients(self.optimizer)

    def gradients(self, parameters: Parameters) -> dict[paddle.Tensor, paddle.Tensor]:
        updated = {parameter: held.tensor for parameter in parameters if (held := self._sharding.updated(parameter))}
        return {parameter: own for parameter, tensor in updated.items() if (own := gradient_of(tensor)) is not None}

    def squared_norm(self, gradients: dict[paddle.Tensor, paddle.Tensor], parameters: Parameters) -> float:
        parts = squared_norm(own for key, own in gradients.items() if fleet.is_tensor_parallel(key))
        copies = squared_norm(own for key, own in gradients.items() if not fleet.is_tensor_parallel(key))
        (total,) = ranks.summed([parts + copies / fleet.axis("model").size])
        return total / fleet.axis("data").size

    def stepping(self) -> AbstractContextManager[None]:
        return replaced(self.optimizer, fleet.WITHOUT_AVERAGING)
