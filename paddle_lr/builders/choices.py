"""The optimizers that a section names: their classes, and the keys and values that suit each."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import paddle

from ..config import values
from ..config.arguments import Schema, check_keys, schema_of
from ..config.errors import ConfigError, Place, unknown
from ..config.groups import GROUP_KEYS, Group
from ..config.section import EMA, SECTION_KEYS, Section
from ..config.settings import DECAY, DEFAULT, OptimizerChoice, Scheduled, is_scheduled
from ..config.top_level import warn_of_unindented
from ..optim.members.paddle import EXEMPTION_ARGUMENTS
from ..optim.settings.arguments import CHECKS
from ..optim.traits import FUSED, OURS, PADDLES, Traits, traits_of
from .registry import OPTIMIZERS, SCHEDULERS

_SUPPLIED = ("learning_rate", "parameters")
_GROUPS_SUPPLIED = (*_SUPPLIED, "weight_decay", "grad_clip")
_FUSED_KEY = "fused"
_COMPACT_KEY = "compact"
_FUSED_KEYS = (_FUSED_KEY, _COMPACT_KEY)
# Any optimizer takes this key, also one whose constructor does not.
MASTERS_KEY = "multi_precision"
_FUNCTION_KEYS = (*EXEMPTION_ARGUMENTS, "lr_ratio")
_ELSEWHERE = {
    **dict.fromkeys(("epochs", "max_steps"), "write it at the top level of the file, beside OPTIMIZER"),
    EMA: "the average is of the whole model, so write it directly in the section",
    "layer_decay": 'write it in a group, as in `groups: {all: {params: "*", layer_decay: ...}}`',
}
# Paddle would take a momentum of 9, or none at all, and fail or diverge later.
_CHECKS: Mapping[str, values.Check] = {
    **{key: CHECKS[key] for key in ("adapt", "orthogonalize", "ns_steps", "adam_beta1", "adam_beta2")},
    **dict.fromkeys(("momentum", "rho", "beta1", "beta2"), values.share),
    "batch_num": values.whole(1),
}


@dataclass(frozen=True)
class Choice:
    """An optimizer of the section, or of the group `owner`. A value in `arguments` may be `Scheduled`."""

    owner: str
    name: str
    cls: type
    traits: Traits
    arguments: Mapping[str, Any]
    place: Place

    @property
    def schema(self) -> Schema:
        return schema_of(self.cls)

    @property
    def scheduled(self) -> dict[str, Scheduled]:
        return {key: value for key, value in self.arguments.items() if isinstance(value, Scheduled)}

    def require_groups(self, place: Place, wish: str) -> None:
        if not self.traits.takes_groups:
            remedy = "Choose another optimizer"
            if self.traits.follows_schedule:
                remedy += "; if it takes its learning rate from _create_param_lr, give its class `takes_groups = True`"
            raise place.error(
                f"{self.name} is not known to update each parameter by its own settings, so it cannot take {wish}. "
                f"{remedy}"
            )


def takes_betas(written: Mapping[str, Any]) -> bool:
    """Say whether the optimizer that this mapping names has its own argument `betas`, as a user's class may."""
    try:
        return "betas" in schema_of(OPTIMIZERS.named_in(written, Place())).parameters
    except ConfigError:  # A wrong name is reported where the class is needed.
        return False


def check_section_keys(section: Section) -> None:
    """Check the keys of a section and its groups. One that is read only for its schedule need not name an optimizer."""
    traits = Traits()
    if section.names_optimizer:
        traits = traits_of(_class_of(section.optimizer, SECTION_KEYS, _SUPPLIED))
    else:
        check_keys(section.written, (*SECTION_KEYS, EMA), (), section.place)
    for group in section.groups.values():
        if not section.names_optimizer and not group.optimizer:
            _refuse_optimizer_arguments(group)
        _check_group_keys(group, traits)


def _refuse_optimizer_arguments(group: Group) -> None:
    for key in group.arguments:
        if any(key in traits.arguments for traits in PADDLES.values()):
            raise group.place.at(key).error("is an optimizer's argument, but the section has no `name`; add one")


def warn_of_misplaced_keys(section: Section, config: Mapping[str, Any], root: Place) -> None:
    """Warn of the keys in `config` that could belong under the section."""
    keys = set(SECTION_KEYS)
    inner_keys = set(GROUP_KEYS if section.groups else ())
    rate = section.learning_rate
    with suppress(ConfigError):  # A wrong name is reported where the class is needed.
        cls = OPTIMIZERS.named_in(section.written, section.place)
        keys |= {*schema_of(cls).parameters, *(_FUSED_KEYS if cls in FUSED else ())}
        if isinstance(rate.value, Mapping):
            inner_keys |= schema_of(SCHEDULERS.named_in(*rate)).parameters.keys() - rate.value.keys()
    warn_of_unindented(config, root, keys.difference(section.written), inner_keys - keys)


