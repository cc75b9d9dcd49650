"""A section's `groups`, checked as far as they can be without a model or an optimizer's class."""

from __future__ import annotations

import graphlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from . import durations, values
from .arguments import check_keys, require_key
from .errors import ConfigError, Place, nearest, shown
from .placed import Located
from .settings import DECAY, DEFAULT, PEAK, Decay, OptimizerChoice, read_arguments, read_decay

SELECTING_KEYS = ("params", "regex", "types")
_TRAINING_KEYS = ("learning_rate", PEAK, DECAY, "layer_decay", "optimizer")
GROUP_KEYS = (*SELECTING_KEYS, *_TRAINING_KEYS, "frozen", "freeze_statistics", "inherit")
_REF_KEYS = ("ref", "scale", "delay")


@dataclass(frozen=True)
class Ref:
    """A learning rate that follows another group's. What `delay` means depends on the run."""

    target: str
    scale: float
    delay: Any
    place: Place


@dataclass(frozen=True)
class LayerDecay:
    """`layers` are classes, and `numbered` the words before the layers' numbers. Without either, those are searched."""

    rate: float
    place: Place
    layers: tuple[str, ...] = ()
    numbered: tuple[str, ...] = ()
    count: int | None = None


@dataclass(frozen=True)
class Group:
    """`is_frozen` is for the whole run, and `frozen_for` a duration. `must_train` says that `frozen: false` is written.

    If it `inherits`, each parameter gets what the group does not write from the first other group that matches it.
    """

    name: str
    place: Place
    globs: tuple[str, ...]
    patterns: tuple[re.Pattern[str], ...]
    types: tuple[str, ...]
    learning_rate: Located | Ref | None
    peak: float | None
    decay: Decay | None
    layer_decay: LayerDecay | None
    optimizer: OptimizerChoice | None
    arguments: Mapping[str, Any]
    is_frozen: bool
    frozen_for: Located | None
    must_train: bool
    freeze_statistics: bool | None
    inherits: bool

    @property
    def inherits_rate(self) -> bool:
        return self.inherits and self.learning_rate is None and self.peak is None

    @property
    def starts_frozen(self) -> bool:
        return self.is_frozen or self.frozen_for is not None


def read_groups(cfg: Any, place: Place) -> Mapping[str, Group]:
    groups = {name: _read_group(name, group, place.at(name)) for name, group in values.mapping(cfg, place).items()}
    for group in groups.values():
        if isinstance(group.learning_rate, Ref):
            _check_target(group.name, group.learning_rate, groups)
        if group.optimizer and not group.inherits and any(other.inherits for other in groups.values()):
            raise group.place.at("optimizer").error(
                "cannot be passed on to the groups with `inherit`; write `inherit: true` in this group too"
            )
    return MappingProxyType(groups)


def in_dependency_order(groups: Mapping[str, Group]) -> list[Group]:
    """Order the groups so that each comes after the one that its rate follows."""
    referred = {
        name: [group.learning_rate.target] if isinstance(group.learning_rate, Ref) else []
        for name, group in groups.items()
    }
    try:
        return [groups[name] for name in graphlib.TopologicalSorter(referred).static_order() if name != DEFAULT]
    except graphlib.CycleError as error:
        members = error.args[1][::-1]
        problem = (
            f"these groups refer to each other in a cycle: {' -> '.join(map(shown, members))}; "
            "give one of them its own learning rate"
        )
        raise groups[members[0]].place.at("learning_rate", "ref").error(problem) from None


def _read_group(name: Any, cfg: Any, place: Place) -> Group:
    if not isinstance(name, str):
        raise place.error(f"a group's name must be text; put {shown(name)} in quotes")
    if name == DEFAULT:
        raise place.error(
            "this name is for the parameters outside all groups, which get the section's own settings; "
            "choose another name"
        )
    if values.mapping(cfg, place).keys().isdisjoint(SELECTING_KEYS):
        require_key(cfg, "params", place, others=SELECTING_KEYS[1:])
    regex = cfg.get("regex", [])
    if "regex" in cfg and not regex and regex != "":
        raise place.at("regex").error('expected regular expressions in quotes, such as ["norm|bias"]')
    is_frozen, frozen_for = _read_freeze(cfg.get("frozen", False), place.at("frozen"))
    statistics = cfg.get("freeze_statistics")
    patterns = [regex] if isinstance(regex, str) else regex
    group = Group(
        name=name,
        place=place,
        globs=_texts(cfg, "params", place, 'globs in quotes, such as ["encoder.*"]'),
        patterns=tuple(values.list_of(values.regex)(patterns, place.at("regex"))),
        types=_texts(cfg, "types", place, "class names of layers, such as [LayerNorm, Embedding]"),
        learning_rate=_read_rate(cfg.get("learning_rate"), place.at("learning_rate")),
        peak=None if cfg.get(PEAK) is None else values.rate(cfg[PEAK], place.at(PEAK)),
        decay=read_decay(cfg.get(DECAY), name, place.at(DECAY)),
        layer_decay=_read_layer_decay(cfg.get("layer_decay"), place.at("layer_decay")),
        optimizer=_read_optimizer(cfg.get("optimizer"), name, place.at("optimizer")),
        arguments=read_arguments(cfg, GROUP_KEYS, name, place),
        is_frozen=is_frozen,
        frozen_for=frozen_for,
        must_train="frozen" in cfg and not is_frozen and frozen_for is None,
        freeze_statistics=None if statistics is None else values.flag(statistics, place.at("freeze_statistics")),
        inherits=values.flag(cfg.get("inherit", False), place.at("inherit")),
    )
    for key in _TRAINING_KEYS:
        if group.is_frozen and cfg.get(key) is not None:
            place.at(key).warn("has no effect in a frozen group; remove it", "no-effect")
    if group.freeze_statistics and not group.starts_frozen:
        place.at("freeze_statistics").warn(
            "has no effect without `frozen: true`; add that, or remove this key", "no-effect"
        )
    return group


