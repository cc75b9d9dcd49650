"""The running statistics of frozen BatchNorm layers. The forward pass moves them, and no optimizer can stop that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..config.groups import Group
from ..paddle_internals.layers import hold_statistics, release_statistics, running_mean_of
from .names import ModelIndex, Sublayer


def settle_statistics(model: ModelIndex, owners: Mapping[str, Group]) -> None:
    """Hold those of the frozen groups. This changes the model, so it comes last."""
    held = {norm.path for norm, group in _frozen_norms(model, owners) if group.freeze_statistics}
    for path, layer, _ in model.layers:
        if path in held:
            hold_statistics(layer)
        else:  # An earlier section may have held what now trains.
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
