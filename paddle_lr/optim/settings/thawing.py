"""`frozen: DURATION`. What is frozen is a function of the scheduler's step, so a resume needs nothing more."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import paddle

from ...config.groups import Group
from ...paddle_internals.layers import (
    forget_traced_programs,
    hold_statistics,
    release_statistics,
    running_mean_of,
    take_over_hold,
)
from ...schedules.section_scheduler import StagedScheduler
from .names import ModelIndex
from .statistics import frozen_norms
from .table import Thaw


class _Norm(NamedTuple):
    """A BatchNorm, whose statistics are held while all of `groups` wait."""

    layer: paddle.nn.Layer
    groups: frozenset[str]


class Thawing:
    """Keeps a table's `thaws`, and the statistics of their BatchNorm layers, in line with a scheduler."""

    def __init__(self, thaws: Collection[Thaw], model: ModelIndex, freezers: Mapping[str, Group]) -> None:
        self._thaws = thaws
        self._model = model.layers[0].layer
        self._waiting: frozenset[str] = frozenset()
        self._norms = []
        for sublayer, groups in frozen_norms(model, freezers):
            staged = frozenset(group.name for group in groups if group.frozen_for)
            if staged and groups[0].freeze_statistics is not False:
                self._norms.append(_Norm(sublayer.layer, staged))

    def follow(self, scheduler: Any) -> None:
        """Freeze what this scheduler says, from now on."""
        waiting: frozenset[str] = frozenset()
        if isinstance(scheduler, StagedScheduler):
            scheduler.listeners.add(self)
            waiting = scheduler.waiting
        if waiting == self._waiting:
            return
        self._waiting = waiting
        for thaw in self._thaws:
            thaw.is_pending = thaw.group in waiting
        if self._norms:
            self._settle_statistics()

    def _settle_statistics(self) -> None:
        layers = self._model.sublayers(include_self=True)
        # `convert_sync_batchnorm` puts new layers around the same statistics, perhaps after the optimizer is built.
        by_mean = {id(running_mean_of(layer)): layer for layer in layers}
        for index, (layer, groups) in enumerate(self._norms):
            current = by_mean.get(id(running_mean_of(layer)), layer)
            if current is not layer:
                take_over_hold(current, layer)
                self._norms[index] = _Norm(current, groups)
            if groups <= self._waiting:
                hold_statistics(current)
            else:
                release_statistics(current)
        forget_traced_programs(layers)
