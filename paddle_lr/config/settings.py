"""What a section and its groups both may say: a weight decay, an optimizer, and settings that follow a schedule."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from . import values
from .arguments import check_keys
from .errors import Place

DEFAULT = "default"
PEAK = "peak_lr"
DECAY = "weight_decay"
DECAY_KINDS = ("L1", "L2", "L1Decay", "L2Decay")
SCHEDULABLE_ARGUMENTS = ("momentum", "beta1")


class SettingName(NamedTuple):
    """`owner` is the group that wrote the setting, or `default` for the section."""

    owner: str
    key: str


@dataclass(frozen=True)
class Scheduled:
    """A setting that is written as `{phases: [...]}`."""

    name: SettingName
    written: Mapping[str, Any]
    place: Place


@dataclass(frozen=True)
class Decay:
    strength: float | Scheduled
    is_l1: bool
    place: Place


@dataclass(frozen=True)
class OptimizerChoice:
    """Which `arguments` are valid depends on the class, so the builder checks them."""

    written: Mapping[str, Any]
    arguments: Mapping[str, Any]
    place: Place


def is_scheduled(cfg: Any) -> bool:
    return isinstance(cfg, Mapping) and "phases" in cfg


def read_decay(cfg: Any, owner: str, place: Place) -> Decay | None:
    if cfg is None:
        return None
    if isinstance(cfg, list):
        raise place.error("expected a number, or `{phases: [...]}` for a schedule; got a list")
    is_l1 = False
    strength_place = place
    if isinstance(cfg, Mapping) and not is_scheduled(cfg):
        check_keys(cfg, ("name", "value", "phases"), ("name", "value"), place)
        kind = values.one_of(DECAY_KINDS, cfg["name"], place.at("name"), "weight decay")
        is_l1 = kind.startswith("L1")
        cfg = cfg["value"]
        strength_place = place.at("value")
    if is_scheduled(cfg):
        return Decay(_scheduled(cfg, SettingName(owner, DECAY), strength_place), is_l1, place)
    return Decay(values.rate(cfg, strength_place), is_l1, place)


def read_arguments(
    cfg: Mapping[str, Any], reserved_keys: Collection[str], owner: str, place: Place
) -> Mapping[str, Any]:
    """Return the keys of `cfg` that are for the optimizer."""
    arguments = {key: value for key, value in cfg.items() if key not in reserved_keys}
    for key in SCHEDULABLE_ARGUMENTS:
        if is_scheduled(arguments.get(key)):
            arguments[key] = _scheduled(arguments[key], SettingName(owner, key), place.at(key))
    return MappingProxyType(arguments)


def _scheduled(cfg: Mapping[str, Any], name: SettingName, place: Place) -> Scheduled:
    check_keys(cfg, ("phases", "repeat"), (), place)
    phases = values.list_of(values.mapping)(cfg["phases"], place.at("phases"))
    if phases and "shape" in phases[0] and "from" not in phases[0]:
        raise place.at("phases", 0, "from").error(f"this key is missing; it is the {name.key} at the first step")
    for index, phase in enumerate(phases):
        if name.key != DECAY and phase.get("shape") in ("linear", "cosine", "polynomial", "sqrt") and "to" not in phase:
            place.at("phases", index).warn(
                f"has no `to`, so {name.key} falls to 0; write where it should end", "zero-rate"
            )
    return Scheduled(name, cfg, place)
