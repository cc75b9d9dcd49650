"""The `OPTIMIZER` section, parsed once. The scheduler, the optimizer and the command all read this."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from . import values
from .arguments import check_keys
from .errors import Place, shown
from .groups import Group, Ref, read_groups
from .placed import SECTION, Implied, Located, place_of
from .settings import DECAY, DEFAULT, PEAK, Decay, OptimizerChoice, Scheduled, is_scheduled, read_arguments, read_decay

_BY_NAME = "no_weight_decay_name"
_BY_RANK = "one_dim_param_no_weight_decay"
ACCUMULATE = "accumulate"
SECTION_KEYS = ("name", "learning_rate", PEAK, DECAY, "grad_clip", "groups", "scale_lr", ACCUMULATE, _BY_NAME, _BY_RANK)
# It is the section's, unless the optimizer's constructor has an argument of this name.
EMA = "ema"
CLIPS = ("ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue")


@dataclass(frozen=True)
class Clip:
    name: str
    limit: float
    per_group: bool
    place: Place


@dataclass(frozen=True)
class Ema:
    decay: float
    warmup: bool


@dataclass(frozen=True)
class Exemptions:
    """The parameters without weight decay: those with one of `name_parts`, and with `one_dim` those of rank 0 or 1."""

    name_parts: tuple[str, ...]
    one_dim: bool
    place: Place
    are_implied: bool


@dataclass(frozen=True)
class BatchScaling:
    reference_batch_size: int
    is_linear: bool
    place: Place

    def factor(self, global_batch_size: int | None) -> float:
        if global_batch_size is None:
            raise self.place.error(
                "needs the samples of one update over all ranks; pass global_batch_size= to the builder"
            )
        ratio = global_batch_size / self.reference_batch_size
        return ratio if self.is_linear else math.sqrt(ratio)


@dataclass(frozen=True)
class Section:
    """What only an optimizer needs is parsed when it is first read, so that a mistake there spares the schedule."""

    written: Mapping[str, Any]
    place: Place
    optimizer: OptimizerChoice
    groups: Mapping[str, Group]
    scale_lr: BatchScaling | None

    @classmethod
    def read(cls, cfg: Any, place: Place) -> Section:
        arguments = read_arguments(values.mapping(cfg, place), SECTION_KEYS, DEFAULT, place)
        optimizer = OptimizerChoice(cfg, arguments, place)
        groups = read_groups(cfg.get("groups") or {}, place.at("groups"))
        return cls(cfg, place, optimizer, groups, _read_scaling(cfg.get("scale_lr"), place.at("scale_lr")))

    @property
    def names_optimizer(self) -> bool:
        return "name" in self.written

    @property
    def learning_rate(self) -> Located:
        return Located(self.written.get("learning_rate"), self.place.at("learning_rate"))

    @cached_property
    def peak(self) -> float | None:
        """The highest value to which the default schedule is scaled."""
        value = self.written.get(PEAK)
        return None if value is None else values.rate(value, self.place.at(PEAK))

    @cached_property
    def accumulate(self) -> int | None:
        return read_accumulate(self.written, self.place)

    def require_accumulate(self, size: int, owner: str) -> None:
        """Refuse another `accumulate` than the `size` that `owner`, a key of the host, gives."""
        if self.accumulate not in (None, size):
            raise self.place.at(ACCUMULATE).error(
                f"is {self.accumulate}, but {owner} makes it {size}; remove this key, and set that one"
            )

    @cached_property
    def decay(self) -> Decay | None:
        return read_decay(self.written.get(DECAY), DEFAULT, self.place.at(DECAY))

    @cached_property
    def exemptions(self) -> Exemptions:
        cfg = self.written.get(_BY_NAME)
        place = self.place.at(_BY_NAME)
        if cfg is None:
            cfg = []
        texts = cfg if isinstance(cfg, (list, tuple)) else [cfg]
        if not all(isinstance(text, str) for text in texts):
            raise place.error(f"expected parts of names, separated by spaces; got {shown(cfg)}")
        one_dim = values.flag(self.written.get(_BY_RANK, False), self.place.at(_BY_RANK))
        name_parts = tuple(" ".join(texts).replace(",", " ").split())
        return Exemptions(name_parts, one_dim, place, are_implied=isinstance(cfg, Implied))

    @cached_property
    def clip(self) -> Clip | None:
        cfg = self.written.get("grad_clip")
        place = self.place.at("grad_clip")
        if cfg is None:
            return None
        check_keys(cfg, ("name", "value", "per_group"), ("name", "value"), place)
        name = values.one_of(CLIPS, cfg["name"], place.at("name"), "gradient clip")
        per_group = values.flag(cfg.get("per_group", False), place.at("per_group"))
        if per_group and not self.groups:
            place.at("per_group").warn("has no effect without groups; remove it", "no-effect")
        return Clip(name, float(values.positive(cfg["value"], place.at("value"))), per_group, place)

    @cached_property
    def ema(self) -> Ema | None:
        cfg = self.written.get(EMA)
        place = self.place.at(EMA)
        if cfg is None or cfg is False:
            return None
        if cfg is True:
            cfg = {}
        if not isinstance(cfg, Mapping):
            raise place.error(f"expected a mapping such as {{decay: 0.9998}}, got {shown(cfg)}")
        check_keys(cfg, ("decay", "warmup"), (), place)
        decay = values.below_one(cfg.get("decay", 0.9999), place.at("decay"))
        return Ema(decay, values.flag(cfg.get("warmup", True), place.at("warmup")))

    @cached_property
    def scheduled(self) -> tuple[Scheduled, ...]:
        """The settings besides the learning rates that change over the run."""
        return tuple(setting for setting in self._settings() if isinstance(setting, Scheduled))

    def _settings(self) -> Iterator[Any]:
        cfg = self.written.get(DECAY)
        if (is_scheduled(cfg) or (isinstance(cfg, Mapping) and is_scheduled(cfg.get("value")))) and self.decay:
            yield self.decay.strength
        yield from self.optimizer.arguments.values()
        for group in self.groups.values():
            if not group.is_frozen:
                yield group.decay and group.decay.strength
                yield from (group.optimizer or group).arguments.values()

    @property
    def needs_section_scheduler(self) -> bool:
        return bool(self.groups or self.scale_lr or self.scheduled) or self.peak is not None

    @cached_property
    def timing(self) -> Any:
        """A value that is equal for two sections whose schedulers can stand in for each other."""
        rates = {
            name: [group.is_frozen, _as_written(group.frozen_for), _as_written(group.learning_rate), group.peak]
            for name, group in self.groups.items()
        }
        settings = {setting.name: setting.written for setting in self.scheduled}
        return _snapshot([self.learning_rate.value, self.peak, self.written.get("scale_lr"), rates, settings])


def read_accumulate(section: Mapping[str, Any], place: Place) -> int | None:
    value = section.get(ACCUMULATE)
    return None if value is None else values.whole(1)(value, place.at(ACCUMULATE))


def accumulate_in(config: Mapping[str, Any]) -> int | None:
    """Return the `accumulate` of a whole config. The length of the run depends on it, so it is read first."""
    section = config.get(SECTION)
    if not isinstance(section, Mapping):
        return None
    return read_accumulate(section, place_of(section, place_of(config, Place()).at(SECTION)))


def _read_scaling(cfg: Any, place: Place) -> BatchScaling | None:
    if cfg is None:
        return None
    check_keys(values.mapping(cfg, place), ("reference_batch_size", "rule"), ["reference_batch_size"], place)
    reference = values.whole(1)(cfg["reference_batch_size"], place.at("reference_batch_size"))
    rule = values.one_of(("linear", "sqrt"), cfg.get("rule", "linear"), place.at("rule"), "rule")
    return BatchScaling(reference, rule == "linear", place)


def _as_written(rate: Located | Ref | None) -> Any:
    if isinstance(rate, Ref):
        return [rate.target, rate.scale, rate.delay]
    return None if rate is None else rate.value


def _snapshot(value: Any, depth: int = 0) -> Any:
    """Copy the containers. Functions are kept, as a copy of one need not equal it."""
    if depth > 100 or isinstance(value, str) or not isinstance(value, Iterable):
        return value
    if isinstance(value, Mapping):
        return {key: _snapshot(item, depth + 1) for key, item in value.items()}
    return [_snapshot(item, depth + 1) for item in value]
