"""An optimizer in a checkpoint: its state, its scheduler, and what it applied to each parameter."""

from __future__ import annotations

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from ..config.errors import shown
from ..distributed.parts import Part
from ..optim import state as named_state
from ..optim.settings.description import describe, group_lrs
from ..optim.settings.table import updater_of
from ..optim.traits import NUMBER_SLOTS, traits_of
from ..optim.updater import stage_plain_values, stage_state
from ..paddle_internals.optimizers import innermost, keeps_masters, rate_attribute_of, scheduler_of
from ..paddle_internals.sharding import LocalShard, box_of, local_tensor, sharding_of
from ..schedules.adapters import is_constant
from ..schedules.scheduler import Scheduler
from .changes import warn_of_changes
from .protocol import Commit, Component, Saved, nothing
from .stored import Portion, Stored
from .trees import as_json, packed, unpacked
from .weights import Weights, state_of

_AVERAGE, _UPDATES = named_state.EMA_SLOTS


class OptimizerState(Component):
    is_per_stage = True

    def __init__(self, optimizer: Any, name: str, weights: Weights) -> None:
        self._optimizer, self._name, self._tensors = innermost(optimizer), name, weights.tensors
        self._updater = updater_of(optimizer)
        self._average = self._updater.average if self._updater else None
        self._weights, self._sharding = weights, sharding_of(optimizer)

    def _updated(self, name: str) -> LocalShard | None:
        """Every rank averages the statistics, whoever updates the layer."""
        tensor = self._tensors[name]
        is_statistic = self._average is not None and tensor in self._average.statistics
        return self._sharding.local_shard(tensor) if is_statistic else self._sharding.updated(tensor)

    def dump(self) -> Saved:
        optimizer, scheduler = self._optimizer, scheduler_of(self._optimizer)
        state: dict[str, Any] = {
            "class": type(optimizer).__name__,
            "scheduler": None if scheduler is None else as_json(scheduler.state_dict(), "the scheduler's state"),
            "rates": group_lrs(optimizer),
            "settings": self._settings(),
        }
        arrays: dict[str, Any] = {}
        if plain := named_state.plain_values(optimizer.state_dict()):
            state["plain_values"] = packed(plain, "the optimizer's state", arrays)
        for name, slots in state_of(optimizer, self._tensors).items():
            # Sharding makes master weights at once, and even for an optimizer that does not use them.
            if (
                self._sharding.is_sharded
                and "master" in slots
                and not _uses_master(optimizer, self._tensors[name], slots)
            ):
                del slots["master"]
            if name not in self._weights.tied_copies and (updated := self._updated(name)):
                arrays |= {f"{slot}/{name}": _held(name, slot, value, updated) for slot, value in slots.items()}
        return Saved(state, arrays)

    def rank_arrays(self) -> Mapping[str, Any]:
        """Each rank's statistics follow its own data, and so do their averages."""
        if self._average is None or paddle.distributed.get_rank() == 0:
            return {}
        average, names = self._average, {tensor: name for name, tensor in self._tensors.items()}
        return {
            f"{_AVERAGE}/{names[tensor]}": averaged
            for tensor, averaged in average.averages()
            if tensor in average.statistics and self._sharding.local_shard(tensor).is_whole
        }

    def check(self, saved: Saved | None) -> Commit:
        if saved is None:
            raise ValueError(f"it has no {self._name}; pass the optimizers as they were saved, in one list or mapping")
        stored: named_state.NamedState = defaultdict(dict)
        for key, array in saved.arrays.items():
            slot, _, name = key.partition("/")
            if name:  # The others are inside the plain values.
                stored[name][slot] = array
        own = {name: updated for name in stored if name in self._tensors and (updated := self._updated(name))}
        state = {
            name: slots for name, slots in stored.items() if name not in self._tensors and self._weights.expects(name)
        }
        state |= {name: {slot: _portion(slot, it, own[name]) for slot, it in stored[name].items()} for name in own}
        restore_state = stage_state(self._optimizer, {name: held.tensor for name, held in own.items()}, state)
        plain = unpacked(saved.state.get("plain_values"), saved.arrays) or {}
        restore_plain_values = stage_plain_values(self._optimizer, plain)
        restore_scheduler = stage_scheduler(self._optimizer, saved.state["scheduler"])
        if saved.state["class"] != (present := type(self._optimizer).__name__):
            warnings.warn(
                f"the checkpoint is from {saved.state['class']}, and goes on with {present}; "
                "if you did not mean that, restore the old config",
                stacklevel=2,
            )

        def restore() -> None:
            restore_state()
            restore_plain_values()
            restore_scheduler()
            if self._updater:
                self._updater.has_unsharded_state = bool(state) and not self._sharding.is_sharded

        return restore

    def report(self, saved: Saved | None) -> None:
        assert saved is not None
        warn_of_new_rates(self._optimizer, saved.state["rates"])
        before = saved.state["settings"]
        changes = {name: _change(before[name], now) for name, now in self._settings().items() if name in before}
        warn_of_changes({name: change for name, change in changes.items() if change})

    def _settings(self) -> dict[str, dict[str, Any]]:
        """For each parameter without `stop_gradient`, by its name in the checkpoint."""
        optimizer = self._optimizer
        if self._updater is None or not self._updater.table.is_from_section:
            return {}
        table = self._updater.table
        names = {id(tensor): name for name, tensor in self._tensors.items()}
        described = describe(optimizer)
        held = self._updater.first_member.shared_arguments(traits_of(type(optimizer)).arguments)
        shared = {key: value for key, value in held.items() if isinstance(value, (int, float))}
        found = {}
        for name, parameter, settings in table.rows:
            if not parameter.stop_gradient:
                row, multiplier = described[name], rate_attribute_of(parameter)
                found[names[id(parameter)]] = {
                    "group": row.group,
                    "optimizer": row.optimizer,
                    "frozen": settings.is_frozen,
                    "factor": settings.layer_factor * (1.0 if paddle.is_tensor(multiplier) else float(multiplier)),
                    "learning rate": row.learning_rate,
                    "weight decay": row.weight_decay,
                    **({} if settings.is_frozen else {**shared, **row.arguments}),
                }
        return found


