"""What a fused update does beside its rule, within the same pass: the clip, the average and compact rounding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
import xxhash

from ...paddle_internals import fleet
from ...paddle_internals.sharding import box_of, start_of_slice
from ..clip import RowClip, WholeTensorClip
from ..engine.buckets import Bucket, Plan
from ..engine.fused import FusedStep
from ..engine.parameter_state import ParameterState
from ..engine.square_sums import SquareSums, factors_for
from ..engine.survey import Survey
from ..kernels.adjustments import clip_by_value
from ..kernels.arguments import Rounding, Shared
from ..settings.table import Table
from .base import Extras

# Fleet's clips, and a user's subclasses, do more than these.
_BY_GLOBAL_NORM = (paddle.nn.ClipGradByGlobalNorm, RowClip)
_BY_OWN_NORM = (paddle.nn.ClipGradByNorm, WholeTensorClip)


def can_fold(clip: Any, table: Table, has_split_tensors: bool) -> bool:
    """Say whether the kernels can apply the clip. They see only what this rank has of a tensor."""
    if any(settings.clip for settings in table.settings):
        return False
    if type(clip) is paddle.nn.ClipGradByValue:
        return True
    if type(clip) in _BY_OWN_NORM:
        return not has_split_tensors
    return type(clip) in _BY_GLOBAL_NORM and fleet.axis("model").size == 1


def with_value_clip(bucket: Bucket, clip: Any) -> Bucket:
    if type(clip) is paddle.nn.ClipGradByValue and needs_clip(bucket.states[0]):
        return bucket.adjusted(clip_by_value, clip.min, clip.max)
    return bucket


def needs_clip(state: ParameterState) -> bool:
    return bool(getattr(state.whole, "need_clip", True))


class FusedUpdate:
    """The kernels' tables for one plan, one clip and one average."""

    def __init__(self, plan: Plan, survey: Survey, table: Table, extras: Extras) -> None:
        states = plan.states
        averages = extras.average.tensors_for(states) if extras.average else []
        clip_sets = _clip_sets(states, table, extras.clip)
        self.kernels = FusedStep(plan, clip_sets, averages, _roundings(states, table) if states[0].is_compact else ())
        self._averaged = frozenset(state.whole for state in states)
        self._sums = None
        if clip_sets:
            by_index = dict(zip(plan.indices.tolist(), clip_sets))
            self._sums = SquareSums(survey, [by_index.get(index, 0) for index in range(len(survey))])

    def start(self, survey: Survey, extras: Extras, update_number: int) -> Shared:
        """Take the clip's norms, and take over the average."""
        self.kernels.point_to(survey)
        share = extras.average.leave_to_kernel(self._averaged) if extras.average else 0.0
        return Shared(self._clip_factors(survey, extras), share, update_number)

    def _clip_factors(self, survey: Survey, extras: Extras) -> Any:
        if self._sums is None:
            return None
        if extras.known_norm is not None and type(extras.clip) in _BY_GLOBAL_NORM:
            return factors_for(np.array([extras.known_norm]), extras.clip.clip_norm)
        return self._sums.clip_factors(survey, extras.clip.clip_norm)


def _clip_sets(states: Sequence[ParameterState], table: Table, clip: Any) -> list[int]:
    """Number the sets of gradients that share a norm, from 1 on. A gradient that is not clipped gets 0."""
    keys: Sequence[Any] = states
    if type(clip) in _BY_GLOBAL_NORM:
        keys = [table.settings_of(state.whole).clip_group if table.clip_groups else None for state in states]
    elif type(clip) not in _BY_OWN_NORM:
        return []
    numbers: dict[Any, int] = {}
    return [numbers.setdefault(key, len(numbers) + 1) if needs_clip(state) else 0 for state, key in zip(states, keys)]


def _roundings(states: Sequence[ParameterState], table: Table) -> list[Rounding]:
    names = {
        parameter: name if table.is_from_section else index for index, (name, parameter, _) in enumerate(table.rows)
    }
    return [_rounding(state, names[state.whole]) for state in states]


def _rounding(state: ParameterState, name: str | int) -> Rounding:
    """Return what gives an element the same random bits on every rank that has it, under any sharding."""
    if isinstance(name, int) and fleet.is_tied_across_stages(state.whole):
        name = "tied"  # Each stage has it at another index.
    key = xxhash.xxh32_intdigest(str(name).encode())
    start = start_of_slice(state.whole, state.parameter)
    if not fleet.is_tensor_parallel(state.whole):
        return Rounding(key, start)
    box = box_of(state.whole)
    axis = state.whole.split_axis
    span = math.prod(box.size[axis:])
    offset = int(np.ravel_multi_index(box.corner, box.shape))
    return Rounding(key, start, offset, span, gap=math.prod(box.shape[axis:]) - span)
