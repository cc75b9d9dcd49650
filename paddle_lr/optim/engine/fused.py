"""The fused step: from Paddle's tensors to the kernels' tables, which are kept between updates."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..kernels import arguments as columns
from ..kernels.arguments import Launch, Rounding, Shared
from . import backends
from .buckets import Bucket, Plan, Tensors
from .survey import Survey

_address = paddle.Tensor.data_ptr


class KernelTable(NamedTuple):
    """The rows of one launch. `indices` are the places of their gradients in a survey."""

    rows: np.ndarray
    indices: np.ndarray
    place: Any

    def pointing_to(self, addresses: np.ndarray) -> np.ndarray:
        self.rows[:, columns.GRADIENT] = addresses[self.indices]
        return self.rows


class FusedStep:
    """Launches the kernels for one plan. The optional arguments have an item for each of its states.

    The kernels write through raw pointers, so ask `is_current` whenever others may have moved the state.

    Args:
        plan: It has at least one state.
        clip_sets: Tensors with the same number share a norm. Those with 0 are not clipped.
        averages: The tensors that move towards the new weights.
        roundings: What a compact layout needs.
    """

    def __init__(
        self,
        plan: Plan,
        clip_sets: Sequence[int] = (),
        averages: Tensors = (),
        roundings: Sequence[Rounding] = (),
    ) -> None:
        states = plan.states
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
        self._indices = plan.indices
        self._gradient_addresses = np.zeros(0, np.int64)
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

    def point_to(self, survey: Survey) -> None:
        """Call this in each update, before its launches."""
        self._gradient_addresses = survey.addresses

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
        launch.table[:, columns.OUTPUT] = _addresses_within(output, launch.table)
        with backend.active():
            backend.step(launch, shared)

    def step_from(self, inputs: paddle.Tensor, bucket: Bucket, shared: Shared) -> None:
        """Update the bucket without a clip. Its gradients lie in `inputs`, one after the other."""
        backend, launch = self._launch([bucket])
        launch.table[:, columns.GRADIENT] = _addresses_within(inputs, launch.table)
        with backend.active():
            backend.step(launch, shared._replace(clip_factors=None))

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
            table = KernelTable(self._table[rows], self._indices[rows], first.states[0].parameter.place)
            self._tables[key] = table
        counts = [len(bucket.states) for bucket in buckets]
        table.pointing_to(self._gradient_addresses)
        if first.formula.trust:
            table.rows[:, columns.ADAPTS] = np.repeat([bucket.adapts for bucket in buckets], counts)
        coefficients = np.array([bucket.coefficients for bucket in buckets], np.float64).repeat(counts, axis=0)
        layout = first.layout._replace(has_average=self._has_averages and not first.layout.output)
        return backends.backend_for(table.place), Launch(first.formula, layout, table.rows, coefficients)


def _addresses_within(tensor: paddle.Tensor, table: np.ndarray) -> np.ndarray:
    sizes = table[:, columns.SIZE]
    return tensor.data_ptr() + (sizes.cumsum() - sizes) * tensor.element_size()
