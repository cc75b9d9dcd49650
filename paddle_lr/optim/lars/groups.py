"""The `parameters` argument of LARS, as a slot for each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import paddle

from ...config import values
from ...config.arguments import check_keys
from ...config.errors import Place, argument
from ...paddle_internals.optimizers import coefficient_of
from .slot import Group, Slot

_KEYS = ("params", "learning_rate", "momentum", "weight_decay", "adapt", "grad_clip")


def read_decay(decay: Any, place: Place) -> float:
    if isinstance(decay, paddle.regularizer.L1Decay):
        raise place.error("LARS has its own decay, which cannot be L1; give a number or L2")
    if isinstance(decay, paddle.regularizer.L2Decay):
        decay = coefficient_of(decay)
    return 0.0 if decay is None else values.rate(decay, place)


def read_slots(parameters: Iterable[Any] | None, default: Group, exclude_1d: bool) -> dict[paddle.Tensor, Slot]:
    place = argument("parameters")
    if parameters is None or paddle.is_tensor(parameters) or isinstance(parameters, (Mapping, set)):
        raise place.error("expected a list of tensors, or a list of groups")
    slots: dict[paddle.Tensor, Slot] = {}
    for index, entry in enumerate(parameters):
        group, members = (
            _read_group(entry, default, place.at(index)) if isinstance(entry, Mapping) else (default, [entry])
        )
        for parameter in members:
            if not paddle.is_tensor(parameter):
                raise place.at(index).error(f"expected a tensor, got {type(parameter).__name__}")
            slot = Slot(parameter, group, is_plain=exclude_1d and parameter.ndim <= 1)
            if slots.setdefault(parameter, slot).group is not group:
                raise place.at(index).error(f"{parameter.name} is in another group too")
    if not slots:
        raise place.error("there is nothing to optimize")
    return slots


def _read_group(entry: Mapping[str, Any], default: Group, place: Place) -> tuple[Group, Iterable[Any]]:
    check_keys(entry, _KEYS, ["params"], place)
    group = Group(
        values.rate(entry.get("learning_rate", 1.0), place.at("learning_rate")),
        values.share(entry.get("momentum", default.momentum), place.at("momentum")),
        read_decay(entry.get("weight_decay", default.weight_decay), place.at("weight_decay")),
        values.flag(entry.get("adapt", True), place.at("adapt")),
        values.function(entry["grad_clip"] or list, place.at("grad_clip")) if "grad_clip" in entry else None,
    )
    return group, [entry["params"]] if paddle.is_tensor(entry["params"]) else entry["params"]
