"""From a section and a model to the table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from ..config.errors import shown
from ..config.groups import Group
from ..config.section import Section
from ..config.settings import DEFAULT, Decay, Scheduled
from ..optim.settings.layer_decay import Depths
from ..optim.settings.membership import Membership
from ..optim.settings.names import ModelIndex
from ..optim.settings.table import Row, Settings, Table, Thaw
from .choices import Choice, group_arguments
from .decay import check_kind


def settings_by_group(
    section: Section, choices: Mapping[str, Choice], decays: Mapping[str, Decay | None]
) -> dict[str, Settings]:
    """Return each group's settings before exemptions and layer decay, which depend on the model.

    `decays` has the weight decay of each of `choices`.
    """

    def of_choice(group: str, choice: Choice) -> Settings:
        decay = decays[choice.owner]  # The constructor gets it, and only a schedule needs the table.
        scheduled = decay if decay and isinstance(decay.strength, Scheduled) else None
        numbers = {}
        if choice.owner != DEFAULT:
            # What a group writes for its own optimizer is in its rows too, where `describe` shows it.
            written = {key: choice.arguments.get(key) for key in choice.traits.arguments}
            numbers = {key: value for key, value in written.items() if isinstance(value, (int, float))}
        return Settings(group, choice.name, choice.owner, decay=scheduled, arguments={**numbers, **choice.scheduled})

    by_group = {DEFAULT: of_choice(DEFAULT, choices[DEFAULT])}
    for name, group in section.groups.items():
        choice = choices.get(name, choices[DEFAULT])
        settings = of_choice(name, choice)
        arguments = group_arguments(group, choice)
        if group.is_frozen:
            settings = Settings(name, choice.name, is_frozen=True)
        elif not group.optimizer:
            check_kind(group.decay, choice)
            settings = replace(
                settings, decay=group.decay or settings.decay, arguments={**settings.arguments, **arguments}
            )
        by_group[name] = replace(settings, thaw=Thaw(name)) if group.frozen_for else settings
    return by_group


def table_for(
    section: Section,
    model: ModelIndex,
    membership: Membership,
    by_group: Mapping[str, Settings],
    timing: object,
) -> Table:
    factors = _layer_factors(section, model, membership)
    exemptions = section.exemptions
    exempt = {name for name, parameter in model.parameters.items() if exemptions.one_dim and parameter.ndim <= 1}
    for part in exemptions.name_parts:
        matches = [name for name in model.parameters if part in name]
        exempt.update(matches)
        if not exemptions.are_implied and not matches:
            problem = (
                f"{shown(part)} is in no parameter's name; the model has {shown(list(model.parameters))}. "
                "Correct or remove it"
            )
            exemptions.place.warn(problem, "other")

    @cache
    def shared(group: str, base: str, factor: float, is_exempt: bool) -> Settings:
        settings = by_group[group]
        if base != group:
            settings = _inherited(section.groups[group], settings, by_group[base])
        return replace(settings, layer_factor=factor, is_exempt=is_exempt)

    owners, bases = membership
    rows = []
    for name, parameter in model.parameters.items():
        group = owners[name].name if name in owners else DEFAULT
        base = bases[name].name if name in bases else DEFAULT
        settings = shared(group, base, factors.get(name, 1.0), name in exempt)
        rows.append(Row(name, parameter, settings))
    is_clipped_apart = section.groups and section.clip and section.clip.per_group
    return Table(rows, timing, sorted(by_group) if is_clipped_apart else ())


def _inherited(group: Group, settings: Settings, base: Settings) -> Settings:
    """Fill in the `settings` of a group with `inherit` from those of the group that would have had the parameter."""
    if not group.starts_frozen and not group.must_train:
        settings = replace(settings, is_frozen=base.is_frozen, thaw=base.thaw)
    settings = replace(settings, base_group=base.group)
    if settings.is_frozen or base.is_frozen or base.group == DEFAULT:
        return settings
    written = {key: value for key, value in settings.arguments.items() if key in group.arguments}
    return replace(
        settings,
        has_base_rate=group.inherits_rate,
        decay=settings.decay if group.decay else base.decay or settings.decay,
        arguments=settings.arguments if group.optimizer else {**base.arguments, **written},
    )


def _layer_factors(section: Section, model: ModelIndex, membership: Membership) -> dict[str, float]:
    # A layer's depth is counted among all parameters of its group, also those that a group with `inherit` takes.
    members = defaultdict(list)
    for name in model.parameters:
        for group_name in {groups[name].name for groups in membership if name in groups}:
            members[group_name].append(name)
    deciders = membership.deciding(lambda group: group.layer_decay)
    depths = Depths(model)
    factors: dict[str, float] = {}
    for group in section.groups.values():
        names = members[group.name]
        if names and not group.is_frozen:
            if all(model.parameters[name].stop_gradient for name in names):
                group.place.warn(
                    "will not move: all of its parameters have stop_gradient. Turn that off, or write `frozen: true`",
                    "other",
                )
            in_group = zip(names, depths.factors(group.layer_decay, names))
            factors.update({name: factor for name, factor in in_group if deciders[name] is group})
    return factors
