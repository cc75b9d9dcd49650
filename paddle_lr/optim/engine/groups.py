"""The arguments of our optimizers, and the groups in their `parameters`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from ...config import values
from ...config.arguments import check_keys
from ...config.errors import Place, argument
from ...config.settings import DECAY
from ...paddle_internals.optimizers import coefficient_of


@dataclass(frozen=True, eq=False)
class Group:
    """`arguments` are all those of the optimizer. Without a `grad_clip` of its own, a group shares the optimizer's."""

    arguments: Mapping[str, Any]
    rate_multiplier: float = 1.0
    grad_clip: Any = None


def read_decay(decay: Any, place: Place) -> float:
    if isinstance(decay, paddle.regularizer.L1Decay):
        raise place.error("this optimizer has its own weight decay, which cannot be L1; give a number or L2")
    if isinstance(decay, paddle.regularizer.L2Decay):
        decay = coefficient_of(decay)
    return 0.0 if decay is None else values.rate(decay, place)


def _function_or_none(value: Any, place: Place) -> Any:
    return None if value is None else values.function(value, place)


_FLAGS = ("adapt", "always_adapt", "exclude_1d", "lazy_mode", "momentum_correction", "nesterov", "orthogonalize")
# An argument means the same in every optimizer that has it.
CHECKS: Mapping[str, values.Check] = {
    **dict.fromkeys((*_FLAGS, "trust_clip"), values.flag),
    **dict.fromkeys(("beta1", "beta2", "adam_beta1", "adam_beta2"), values.below_one),
    **dict.fromkeys(("epsilon", "adam_epsilon", "eta"), values.rate),
    **dict.fromkeys(("apply_decay_param_fun", "exclude_from_weight_decay_fn", "lr_ratio"), _function_or_none),
    **dict.fromkeys((DECAY, "lamb_weight_decay"), read_decay),
    "momentum": values.share,
    "rescale_grad": values.positive,
    "ns_steps": values.whole(1),
    "adjust_lr": lambda value, place: values.one_of(("match_rms_adamw", "original"), value, place),
}


def checked(arguments: Mapping[str, Any], place: Place) -> dict[str, Any]:
    return {key.removeprefix("lamb_"): CHECKS[key](value, place.at(key)) for key, value in arguments.items()}


def read_groups(parameters: Iterable[Any] | None, default: Group, keys: Collection[str]) -> dict[paddle.Tensor, Group]:
    """`keys` are the arguments that a group may set."""
    place = argument("parameters")
    if parameters is None or paddle.is_tensor(parameters) or isinstance(parameters, (Mapping, set)):
        raise place.error("expected a list of tensors, or a list of groups")
    groups: dict[paddle.Tensor, Group] = {}
    for index, entry in enumerate(parameters):
        group, members = (
            _read_group(entry, default, keys, place.at(index)) if isinstance(entry, Mapping) else (default, [entry])
        )
        for parameter in members:
            if not paddle.is_tensor(parameter):
                raise place.at(index).error(f"expected a tensor, got {type(parameter).__name__}")
            if groups.setdefault(parameter, group) is not group:
                raise place.at(index).error(f"{parameter.name} is in another group too; keep it in one")
    if not groups:
        raise place.error("there is nothing to optimize; pass model.parameters()")
    return groups


def _read_group(entry: Mapping[str, Any], default: Group, keys: Collection[str], place: Place) -> tuple[Group, Any]:
    check_keys(entry, ("params", "learning_rate", "grad_clip", *keys), ["params"], place)
    group = Group(
        {**default.arguments, **checked({key: entry[key] for key in keys if key in entry}, place)},
        values.rate(entry.get("learning_rate", 1.0), place.at("learning_rate")),
        values.function(entry["grad_clip"] or list, place.at("grad_clip")) if "grad_clip" in entry else None,
    )
    return group, [entry["params"]] if paddle.is_tensor(entry["params"]) else entry["params"]
