"""The fused passes on the GPU, with CuPy."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from .arguments import ADAPTS, CLIP_SET, SIZE, Launch, Layout, Shared
from .cuda_source import CHUNK, OPTIONS, THREADS, norm_source, step_source
from .formula import Formula

_MOST_PLANS = 64


@cache
def _step_kernel(formula: Formula, layout: Layout, name: str) -> Any:
    return cupy.RawKernel(step_source(formula, layout), name, options=OPTIONS)


@cache
def _norm_kernel(dtype: str, name: str) -> Any:
    return cupy.RawKernel(norm_source(dtype), name, options=OPTIONS)


class Launcher:
    """A launcher serves one device and one stream. Call its passes within `active()`. A step is not waited for."""

    def __init__(self, device: int, stream: int) -> None:
        self._device = cupy.cuda.Device(device)
        self._plans: dict[Hashable, _Plan] = {}
        with self._device:
            if hasattr(cupy.cuda.Stream, "from_external"):  # Since CuPy 14, which deprecates the other way.
                self._stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
            else:
                self._stream = cupy.cuda.ExternalStream(stream)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._device, self._stream:
            yield

    def compile(self, formula: Formula, layout: Layout) -> None:
        _step_kernel(formula, layout, "update_all").compile()

    def zeros(self, size: int) -> Any:
        return cupy.zeros(size, "float64")

    def address_of(self, array: Any) -> int:
        return array.data.ptr

    def add_gradient_squares(self, dtype: str, table: np.ndarray, totals: int) -> None:
        """Add each clip set's squared gradients to its float64 at the address `totals`. The rows are sorted by set."""
        plan = self._plan_for(dtype, table)
        _norm_kernel(dtype, "gradient_squares")((plan.blocks,), (THREADS,), (plan.table, plan.chunks, plan.squares))
        arguments = (plan.first_chunks_of_sets, plan.squares, np.uint64(totals))
        _norm_kernel(dtype, "add_up_sets")((int(table[-1, CLIP_SET]),), (THREADS,), arguments)

    def squares(self, launch: Launch, shared: Shared) -> np.ndarray:
        """Return the squares of the two norms that each tensor's trust ratio needs. This waits for the device."""
        formula, layout, table, coefficients = launch
        plan = self._plan_for((formula, layout), table)
        arguments = (plan.table, plan.chunks, cupy.asarray(coefficients), _clip_factors(shared), plan.squares)
        _step_kernel(formula, layout, "sum_squares")((plan.blocks,), (THREADS,), arguments)
        return np.add.reduceat(cupy.asnumpy(plan.squares), cupy.asnumpy(plan.first_chunks)[:-1])

    def step(self, launch: Launch, shared: Shared) -> None:
        formula, layout, table, _ = launch
        plan = self._plan_for((formula, layout), table)
        coefficients = cupy.asarray(launch.coefficients)
        inputs = (plan.table, plan.chunks, coefficients, _clip_factors(shared))

        def run(name: str, blocks: int, *arguments: Any) -> None:
            _step_kernel(formula, layout, name)((blocks,), (THREADS,), arguments)

        if formula.trust and table[:, ADAPTS].any():
            run("sum_squares", plan.blocks, *inputs, plan.squares)
            run("find_rates", len(table), plan.table, plan.first_chunks, plan.squares, coefficients)
        run("update_all", plan.blocks, *inputs, np.float64(shared.average_share), np.int64(shared.update_number))

    def _plan_for(self, purpose: Hashable, table: np.ndarray) -> _Plan:
        key = purpose, table[:, SIZE].tobytes(), table[:, CLIP_SET].tobytes()
        plan = self._plans.pop(key) if key in self._plans else _Plan(table[:, SIZE], table[:, CLIP_SET])
        self._plans[key] = plan  # The most recently used plan comes last.
        if len(self._plans) > _MOST_PLANS:  # Which tensors have a gradient may change at every step.
            del self._plans[next(iter(self._plans))]
        plan.upload(table)
        return plan


def _clip_factors(shared: Shared) -> Any:
    """A null pointer stands for no clip."""
    return np.uint64(0) if shared.clip_factors is None else cupy.asarray(shared.clip_factors)


class _Plan:
    """A plan keeps on the device the chunks of tensors of these sizes, room for the sums, and the last table."""

    table: Any

    def __init__(self, sizes: np.ndarray, clip_sets: np.ndarray) -> None:
        counts = -(-sizes // CHUNK)
        first_chunks = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        owners = np.repeat(np.arange(len(sizes), dtype=np.int64), counts)
        starts = (np.arange(len(owners)) - first_chunks[owners]) * CHUNK
        first_rows_of_sets = np.searchsorted(clip_sets, np.arange(1, clip_sets[-1] + 2))
        self.blocks = len(owners)
        self.first_chunks = cupy.asarray(first_chunks)
        self.first_chunks_of_sets = cupy.asarray(first_chunks[first_rows_of_sets])
        self.chunks = cupy.asarray(np.stack([owners, starts], axis=1))
        self.squares = cupy.empty((len(owners), 2), "float64")
        self._uploaded = b""

    def upload(self, table: np.ndarray) -> None:
        content = table.tobytes()
        if content != self._uploaded:
            self.table = cupy.asarray(table)
            self._uploaded = content
