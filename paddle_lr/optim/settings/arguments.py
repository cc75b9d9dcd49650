"""The arguments of our optimizers, and the groups in their `parameters`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import paddle

from ...config import values
from ...config.arguments import check_keys
from ...config.errors import Place, argument
from ...config.settings import DECAY, DEFAULT
from ...paddle_internals.optimizers import coefficient_of
from ..kernels.arguments import DTYPES
from .table import Row, Settings, Table

Checks = Mapping[str, values.Check]


def read_decay(decay: Any, place: Place) -> float:
    if isinstance(decay, paddle.regularizer.L1Decay):
        raise place.error("this optimizer has its own weight decay, which cannot be L1; give a number or L2")
    if isinstance(decay, paddle.regularizer.L2Decay):
        decay = coefficient_of(decay)
    return 0.0 if decay is None else values.rate(decay, place)


class L1Strength(float):
    """A weight decay that is L1. Any other number is L2, or decoupled."""


def read_l1_or_l2(decay: Any, place: Place) -> float:
    if isinstance(decay, paddle.regularizer.L1Decay):
        return L1Strength(values.rate(coefficient_of(decay), place))
    return read_decay(decay, place)


def _function_or_none(value: Any, place: Place) -> Any:
    return None if value is None else values.function(value, place)


_FLAGS = ("adapt", "always_adapt", "exclude_1d", "lazy_mode", "momentum_correction", "nesterov", "orthogonalize")
# An argument means the same in every optimizer that has it.
CHECKS: Checks = {
    **dict.fromkeys((*_FLAGS, "trust_clip", "use_multi_tensor", "use_nesterov"), values.flag),
    **dict.fromkeys(("beta1", "beta2", "adam_beta1", "adam_beta2"), values.below_one),
    **dict.fromkeys(("epsilon", "adam_epsilon", "eta"), values.rate),
    **dict.fromkeys(("apply_decay_param_fun", "exclude_from_weight_decay_fn", "lr_ratio"), _function_or_none),
    **dict.fromkeys((DECAY, "lamb_weight_decay"), read_decay),
    "momentum": values.share,
    "rescale_grad": values.positive,
    "ns_dtype": lambda value, place: value and values.one_of(DTYPES, value, place, "dtype"),
    "ns_steps": values.whole(1),
    "adjust_lr": lambda value, place: values.one_of(("match_rms_adamw", "original"), value, place),
}


def checked(arguments: Mapping[str, Any], checks: Checks, place: Place) -> dict[str, Any]:
    return {key.removeprefix("lamb_"): checks[key](value, place.at(key)) for key, value in arguments.items()}


def table_for_groups(parameters: Iterable[Any] | None, optimizer_name: str, checks: Checks) -> Table:
    """Read the argument `parameters` of an optimizer. `checks` has the arguments that a group may set."""
    place = argument("parameters")
    if parameters is None or paddle.is_tensor(parameters) or isinstance(parameters, (Mapping, set, paddle.nn.Layer)):
        raise place.error("expected a list of tensors, such as model.parameters(), or a list of groups")
    default = Settings(DEFAULT, optimizer_name)
    settings_of: dict[paddle.Tensor, Settings] = {}
    for index, entry in enumerate(parameters):
        if isinstance(entry, Mapping):
            settings = _read_group(entry, Settings(str(index), optimizer_name), checks, place.at(index))
            tensors = [entry["params"]] if paddle.is_tensor(entry["params"]) else entry["params"]
        else:
            settings = default
            tensors = [entry]
        for parameter in tensors:
            if not paddle.is_tensor(parameter):
                raise place.at(index).error(f"expected a tensor, got {type(parameter).__name__}")
            if settings_of.setdefault(parameter, settings) is not settings:
                raise place.at(index).error(f"{parameter.name} is in another group too; keep it in one")
    if not settings_of:
        raise place.error("there is nothing to optimize; pass model.parameters()")
    rows = [Row(parameter.name, parameter, settings) for parameter, settings in settings_of.items()]
    return Table(rows, is_from_section=False)


def _read_group(entry: Mapping[str, Any], settings: Settings, checks: Checks, place: Place) -> Settings:
    check_keys(entry, ("params", "learning_rate", "grad_clip", *checks), ["params"], place)
    arguments = checked({key: entry[key] for key in checks if key in entry}, checks, place)
    multiplier = values.rate(entry.get("learning_rate", 1.0), place.at("learning_rate"))
    clip = None
    if "grad_clip" in entry:  # With None there, the group gets a "clip" that changes nothing.
        clip = values.function(entry["grad_clip"] or list, place.at("grad_clip"))
    return replace(settings, layer_factor=multiplier, arguments=arguments, clip=clip)
