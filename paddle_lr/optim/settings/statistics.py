"""The running statistics of frozen BatchNorm layers. The forward pass moves them, and no optimizer can stop that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...config.errors import printable
from ...config.groups import Group
from ...paddle_internals.layers import hold_statistics, release_statistics, running_mean_of
from .names import ModelIndex, Sublayer
from .table import Table

_HELD_BY_DEFAULT = "_has_statistics_held_by_default"


def settle_statistics(model: ModelIndex, owners: Mapping[str, Group]) -> None:
    """Hold the running statistics of the frozen groups. This changes the model, so it comes last."""
    choices = {
        norm.path: groups[0].freeze_statistics
        for norm, groups in frozen_norms(model, owners)
        if all(group.is_frozen for group in groups)
    }
    for path, layer, names in model.layers:
        choice = choices.get(path, False)
        if choice is False:  # An earlier section may have held what now trains.
            release_statistics(layer)
        else:
            hold_statistics(layer)
        if running_mean_of(layer) is not None:
            for name in names:
                vars(model.parameters[name])[_HELD_BY_DEFAULT] = choice is None


def refuse_held_statistics(table: Table) -> None:
    """Raise an error if the table trains a BatchNorm whose statistics another section holds by default.

    Call this at the first update. Two sections for one model may take turns, or be the stages of a run.
    """
    for name, parameter, settings in table.rows:
        if getattr(parameter, _HELD_BY_DEFAULT, False) and not (settings.is_frozen_now or parameter.stop_gradient):
            raise ValueError(
                f"this optimizer trains {printable(name)}, but a section that was built later freezes that BatchNorm "
                "and holds its statistics. If the two optimizers take turns, write `freeze_statistics: false` in the "
                "frozen group; otherwise build each optimizer when its stage begins"
            )


def frozen_norms(model: ModelIndex, owners: Mapping[str, Group]) -> Iterator[tuple[Sublayer, list[Group]]]:
    """Yield each BatchNorm that starts frozen, with the groups of its statistics, or else of its weight and bias."""
    for sublayer in model.layers:
        mean = running_mean_of(sublayer.layer)
        if mean is None:
            continue
        for tensors in ([mean], [sublayer.layer.weight, sublayer.layer.bias]):
            identities = set(map(id, tensors))
            names = [name for name in sublayer.parameters if id(model.parameters[name]) in identities]
            if names and all(name in owners and owners[name].starts_frozen for name in names):
                yield sublayer, [owners[name] for name in names]
                break
