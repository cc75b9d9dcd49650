"""The named components that the arguments of a save or a load stand for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim.settings.description import group_lrs
from ..optim.settings.names import Model
from ..paddle_internals.optimizers import scheduler_of
from ..paddle_internals.store import wait_for_all_ranks
from .components import LoaderPosition, RandomState, ScalerState, UserState
from .evaluated import AveragedNames
from .gradients import PendingGradients, ZeroedGradients
from .optimizers import OptimizerState
from .protocol import Component
from .weights import Weights

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Parts:
    """The objects of a run. `optimizer` and `loader` may each be one object, or a list or mapping of them."""

    model: Model
    optimizer: Any
    loader: Any = None
    scaler: Any = None
    state: Mapping[str, Any] | None = None
    trainable_only: bool = False
    allows_other_data: bool = False

    @property
    def optimizers(self) -> dict[str, Any]:
        return _named("optimizer", self.optimizer)

    def components(self, is_settled: bool = False) -> dict[str, Component]:
        if not isinstance(self.state, (Mapping, type(None))):
            raise TypeError(f"state must map names to objects with a state_dict; got {type(self.state).__name__}")
        optimizers = list(self.optimizers.values())
        weights = Weights(self.model, optimizers, self.trainable_only)
        holders = _named("state", self.state)
        components: dict[str, Component] = {name: UserState(holder, name) for name, holder in holders.items()}
        components["model"] = weights
        components["averaged_names"] = AveragedNames(weights, holders)
        for name, loader in _named("loader", self.loader).items():
            components[name] = LoaderPosition(loader, name, optimizers, self.allows_other_data)
        if self.scaler is not None:
            components["scaler"] = ScalerState(self.scaler)
        for name, optimizer in self.optimizers.items():
            components[name] = OptimizerState(optimizer, name, weights)
        if optimizers:
            components["gradients"] = ZeroedGradients(weights.tensors, optimizers, weights.is_sharded)
            components["pending_gradients"] = PendingGradients(weights, optimizers)
            components["random"] = RandomState(is_settled)
        return components

    def disagreement(self, **more: Any) -> str | None:
        """Describe the first setting that differs between the ranks and must not. All ranks must call this."""
        settings = dict(more)
        for name, loader in _named("loader", self.loader).items():
            settings |= {f"the {name}'s {key}": value for key, value in loader.shared_settings().items()}
        for name, optimizer in self.optimizers.items():
            settings[f"the {name}'s learning rates"] = group_lrs(optimizer)
            scheduler = scheduler_of(optimizer)
            # In a warm-up, all rates start at 0.
            if hasattr(scheduler, "curve"):
                settings[f"the {name}'s next learning rate"] = scheduler.curve.at(scheduler.last_epoch + 1)
        first, *others = ranks.from_every_rank(settings)
        for rank, other in enumerate(others, 1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    return (
                        f"the ranks differ in {key}: rank 0 has {shown(first.get(key))}, and rank {rank} has "
                        f"{shown(other.get(key))}. Give all ranks the same config, dataset and loader seed"
                    )
        return None


def _named(kind: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {f"{kind}.{key}": item for key, item in given.items()}
    if isinstance(given, (list, tuple)):
        return {f"{kind}.{index}": item for index, item in enumerate(given)}
    return {} if given is None else {kind: given}


def on_all_ranks(work: Callable[[], _Value], is_first: bool = False) -> _Value:
    """Run `ranks.all_or_none` on work that may take minutes on one rank. `is_first` marks a call's first step."""

    def then_wait() -> _Value:
        try:
            return work()
        finally:
            if ranks.are_connected():
                wait_for_all_ranks(is_first)

    return ranks.all_or_none(then_wait)


def on_first_rank(work: Callable[[], _Value]) -> _Value:
    """Do `work` on rank 0, and give all ranks its result or its error.

    Only rank 0 may look for a file that is not there yet: NFS remembers a miss, and would hide the file later.
    """
    is_first = paddle.distributed.get_rank() == 0
    result: Any = on_all_ranks(lambda: work() if is_first else None)
    return ranks.from_every_rank(result)[0]
