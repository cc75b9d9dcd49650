"""The running statistics of frozen BatchNorm layers. The forward pass moves them, and no optimizer can stop that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..config.errors import shown
from ..config.groups import Group
from ..paddle_internals.layers import hold_statistics, holds_statistics, release_statistics, running_mean_of
from .names import ModelIndex, Sublayer


def settle_statistics(model: ModelIndex, owners: Mapping[str, Group]) -> None:
    """Hold them where a group says so, and warn where it says nothing. This changes the model, so it comes last."""
    norms = list(_frozen_norms(model, owners))
    moving: dict[str, tuple[Group, list[str]]] = {}
    for norm, group in norms:
        if group.freeze_statistics is None and not holds_statistics(norm.layer):
            moving.setdefault(group.name, (group, []))[1].append(norm.path)
    for group, paths in moving.values():
        group.place.at("frozen").warn(
            f"the BatchNorm statistics of {shown(paths)} still change in training; write `freeze_statistics: true` "
            "to hold them, or `freeze_statistics: false` to confirm",
            "other",
        )
    wishes = {norm.path: group.freeze_statistics for norm, group in norms}
    for path, layer, _ in model.layers:
        if wishes.get(path):
            hold_statistics(layer)
        elif wishes.get(path, False) is False:  # An earlier section may have held what now trains.
            release_statistics(layer)


def _frozen_norms(model: ModelIndex, owners: Mapping[str, Group]) -> Iterator[tuple[Sublayer, Group]]:
    """A frozen group has a BatchNorm if it has its statistics, or its weight and bias."""
    for own in model.layers:
        if (mean := running_mean_of(own.layer)) is None:
            continue
        for tensors in ([mean], [own.layer.weight, own.layer.bias]):
            identities = set(map(id, tensors))
            groups = [owners.get(name) for name in own.parameters if id(model.parameters[name]) in identities]
            if groups and groups[0] and all(group and group.is_frozen for group in groups):
                yield own, groups[0]
                break