def _uses_master(optimizer: Any, parameter: paddle.Tensor, slots: Mapping[str, Any]) -> bool:
    updater = updater_of(optimizer)
    member = updater.member_for(parameter).optimizer if updater else optimizer
    has_moved = slots.keys() - {"master", *named_state.EMA_SLOTS} or isinstance(member, paddle.optimizer.SGD)
    return bool(has_moved and keeps_masters(member))


def _is_number(slot: str, shape: Sequence[int]) -> bool:
    return math.prod(shape) == 1 and slot in NUMBER_SLOTS


def _held(name: str, slot: str, value: paddle.Tensor, updated: LocalShard) -> LocalShard:
    """A slot has a value for each element of what is updated, or else belongs to the whole parameter."""
    if value.is_dist() or (updated.tensor.is_dist() and slot != _AVERAGE):
        return LocalShard(local_tensor(value), box_of(value))
    if updated.part is None or (
        value.shape == local_tensor(updated.tensor).shape and not _is_number(slot, value.shape)
    ):
        return LocalShard(value, updated.part)
    if math.prod(value.shape) != 1 and not (updated.is_whole and list(updated.part.shape) == updated.tensor.shape):
        raise ValueError(
            f"the ranks divide {name}, and its {slot} has another shape, so its parts cannot be joined; "
            "choose another optimizer, or shard whole tensors"
        )
    return LocalShard(value, Part.whole(value.shape))


def _portion(slot: str, stored: Stored, updated: LocalShard) -> Any:
    tensor, part = updated
    is_elementwise = part is not None and stored.shape == part.shape and not _is_number(slot, stored.shape)
    if part is None or not is_elementwise or (tensor.is_dist() and slot != _AVERAGE):
        return stored
    return Portion(stored, part, local_tensor(tensor).shape)


def _change(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    keys = [key for key in now if key in before and _text(before[key]) != _text(now[key])]
    if keys == ["learning rate"]:  # That is the rate of the whole group, which has a warning of its own.
        return ""
    return ", ".join(f"{key} from {_text(before[key])} to {_text(now[key])}" for key in keys)


def _text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def stage_scheduler(optimizer: Any, saved: Mapping[str, Any] | None) -> Commit:
    if (scheduler := scheduler_of(optimizer)) is None:
        return nothing
    if saved is None:
        if is_constant(scheduler):
            return nothing
        raise ValueError(
            "it was saved without a scheduler, so it has no step for this optimizer's; "
            "load it under a constant learning rate, and save it again"
        )
    if isinstance(scheduler, Scheduler):
        return scheduler.stage_state(saved)
    moved, step = copy.deepcopy(scheduler), saved["last_epoch"]
    # Paddle's own restore keeps the old config's rate, so a scheduler that needs no metric is stepped there.
    is_paddles = type(scheduler).__module__ == "paddle.optimizer.lr" and not _has_plateau_history(saved)
    if (is_paddles or saved.keys() <= {"last_epoch", "last_lr"}) and isinstance(step, int) and step >= moved.last_epoch:
        for _ in range(step - moved.last_epoch):
            moved.step()
    else:
        moved.set_state_dict(dict(saved))
    return partial(vars(scheduler).update, vars(moved))


def _has_plateau_history(state: Mapping[str, Any]) -> bool:
    nested = (value for value in state.values() if isinstance(value, Mapping))
    return "num_bad_epochs" in state or any(map(_has_plateau_history, nested))


def warn_of_new_rates(optimizer: Any, old_rates: Mapping[str, float]) -> None:
    changes = [
        f"{shown(name)} from {old_rates[name]:.8g} to {rate:.8g}"
        for name, rate in group_lrs(optimizer).items()
        if name in old_rates and not math.isclose(rate, old_rates[name], rel_tol=1e-7)
    ]
    if changes:
        warnings.warn(
            f"the present config changes the learning rate at the saved step: {', '.join(changes)}. "
            "If you did not mean that, restore the old config",
            stacklevel=3,
        )
