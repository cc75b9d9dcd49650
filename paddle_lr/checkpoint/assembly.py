"""From the arguments of a save or a load to named components."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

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
    """What a run consists of. `optimizer` and `loader` may each be one, or a list or mapping."""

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
        found: dict[str, Component] = {name: UserState(own, name) for name, own in _named("state", self.state).items()}
        found["model"] = weights
        found["averaged_names"] = AveragedNames(weights, _named("state", self.state))
        found |= {
            name: LoaderPosition(own, name, optimizers, self.allows_other_data)
            for name, own in _named("loader", self.loader).items()
        }
        found |= {} if self.scaler is None else {"scaler": ScalerState(self.scaler)}
        found |= {name: OptimizerState(own, name, weights) for name, own in self.optimizers.items()}
        if optimizers:
            found |= {
                "gradients": ZeroedGradients(weights.tensors, optimizers if weights.is_sharded else ()),
                "pending_gradients": PendingGradients(weights, optimizers),
                "random": RandomState(is_settled),
            }
        return found

    def disagreement(self, **more: Any) -> str | None:
        """What differs between the ranks and must not, as text. All ranks must call this."""
        own = dict(more)
        for name, loader in _named("loader", self.loader).items():
            own |= {f"the {name}'s {key}": value for key, value in loader.shared_settings().items()}
        for name, optimizer in self.optimizers.items():
            own[f"the {name}'s learning rates"] = group_lrs(optimizer)
            # In a warm-up, all rates start at 0.
            if hasattr(scheduler := scheduler_of(optimizer), "curve"):
                own[f"the {name}'s next learning rate"] = scheduler.curve.at(scheduler.last_epoch + 1)
        first, *others = ranks.from_every_rank(own)
        for rank, other in enumerate(others, 1):
            for key in (key for key in {**first, **other} if first.get(key) != other.get(key)):
                return (
                    f"the ranks differ in {key}: rank 0 has {shown(first.get(key))}, and rank {rank} has "
                    f"{shown(other.get(key))}. Give all ranks the same config, dataset and loader seed"
                )
        return None


def _named(kind: str, given: Any) -> dict[str, Any]:
    if isinstance(given, (Mapping, list, tuple)):
        return {
            f"{kind}.{key}": own for key, own in (given.items() if isinstance(given, Mapping) else enumerate(given))
        }
    return {} if given is None else {kind: given}


def on_all_ranks(work: Callable[[], _Value], is_first: bool = False) -> _Value:
    """`ranks.all_or_none`, for work that may take minutes on one of them. `is_first` marks a call's first step."""

    def then_wait() -> _Value:
        try:
            return work()
        finally:
            if ranks.are_connected():
                wait_for_all_ranks(is_first)

    return ranks.all_or_none(then_wait)