def _read_freeze(value: Any, place: Place) -> tuple[bool, Located | None]:
    """Return whether the group is frozen for the whole run, and else the duration, if there is one."""
    if durations.has_unit(value):
        return False, Located(value, place)
    try:
        return values.flag(value, place), None
    except ConfigError:
        raise place.error(
            f"expected true, false, or a duration such as `2 epochs` or `10%`; got {shown(value)}"
        ) from None


def _texts(cfg: Mapping[str, Any], key: str, place: Place, expected: str) -> tuple[str, ...]:
    if key not in cfg:
        return ()
    texts = [cfg[key]] if isinstance(cfg[key], str) else cfg[key]
    if not isinstance(texts, (list, tuple)) or not texts or not all(isinstance(text, str) for text in texts):
        raise place.at(key).error(f"expected {expected}; got {shown(texts)}")
    return tuple(texts)


def _read_rate(cfg: Any, place: Place) -> Located | Ref | None:
    is_ref = isinstance(cfg, Mapping) and ("ref" in cfg or ("name" not in cfg and any(key in cfg for key in _REF_KEYS)))
    if not is_ref:
        return None if cfg is None else Located(cfg, place)
    check_keys(cfg, _REF_KEYS, ["ref"], place)
    return Ref(str(cfg["ref"]), values.rate(cfg.get("scale", 1), place.at("scale")), cfg.get("delay", 0), place)


def _check_target(name: str, ref: Ref, groups: Mapping[str, Group]) -> None:
    target = ref.target
    place = ref.place.at("ref")
    if target != DEFAULT and target not in groups:
        names = [DEFAULT, *(other for other in groups if other != name)]
        raise place.error(f"unknown group {shown(target)}{nearest(target, names)}; there are {shown(names)}")
    if target != DEFAULT and groups[target].is_frozen:
        raise place.error(
            f"the group {shown(target)} is frozen, and has no learning rate to follow; name another group"
        )
    if (
        target != DEFAULT
        and groups[target].inherits_rate
        and any(other.learning_rate for other in groups.values() if not other.inherits)
    ):
        raise place.error(
            f"the parameters of {shown(target)} inherit their learning rates, so there is no one rate to follow; "
            "name the group that they inherit from"
        )


def _read_layer_decay(cfg: Any, place: Place) -> LayerDecay | None:
    if cfg is None:
        return None
    if not isinstance(cfg, Mapping):
        return LayerDecay(_layer_rate(cfg, place), place)
    check_keys(cfg, ("rate", "layers", "numbered", "count"), ["rate"], place)
    if "layers" not in cfg and "numbered" not in cfg:
        raise place.at("layers").error("this key is missing; name the class of the blocks, such as BasicBlock")
    for key in ("numbered", "count"):
        if key in cfg and "layers" in cfg:
            raise place.at(key).error(
                "cannot stand beside `layers`, which counts the layers by their class; keep one of them"
            )
    return LayerDecay(
        _layer_rate(cfg["rate"], place.at("rate")),
        place,
        _texts(cfg, "layers", place, "class names of layers, such as TransformerEncoderLayer"),
        _texts(cfg, "numbered", place, "the word before a layer's number in a name, such as blocks"),
        values.whole(1)(cfg["count"], place.at("count")) if "count" in cfg else None,
    )


def _layer_rate(value: Any, place: Place) -> float:
    return values.share(values.positive(value, place), place)


def _read_optimizer(cfg: Any, owner: str, place: Place) -> OptimizerChoice | None:
    if cfg is None:
        return None
    cfg = {"name": cfg} if isinstance(cfg, str) else values.mapping(cfg, place)
    for key in ("learning_rate", DECAY):
        if key in cfg:
            raise place.at(key).error("belongs to the group; write it beside `optimizer`, and not inside it")
    if "grad_clip" in cfg:
        raise place.at("grad_clip").error(
            "belongs to the section, which has one clip for all its optimizers; move it there"
        )
    return OptimizerChoice(cfg, read_arguments(cfg, ["name"], owner, place), place)