def choices_of(section: Section) -> dict[str, Choice]:
    """Return the section's optimizers, by the group that chose each. The section's own is under `default`."""
    choices = {DEFAULT: _choice(DEFAULT, section.optimizer, SECTION_KEYS, _SUPPLIED)}
    for group in section.groups.values():
        _check_group_keys(group, choices[DEFAULT].traits)
        if group.optimizer and not group.is_frozen:
            choices[group.name] = _choice(group.name, group.optimizer, ["name"], _GROUPS_SUPPLIED)
    return choices


def group_arguments(group: Group, choice: Choice) -> dict[str, float | Scheduled]:
    """Return the group's own values for the arguments of the section's optimizer."""
    if group.frozen_for and choice.arguments.get("use_multi_tensor"):
        raise group.frozen_for.place.error(
            "with use_multi_tensor, the parameters of the first update stay the only ones; write `fused` in its place"
        )
    checked = {}
    for key, value in group.arguments.items():
        place = group.place.at(key)
        if group.is_frozen:
            place.warn("has no effect in a frozen group; remove it", "no-effect")
        elif choice.arguments.get("use_multi_tensor"):
            raise place.error(f"with use_multi_tensor, all parameters share one {key}; remove one of the two keys")
        checked[key] = value if isinstance(value, Scheduled) else _CHECKS.get(key, values.rate)(value, place)
        if key.startswith("beta") and checked[key] == 1:
            raise place.error("must be below 1")
        check = choice.traits.stricter_checks.get(key)
        if check and not isinstance(value, Scheduled):
            check(value, place)
    return checked


def _check_group_keys(group: Group, traits: Traits) -> None:
    valid: tuple[str, ...] = GROUP_KEYS
    if group.optimizer:
        schema = schema_of(_class_of(group.optimizer, ["name"], _GROUPS_SUPPLIED))
        for key in group.arguments:
            if key in schema.parameters or key in traits.arguments:
                raise group.place.at(key).error("the group has its own optimizer; write its arguments in `optimizer`")
    else:
        valid = (*valid, *traits.arguments)
    for key in group.arguments:
        if key not in valid:
            remedy = "" if group.optimizer else ". For other arguments, give the group its own `optimizer`"
            raise group.place.at(key).error(unknown("key", key, valid) + remedy)


def _class_of(written: OptimizerChoice, extra_keys: Collection[str], supplied: Collection[str]) -> type:
    cls = OPTIMIZERS.named_in(written.written, written.place)
    extra_keys = (*extra_keys, MASTERS_KEY)
    if cls in FUSED:
        extra_keys = (*extra_keys, *_FUSED_KEYS)
        # Our class refuses `compact` without `fused`.
        if any(values.flag(written.written.get(key, False), written.place.at(key)) for key in _FUSED_KEYS):
            cls = FUSED[cls]
    elif cls in PADDLES:
        names = ", ".join(ours.__name__ for ours in (*FUSED, *OURS))
        key = next(filter(written.written.__contains__, _FUSED_KEYS), None)
        if key:
            raise written.place.at(key).error(
                f"{cls.__name__} has no fused update; remove this key, or use one of {names}"
            )
    if DECAY in extra_keys:
        extra_keys = (*extra_keys, EMA)
    for key, remedy in _ELSEWHERE.items():
        if key in written.written and key not in extra_keys and not schema_of(cls).takes(key):
            raise written.place.at(key).error(f"unknown key here; {remedy}")
    schema_of(cls).check_keys(written.written, written.place, extra=extra_keys, supplied=supplied)
    return cls


def _choice(owner: str, written: OptimizerChoice, extra_keys: Collection[str], supplied: Collection[str]) -> Choice:
    cls = _class_of(written, extra_keys, supplied)
    place = written.place
    traits = traits_of(cls)
    given = {
        key: value for key, value in written.arguments.items() if key not in _FUSED_KEYS or schema_of(cls).takes(key)
    }
    if owner == DEFAULT:  # There it is the section's average, whatever the constructor takes.
        given.pop(EMA, None)
    arguments = {key: _argument(cls, traits, key, value, place.at(key)) for key, value in given.items()}
    return Choice(owner, OPTIMIZERS.name_in(written.written, place), cls, traits, arguments, place)


def _argument(cls: type, traits: Traits, key: str, value: Any, place: Place) -> Any:
    if key == MASTERS_KEY:
        return values.flag(value, place)
    if isinstance(value, Scheduled):
        if key not in traits.arguments:
            raise place.error(
                f"{cls.__name__} reads {key} in a way of its own, and cannot follow a schedule for it; give a number"
            )
        return value
    if is_scheduled(value) and key in traits.arguments:
        raise place.error("expected a number; only weight_decay, momentum and beta1 can follow a schedule")
    if key in _FUNCTION_KEYS and value is not None:
        return values.function(value, place)
    if cls in PADDLES and key in (*traits.arguments, traits.decay_argument) and not paddle.is_tensor(value):
        return _CHECKS.get(key, values.rate)(value, place)
    return schema_of(cls).checked(key, value, place)
