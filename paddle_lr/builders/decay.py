"""Weight decay and its exemptions, in the form that each optimizer's constructor takes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from ..config.section import Section
from ..config.settings import DECAY, DEFAULT, Decay
from ..optim.members.paddle import EXEMPTION_ARGUMENTS
from ..optim.members.rule_optimizer import RuleOptimizer
from ..optim.settings.table import Settings, Table
from .choices import Choice


def decays_of(section: Section, choices: Mapping[str, Choice]) -> dict[str, Decay | None]:
    """Return the weight decay of each of `choices`. None leaves it to the optimizer's own arguments."""
    decays = {DEFAULT: section.decay}
    main = choices[DEFAULT]
    for name, choice in choices.items():
        if name == DEFAULT:
            continue
        decays[name] = section.groups[name].decay
        if decays[name] or choice.traits.decay_argument in choice.arguments:
            continue
        if choice.traits.is_decoupled != main.traits.is_decoupled:
            decoupled = choice if choice.traits.is_decoupled else main
            other = main if choice.traits.is_decoupled else choice
            place = section.groups[name].place.at(DECAY)
            raise place.error(
                f"this key is missing. The weight decay of {decoupled.name} is decoupled and that of {other.name} is "
                "not, so one number cannot serve both; write the group's own, or 0 for none"
            )
        for key in EXEMPTION_ARGUMENTS:
            if main.arguments.get(key):
                raise main.place.at(key).error(
                    f"is not applied by the optimizer of {name!r}; give that group a weight_decay"
                )
        decays[name] = section.decay or Decay(default_decay(main), False, choice.place)
    return decays


def default_decay(choice: Choice) -> float:
    """Return the decay that the optimizer applies without `weight_decay`."""
    key = _argument_of(choice)
    default = getattr(choice.schema.parameters.get(key), "default", None)
    value = choice.arguments.get(key, default)
    return float(value) if isinstance(value, (int, float)) else 0.0


def check_kind(decay: Decay | None, choice: Choice) -> None:
    if decay and decay.is_l1 and (not choice.traits.takes_l1 or exemption_argument(choice)):
        raise decay.place.error(f"{choice.name} has its own weight decay, which cannot be L1; give a number or L2")


def decay_arguments(choice: Choice, decay: Decay, strength: float) -> dict[str, Any]:
    key = _argument_of(choice)
    schema = choice.schema
    if choice.traits.decay_argument is None or not schema.takes(key):
        if strength:
            raise decay.place.error(f"{choice.name} does not apply a weight_decay that it is given; remove this key")
        return {}
    if key in choice.arguments:
        raise decay.place.error(f"says the same thing as {key}; keep one of them")
    check_kind(decay, choice)
    if decay.is_l1:
        return {key: paddle.regularizer.L1Decay(strength)}
    # A zero left in place would make Adam refuse sparse gradients.
    is_default = not strength and key in schema.parameters and schema.parameters[key].default is None
    return {} if is_default else {key: strength}


def exemption_argument(choice: Choice) -> str | None:
    return next((key for key in EXEMPTION_ARGUMENTS if key in choice.schema.parameters), None)


def exemption_arguments(choice: Choice, table: Table) -> dict[str, Any]:
    key = exemption_argument(choice)
    if key is None:
        return {}
    if choice.arguments.get(key) is not None:
        raise choice.place.at(key).error(
            "cannot be combined with no_weight_decay_name or one_dim_param_no_weight_decay; keep one of them"
        )
    functions = dict(zip(EXEMPTION_ARGUMENTS, (table.decays_name, table.exempts)))
    return {key: functions[key]}


def check_reach(optimizer: Any, choice: Choice, strength: float | None, rows: Sequence[Settings]) -> None:
    """Refuse rows that change the optimizer's decay, unless the table knows how that is applied."""
    traits = choice.traits
    exempts_itself = exemption_argument(choice)
    has_decay = (traits.is_decoupled or default_decay(choice)) if strength is None else strength
    if traits.decays_in_op or isinstance(optimizer, RuleOptimizer) or getattr(optimizer, "regularization", None):
        return
    problem = f"{choice.name} applies weight decay in a way of its own"
    if has_decay and not exempts_itself and any(row.is_exempt for row in rows):
        raise choice.place.error(
            f"{problem}; to exempt parameters, it must take {EXEMPTION_ARGUMENTS[0]} like AdamW or "
            f"{EXEMPTION_ARGUMENTS[1]} like Lamb"
        )
    changed = next((row.decay for row in rows if row.decay), None)
    if changed and not traits.is_decoupled and (has_decay or exempts_itself):
        raise changed.place.error(
            f"{problem}, so it keeps one number for all parameters and steps; a group can have another one through "
            "its own `optimizer`"
        )


def _argument_of(choice: Choice) -> str:
    """Return the name of the decay's argument. A user's class may take either of Paddle's names, whatever its base."""
    return "lamb_weight_decay" if "lamb_weight_decay" in choice.schema.parameters else DECAY
