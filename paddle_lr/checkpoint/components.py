"""The small parts of a run. For each, `dump_*` gives JSON, and `stage_*` checks that and changes nothing."""

from __future__ import annotations

import copy
import math
import random
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle
import xxhash

from ..config.errors import shown
from ..data.loader import Loader
from ..data.sampler import ShardedBatchSampler
from ..optim.description import group_lrs
from ..paddle_internals import generators
from ..paddle_internals.dtypes import numbers_of
from ..paddle_internals.optimizers import scheduler_of
from ..schedules.adapters import has_plateau, is_constant
from ..schedules.scheduler import Scheduler

Commit = Callable[[], None]
_SCALER_COUNTERS = ("scale", "incr_count", "decr_count")


def nothing() -> None:
    pass


def as_json(value: Any, name: str, depth: int = 0) -> Any:
    """Arrays and tensors become numbers or lists. What JSON would change in silence is refused."""
    if depth > 100:
        raise ValueError(f"{name[:40]}... contains itself, or is nested more than 100 levels deep")
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    elif paddle.is_tensor(value):
        value = numbers_of(value).tolist()
    if isinstance(value, Mapping):
        if keys := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{name} has the key {shown(keys[0])}, and the keys of JSON are strings")
        return {key: as_json(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(item, f"{name}[{index}]", depth + 1) for index, item in enumerate(value)]
    if value is not None and not isinstance(value, (str, int, float)):
        raise TypeError(f"{name} is a {type(value).__name__}, which JSON cannot hold")
    return value


def dump_random() -> dict[str, Any]:
    return as_json({"python": random.getstate(), "numpy": np.random.get_state(), "paddle": generators.dump()}, "random")


def stage_random(saved: Mapping[str, Any]) -> Commit:
    version, words, gaussian = saved["python"]
    restore_paddle = generators.staged(saved["paddle"])

    def restore() -> None:
        random.setstate((version, tuple(words), gaussian))
        np.random.set_state(tuple(saved["numpy"]))
        restore_paddle()

    return restore


def dump_scheduler(optimizer: Any) -> dict[str, Any] | None:
    scheduler = scheduler_of(optimizer)
    return None if scheduler is None else as_json(scheduler.state_dict(), "the scheduler's state")


def stage_scheduler(optimizer: Any, saved: Mapping[str, Any] | None) -> Commit:
    if (scheduler := scheduler_of(optimizer)) is None:
        return nothing
    if saved is None:
        if is_constant(scheduler):
            return nothing
        raise ValueError(
            "it was saved without a scheduler, so it has no step for this optimizer's; "
            "load it under a constant rate, and save it again"
        )
    if isinstance(scheduler, Scheduler):
        return scheduler._staged(saved)
    moved, step = copy.deepcopy(scheduler), saved["last_epoch"]
    # Paddle's own restore keeps the old config's rate, so a scheduler that needs no metric is stepped there.
    is_paddles = type(scheduler).__module__ == "paddle.optimizer.lr" and "num_bad_epochs" not in str(saved)
    if (is_paddles or saved.keys() <= {"last_epoch", "last_lr"}) and isinstance(step, int) and step >= moved.last_epoch:
        for _ in range(step - moved.last_epoch):
            moved.step()
    else:
        moved.set_state_dict(dict(saved))
    return partial(vars(scheduler).update, vars(moved))


def warn_of_new_rates(optimizer: Any, old_rates: Mapping[str, float]) -> None:
    changes = [
        f"{shown(name)} from {old_rates[name]:.8g} to {rate:.8g}"
        for name, rate in group_lrs(optimizer).items()
        if name in old_rates and not math.isclose(rate, old_rates[name], rel_tol=1e-7)
    ]
    if changes:
        warnings.warn(f"today's config changes the rate at the saved step: {', '.join(changes)}", stacklevel=3)


def dump_scaler(scaler: Any) -> dict[str, Any] | None:
    state = {} if scaler is None else scaler.state_dict()
    return {key: np.asarray(state[key]).item() for key in _SCALER_COUNTERS} if state else None


def stage_scaler(scaler: Any, saved: Mapping[str, Any] | None) -> Commit:
    """The scaler's settings stay today's, and so does a fixed scale."""
    if scaler is None or not scaler.is_enable() or not scaler.is_use_dynamic_loss_scaling():
        return nothing
    if saved is None:
        warnings.warn("the checkpoint has no scaler, so this one keeps its scale", stacklevel=2)
        return nothing
    return partial(scaler.load_state_dict, {**scaler.state_dict(), **saved, "scale": [saved["scale"]]})


def _sampler_of(loader: Any) -> ShardedBatchSampler:
    if not isinstance(loader, Loader):
        raise TypeError(
            "loader must come from create_dataloader; Paddle's own does not tell read from consumed batches"
        )
    return loader.batch_sampler


def _data_of(sampler: ShardedBatchSampler) -> dict[str, Any]:
    """What the order depends on, besides the seed and the epoch."""
    lengths = sampler._lengths
    checksum = None if lengths is None else xxhash.xxh3_128_hexdigest(lengths.astype("<f8").data)
    return {"samples": len(sampler.dataset), "shuffle": sampler.shuffle, "lengths": checksum}


def acts_between_epochs(optimizer: Any, state: Mapping[str, Any]) -> bool:
    """Whether the scheduler may wait for a step or a metric after the last batch of the saved epoch."""
    if optimizer is None or not state["scheduler"] or not state["loader"]:
        return False
    if isinstance(scheduler := scheduler_of(optimizer), Scheduler):
        return has_plateau(scheduler) or not scheduler.iter_step
    return state["scheduler"]["last_epoch"] == state["loader"]["epoch"]


def dump_loader(loader: Any, optimizer: Any) -> dict[str, Any] | None:
    if loader is None:
        return None
    sampler, scheduler = _sampler_of(loader), scheduler_of(optimizer)
    counts_updates = isinstance(scheduler, Scheduler) and scheduler.iter_step
    epoch, consumed = sampler._progress(scheduler.last_epoch if counts_updates else None)
    return {"seed": sampler.seed, "epoch": epoch, "consumed_samples": consumed, **_data_of(sampler)}


def stage_loader(loader: Any, saved: Mapping[str, Any] | None, *, reenters: bool) -> Commit:
    if loader is None:
        return nothing
    sampler = _sampler_of(loader)
    if saved is None:
        warnings.warn("the checkpoint has no loader, so this one keeps its position", stacklevel=2)
        return nothing
    consumed, is_finished = saved["consumed_samples"], saved["consumed_samples"] == saved["samples"]
    for key, value in _data_of(sampler).items():
        if saved[key] != value and consumed and not is_finished:
            raise ValueError(
                f"it stopped within an epoch of other data: its `{key}` is {saved[key]}, and the loader's is {value}. "
                "Leave out loader= to start an epoch anew"
            )
    if loader.has_own_seed and sampler.seed != saved["seed"]:
        warnings.warn(f"the loader goes on with the saved seed {saved['seed']}, not {sampler.seed}", stacklevel=2)
    consumed = len(sampler.dataset) if is_finished else consumed
    return partial(sampler._restore, saved["seed"], saved["epoch"], consumed, reenters=reenters)
