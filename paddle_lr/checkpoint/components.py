"""The small components of a checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..data import global_random
from ..data.base import BaseLoader
from ..paddle_internals import generators
from ..paddle_internals.fleet import model_degrees
from ..paddle_internals.optimizers import scheduler_of
from ..schedules.adapters import has_plateau
from ..schedules.scheduler import Scheduler
from .gradients import is_within_accumulation
from .protocol import Commit, Component, Saved, nothing
from .trees import as_json, packed, unpacked

_SCALER_COUNTERS = ("scale", "incr_count", "decr_count")


class RandomState(Component):
    """The global generators. `is_settled` says that nothing has been drawn since `generators.settle`."""

    is_per_rank = True

    def __init__(self, is_settled: bool = False) -> None:
        self._is_settled = is_settled

    def dump(self) -> Saved:
        if not self._is_settled:
            generators.settle()
        python_state, numpy_state = global_random.get_state()
        states: dict[str, Any] = {
            "python": python_state,
            "numpy": numpy_state,
            "paddle": generators.dump(),
            "degrees": model_degrees(),
        }
        for name in generators.names():
            with generators.named(name):
                states.setdefault("named", {})[name] = generators.dump()
        return Saved(as_json(states, "random"))

    def check(self, saved: Saved | None) -> Commit:
        # Ranks that work on one batch must draw alike, which those of another layout did not.
        if saved is None or not saved.is_own or saved.state["degrees"] != model_degrees():
            return nothing
        state = saved.state["python"], saved.state["numpy"]
        restore_paddle = generators.staged(saved.state["paddle"])
        named = saved.state.get("named", {})  # A run without named generators does not store the key.

        def restore() -> None:
            global_random.set_state(state)
            restore_paddle()
            for name in named.keys() & set(generators.names()):
                with generators.named(name):
                    generators.staged(named[name])()

        return restore


class ScalerState(Component):
    """A scaler's scale and counters. A load keeps its current settings, and also a fixed scale."""

    is_per_rank = True

    def __init__(self, scaler: Any) -> None:
        self._scaler = scaler

    def dump(self) -> Saved:
        state = self._scaler.state_dict()
        return Saved({key: np.asarray(state[key]).item() for key in _SCALER_COUNTERS} if state else None)

    def check(self, saved: Saved | None) -> Commit:
        scaler = self._scaler
        if not scaler.is_enable() or not scaler.is_use_dynamic_loss_scaling():
            return nothing
        if saved is None or saved.state is None:
            warnings.warn(
                "the checkpoint has no scaler, so this one keeps its scale; pass scaler= to save_checkpoint too",
                stacklevel=2,
            )
            return nothing
        return partial(scaler.load_state_dict, {**scaler.state_dict(), **saved.state, "scale": [saved.state["scale"]]})


class LoaderPosition(Component):
    """A loader's position. It is kept for each rank if the loader is not sharded, as each may read other data."""

    def __init__(self, loader: Any, name: str, optimizers: Sequence[Any], allows_other_data: bool = False) -> None:
        if not isinstance(loader, BaseLoader):
            raise TypeError(
                "loader must come from create_dataloader; "
                "Paddle's own DataLoader does not know which batches the loop has used"
            )
        self.loader = loader
        self.is_per_rank = loader.batch_sampler.nranks == 1
        self._name = name
        self._allows_other_data = allows_other_data
        self._optimizers = optimizers
        self._schedulers = [scheduler for scheduler in map(scheduler_of, optimizers) if scheduler is not None]
        for scheduler in self._schedulers:
            loop_watch = getattr(scheduler, "loop_watch", None)
            if loop_watch:
                loop_watch.follow_loader(loader.counts)

    def dump(self) -> Saved:
        ours = [scheduler for scheduler in self._schedulers if isinstance(scheduler, Scheduler)]
        updates = next((scheduler.last_epoch for scheduler in ours if scheduler.iter_step), None)
        if updates == 0 and any(map(is_within_accumulation, self._optimizers)):
            updates = None  # The first batch has been used, although it has made no update yet.
        state = self.loader.position_state(updates)
        waits = any(_acts_between_epochs(scheduler, state["epoch"]) for scheduler in self._schedulers)
        arrays: dict[str, Any] = {}
        return Saved({"position": packed(state, self._name, arrays), "waits_for_epoch_end": waits}, arrays)

    def check(self, saved: Saved | None) -> Commit:
        if saved is None:
            warnings.warn(
                f"the checkpoint has no {self._name}, so this one keeps its position; "
                "pass loader= to save_checkpoint too",
                stacklevel=2,
            )
            return nothing
        # A scheduler of ours says for itself whether it waits. For another kind, only the saved run could tell.
        waited = saved.state["waits_for_epoch_end"]
        reenters = any(
            _acts_between_epochs(scheduler, None) if isinstance(scheduler, Scheduler) else waited
            for scheduler in self._schedulers
        )
        position = unpacked(saved.state["position"], saved.arrays)
        if self._allows_other_data:
            position = self.loader.in_current_data(position)
        return self.loader.stage_state(position, reenters=reenters)


def _acts_between_epochs(scheduler: Any, epoch: int | None) -> bool:
    """Return whether the scheduler may wait for a step or a metric after the last batch of `epoch`."""
    if isinstance(scheduler, Scheduler):
        return has_plateau(scheduler) or not scheduler.iter_step
    return scheduler.last_epoch == epoch


class UserState(Component):
    """Any object with `state_dict` and `set_state_dict`. Only setting a state tells whether it fits."""

    is_per_rank = True

    def __init__(self, holder: Any, name: str) -> None:
        setter = getattr(holder, "set_state_dict", None) or getattr(holder, "load_state_dict", None)
        if setter is None or not hasattr(holder, "state_dict"):
            raise TypeError(f"{name} must have state_dict() and set_state_dict(); got {type(holder).__name__}")
        self._holder = holder
        self._set = setter
        self._name = name

    def dump(self) -> Saved:
        arrays: dict[str, Any] = {}
        return Saved(packed(self._holder.state_dict(), self._name, arrays), arrays)

    def check(self, saved: Saved | None) -> Commit:
        if saved is None:
            warnings.warn(
                f"the checkpoint has no {self._name}, so that stays as it is; pass it to save_checkpoint too",
                stacklevel=2,
            )
            return nothing
        if not saved.is_own:
            warnings.warn(
                f"the saved run had fewer ranks, so this one takes the {self._name} of rank 0; "
                "if each rank needs its own, set it after the load",
                stacklevel=2,
            )
        return partial(self._set, unpacked(saved.state, saved.arrays))
