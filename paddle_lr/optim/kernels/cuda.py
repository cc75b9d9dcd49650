"""The fused passes on the GPU, with CuPy."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from .arguments import ADAPTS, SIZE, Launch, Layout
from .cuda_source import CHUNK, OPTIONS, THREADS, norm_source, step_source
from .formula import Formula

_MOST_PLANS = 64


@cache
def _step_kernel(formula: Formula, layout: Layout, name: str) -> Any:
    return cupy.RawKernel(step_source(formula, layout), name, options=OPTIONS)


@cache
def _norm_kernel(dtype: str) -> Any:
    return cupy.RawKernel(norm_source(dtype), "gradient_squares", options=OPTIONS)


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

    def gradient_squares(self, dtype: str, table: np.ndarray) -> Any:
        plan = self._plan_for(dtype, table)
        _norm_kernel(dtype)((len(plan.chunks),), (THREADS,), (plan.table, plan.chunks, plan.squares))
        return plan.squares[:, 0].sum()

    def squares(self, launch: Launch) -> np.ndarray:
        """Return the squares of the two norms that each tensor's trust ratio needs. This waits for the device."""
        formula, layout, table, coefficients = launch
        plan = self._plan_for((formula, layout), table)
        factor = cupy.asarray(1.0, "float64")
        arguments = (plan.table, plan.chunks, cupy.asarray(coefficients), factor, plan.squares)
        _step_kernel(formula, layout, "sum_squares")((len(plan.chunks),), (THREADS,), arguments)
        return np.add.reduceat(cupy.asnumpy(plan.squares), cupy.asnumpy(plan.first_chunks)[:-1])

    def step(self, launch: Launch, clip_factor: Any, average_share: float) -> None:
        formula, layout, table, _ = launch
        plan = self._plan_for((formula, layout), table)
        coefficients = cupy.asarray(launch.coefficients)
        shared = (plan.table, plan.chunks, coefficients, cupy.asarray(clip_factor, "float64"))

        def run(name: str, blocks: int, *arguments: Any) -> None:
            _step_kernel(formula, layout, name)((blocks,), (THREADS,), arguments)

        if table[:, ADAPTS].any():
            run("sum_squares", len(plan.chunks), *shared, plan.squares)
            run("find_rates", len(table), plan.table, plan.first_chunks, plan.squares, coefficients)
        run("update_all", len(plan.chunks), *shared, np.float64(average_share))

    def _plan_for(self, purpose: Hashable, table: np.ndarray) -> _Plan:
        key = purpose, table[:, SIZE].tobytes()
        plan = self._plans.pop(key) if key in self._plans else _Plan(table[:, SIZE])
        self._plans[key] = plan  # The most recently used plan comes last.
        if len(self._plans) > _MOST_PLANS:  # Which tensors have a gradient may change at every step.
            del self._plans[next(iter(self._plans))]
        plan.upload(table)
        return plan


class _Plan:
    """A plan keeps on the device the chunks of tensors of these sizes, room for the sums, and the last table."""

    table: Any

    def __init__(self, sizes: np.ndarray) -> None:
        counts = -(-sizes // CHUNK)
        first_chunks = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        owners = np.repeat(np.arange(len(sizes), dtype=np.int64), counts)
        starts = (np.arange(len(owners)) - first_chunks[owners]) * CHUNK
        self.first_chunks = cupy.asarray(first_chunks)
        self.chunks = cupy.asarray(np.stack([owners, starts], axis=1))
        self.squares = cupy.empty((len(owners), 2), "float64")
        self._on_host = np.empty(0)

    def upload(self, table: np.ndarray) -> None:
        if not np.array_equal(self._on_host, table):
            self.table = cupy.asarray(table)
            self._on_host = table.copy()
