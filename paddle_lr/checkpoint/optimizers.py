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
from ..optim.rules.sgd import SGD
from ..optim.settings.description import describe, group_lrs
from ..optim.settings.table import updater_of
from ..optim.state import EMA_SLOTS, MASTER, NamedState, plain_values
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

_AVERAGE, _UPDATES = EMA_SLOTS


class OptimizerState(Component):
    is_per_stage = True

    def __init__(self, optimizer: Any, name: str, weights: Weights) -> None:
        self._optimizer = innermost(optimizer)
        self._name = name
        self._weights = weights
        self._tensors = weights.tensors
        self._updater = updater_of(optimizer)
        self._average = self._updater.average if self._updater else None
        self._sharding = sharding_of(optimizer)

    def _updated(self, name: str) -> LocalShard | None:
        """Return the shard that this rank updates. Every rank averages the statistics, whoever updates the layer."""
        tensor = self._tensors[name]
        is_statistic = self._average is not None and tensor in self._average.statistics
        return self._sharding.local_shard(tensor) if is_statistic else self._sharding.updated(tensor)

    def dump(self) -> Saved:
        optimizer = self._optimizer
        scheduler = scheduler_of(optimizer)
        state: dict[str, Any] = {
            "class": type(optimizer).__name__,
            "scheduler": None if scheduler is None else as_json(scheduler.state_dict(), "the scheduler's state"),
            "rates": group_lrs(optimizer),
            "settings": self._settings(),
        }
        arrays: dict[str, Any] = {}
        plain = plain_values(optimizer.state_dict())
        if plain:
            state["plain_values"] = packed(plain, "the optimizer's state", arrays)
        for name, slots in state_of(optimizer, self._tensors).items():
            # Sharding makes master weights at once, and even for an optimizer that does not use them.
            if (
                self._sharding.is_sharded
                and MASTER in slots
                and not _uses_master(optimizer, self._tensors[name], slots)
            ):
                del slots[MASTER]
            if name in self._weights.tied_copies:
                continue
            updated = self._updated(name)
            if updated:
                for slot, value in slots.items():
                    arrays[f"{slot}/{name}"] = _shard_of_slot(name, slot, value, updated)
        return Saved(state, arrays)

    def rank_arrays(self) -> Mapping[str, Any]:
        """Return the averages of this rank's statistics, which follow its own data."""
        if self._average is None or paddle.distributed.get_rank() == 0:
            return {}
        average = self._average
        names = {tensor: name for name, tensor in self._tensors.items()}
        return {
            f"{_AVERAGE}/{names[tensor]}": averaged
            for tensor, averaged in average.averages()
            if tensor in average.statistics and self._sharding.local_shard(tensor).is_whole
        }

    def check(self, saved: Saved | None) -> Commit:
        if saved is None:
            raise ValueError(f"it has no {self._name}; pass the optimizers as they were saved, in one list or mapping")
        stored = _slots_by_parameter(saved.arrays)
        # `stage_state` refuses the state of parameters that the model lacks.
        state = {
            name: slots for name, slots in stored.items() if name not in self._tensors and self._weights.expects(name)
        }
        tensors = {}
        for name, slots in stored.items():
            updated = self._updated(name) if name in self._tensors else None
            if updated:
                tensors[name] = updated.tensor
                state[name] = {slot: _portion(slot, array, updated) for slot, array in slots.items()}
        restore_state = stage_state(self._optimizer, tensors, state)
        plain = unpacked(saved.state.get("plain_values"), saved.arrays) or {}
        restore_plain_values = stage_plain_values(self._optimizer, plain)
        restore_scheduler = stage_scheduler(self._optimizer, saved.state["scheduler"])
        current_class = type(self._optimizer).__name__
        if saved.state["class"] != current_class:
            warnings.warn(
                f"the checkpoint is from {saved.state['class']}, and continues with {current_class}; "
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
        """Return the settings of each parameter without `stop_gradient`, by its name in the checkpoint."""
        optimizer = self._optimizer
        if self._updater is None or not self._updater.table.is_from_section:
            return {}
        table = self._updater.table
        names = {id(tensor): name for name, tensor in self._tensors.items()}
        described = describe(optimizer)
        arguments = self._updater.first_member.shared_arguments(traits_of(type(optimizer)).arguments)
        shared = {key: value for key, value in arguments.items() if isinstance(value, (int, float))}
        by_name = {}
        for name, parameter, settings in table.rows:
            if parameter.stop_gradient:
                continue
            row = described[name]
            multiplier = rate_attribute_of(parameter)
            entry = {
                "group": row.group,
                "optimizer": row.optimizer,
                "frozen": settings.is_frozen,
                "factor": settings.layer_factor * (1.0 if paddle.is_tensor(multiplier) else float(multiplier)),
                "learning rate": row.learning_rate,
                "weight decay": row.weight_decay,
            }
            if not settings.is_frozen:
                entry |= {**shared, **row.arguments}
            by_name[names[id(parameter)]] = entry
        return by_name


def _slots_by_parameter(arrays: Mapping[str, Any]) -> NamedState:
    state: NamedState = defaultdict(dict)
    for key, array in arrays.items():
        slot, _, name = key.partition("/")
        if name:  # The others are inside the plain values.
            state[name][slot] = array
    return state


def _uses_master(optimizer: Any, parameter: paddle.Tensor, slots: Mapping[str, Any]) -> bool:
    updater = updater_of(optimizer)
    member = updater.member_for(parameter).optimizer if updater else optimizer
    has_moved = slots.keys() - {MASTER, *EMA_SLOTS} or isinstance(member, (paddle.optimizer.SGD, SGD))
    return bool(has_moved and keeps_masters(member))


def _is_number(slot: str, shape: Sequence[int]) -> bool:
    return math.prod(shape) == 1 and slot in NUMBER_SLOTS


def _shard_of_slot(name: str, slot: str, value: paddle.Tensor, updated: LocalShard) -> LocalShard:
    """Return a slot as a shard. It has a value for each element of `updated`, or belongs to the whole parameter."""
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
    scheduler = scheduler_of(optimizer)
    if scheduler is None:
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
    moved = copy.deepcopy(scheduler)
    step = saved["last_epoch"]
    # Paddle's own restore keeps the old config's rate, so a scheduler that needs no metric is stepped there.
    is_paddles = type(scheduler).__module__ == "paddle.optimizer.lr" and not _has_plateau_history(saved)
    has_only_position = saved.keys() <= {"last_epoch", "last_lr"}
    if (is_paddles or has_only_position) and isinstance(step, int) and step >= moved.last_epoch:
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
            f"the current config changes the learning rate at the saved step: {', '.join(changes)}. "
            "If you did not mean that, restore the old config",
            stacklevel=3,
        )
