"""The fused step: from Paddle's tensors to the kernels' tables, which are kept between updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import paddle

from ..kernels import arguments as columns
from ..kernels.arguments import Launch, Rounding, Shared
from . import backends
from .buckets import Bucket, Tensors
from .parameter_state import ParameterState

_address = paddle.Tensor.data_ptr


class KernelTable:
    """The rows of one launch. Of their addresses, only those of the gradients may change."""

    def __init__(self, rows: np.ndarray, place: Any) -> None:
        self.rows = rows
        self.place = place
        self._addresses: list[int] = []

    def point_to(self, gradients: Iterable[paddle.Tensor]) -> None:
        addresses = list(map(_address, gradients))
        if addresses != self._addresses:
            self.rows[:, columns.GRADIENT] = addresses
            self._addresses = addresses


class FusedStep:
    """Launches the kernels for the states of one plan. The optional arguments have an item for each state.

    The kernels write through raw pointers, so ask `is_current` before each update.

    Args:
        states: None is empty, and each has followed its parameter.
        clip_sets: Tensors with the same number share a norm. Those with 0 are not clipped.
        averages: The tensors that move towards the new weights.
        roundings: What a compact layout needs.
    """

    def __init__(
        self,
        states: Sequence[ParameterState],
        clip_sets: Sequence[int] = (),
        averages: Tensors = (),
        roundings: Sequence[Rounding] = (),
    ) -> None:
        table = np.zeros((len(states), columns.COLUMNS), np.int64)
        for row, state in zip(table, states):
            addresses = state.addresses()
            row[columns.PARAMETER : columns.PARAMETER + len(addresses)] = addresses
        table[:, columns.SIZE] = [state.size for state in states]
        if clip_sets:
            table[:, columns.CLIP_SET] = clip_sets
        if averages:
            table[:, columns.AVERAGED] = list(map(_address, averages))
        if roundings:
            table[:, columns.KEY : columns.GAP + 1] = roundings
        self._table = table
        self._rows = {state: row for row, state in enumerate(states)}
        self._has_averages = bool(averages)
        self._tables: dict[Hashable, KernelTable] = {}
        masters = [state.master for state in states if state.master is not None]
        self._tensors = [*masters, *averages, *(slot for state in states for slot in state.slots)]
        self._addresses = list(map(_address, self._tensors))

    @property
    def is_current(self) -> bool:
        """Whether all state is still where the tables say. The plan looks after the parameters."""
        return list(map(_address, self._tensors)) == self._addresses

    def step(self, buckets: Sequence[Bucket], shared: Shared) -> None:
        """Update the buckets, with one launch for each device, formula and layout."""
        alike: dict[Hashable, list[Bucket]] = defaultdict(list)
        for bucket in buckets:
            alike[bucket.states[0].device, bucket.formula, bucket.layout].append(bucket)
        for backend, launch in list(map(self._launch, alike.values())):
            with backend.active():
                backend.step(launch, shared)

    def step_into(self, output: paddle.Tensor, bucket: Bucket, shared: Shared) -> None:
        """Update the slots, but put the first results into `output`, one after the other, and not into the weights."""
        backend, launch = self._launch([bucket])
        sizes = launch.table[:, columns.SIZE]
        launch.table[:, columns.OUTPUT] = output.data_ptr() + (sizes.cumsum() - sizes) * output.element_size()
        with backend.active():
            backend.step(launch, shared)

    def squares(self, bucket: Bucket, shared: Shared) -> np.ndarray:
        """Return a row for each tensor, with the squares of the two norms that its trust ratio needs."""
        backend, launch = self._launch([bucket])
        with backend.active():
            return backend.squares(launch, shared)

    def _launch(self, buckets: list[Bucket]) -> tuple[Any, Launch]:
        first = buckets[0]
        # A plan's buckets are always cut in the same ways, so their ends and lengths tell what is in them.
        key = first.formula, *((bucket.states[0], bucket.states[-1], len(bucket.states)) for bucket in buckets)
        table = self._tables.get(key)
        if table is None:
            rows = [self._rows[state] for bucket in buckets for state in bucket.states]
            table = KernelTable(self._table[rows], first.states[0].parameter.place)
            self._tables[key] = table
        counts = [len(bucket.states) for bucket in buckets]
        table.point_to(chain.from_iterable(bucket.gradients for bucket in buckets))
        if first.formula.trust:
            table.rows[:, columns.ADAPTS] = np.repeat([bucket.adapts for bucket in buckets], counts)
        coefficients = np.array([bucket.coefficients for bucket in buckets], np.float64).repeat(counts, axis=0)
        layout = first.layout._replace(has_average=self._has_averages and not first.layout.output)
        return backends.backend_for(table.place), Launch(first.formula, layout, table.rows, coefficients)
