"""The fused step on the GPU, with CuPy. See `arguments` for what it takes. Nothing here imports Paddle."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from .arguments import SIZE, Layout, Rule

THREADS = 256
CHUNK = 4096
OPTIONS = ("--std=c++14",)
_KERNELS = ("sum_squares", "find_factors", "update")


def source(layout: Layout) -> str:
    macros = {
        "Real": layout.real,
        "Parameter": layout.parameter,
        "Gradient": layout.gradient,
        "HAS_MASTER": int(layout.has_master),
        "THREADS": THREADS,
        "CHUNK": CHUNK,
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return definitions + files(__package__).joinpath("lars.cu").read_text(encoding="utf-8")


@cache
def _kernels(layout: Layout) -> list[Any]:
    return [cupy.RawKernel(source(layout), name, options=OPTIONS) for name in _KERNELS]


class Launcher:
    """Steps tensors on one device and one stream. It keeps the table there for as long as the table stays the same."""

    def __init__(self, device: int, stream: int) -> None:
        self._device = cupy.cuda.Device(device)
        self._stream = cupy.cuda.ExternalStream(stream)
        self._plans: dict[Layout, _Plan] = {}

    def step(self, rule: Rule, layout: Layout, tensors: np.ndarray, settings: np.ndarray) -> None:
        """Three launches, none of which is waited for."""
        with self._device, self._stream:
            plan = self._plans.get(layout)
            if plan is None or not np.array_equal(plan.sizes, tensors[:, SIZE]):
                plan = self._plans[layout] = _Plan(tensors[:, SIZE], layout)
            table, per_chunk, per_tensor = plan.on_device(tensors), (len(plan.chunks),), (len(tensors),)
            sum_squares, find_factors, update = _kernels(layout)
            sum_squares(per_chunk, (THREADS,), (table, plan.chunks, plan.squares))
            shared = (*map(np.float64, rule[:3]), np.int32(rule.trust_clip))
            arrays = (cupy.asarray(settings), plan.first_chunks, plan.squares, plan.factors)
            find_factors(per_tensor, (THREADS,), (*arrays, *shared))
            update(per_chunk, (THREADS,), (table, plan.chunks, plan.factors))


class _Plan:
    """How tensors of these sizes, none of them 0, split into chunks; and room for the kernels' results."""

    def __init__(self, sizes: np.ndarray, layout: Layout) -> None:
        self.sizes = sizes.copy()
        counts = -(-sizes // CHUNK)
        first_chunks = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        owners = np.repeat(np.arange(len(sizes), dtype=np.int64), counts)
        starts = (np.arange(len(owners)) - first_chunks[owners]) * CHUNK
        self.first_chunks = cupy.asarray(first_chunks)
        self.chunks = cupy.asarray(np.stack([owners, starts], axis=1))
        self.squares = cupy.empty((len(owners), 2), "float64")
        self.factors = cupy.empty((len(sizes), 3), layout.real)
        self._tensors = np.empty(0)
        self._table = None

    def on_device(self, tensors: np.ndarray) -> Any:
        if not np.array_equal(self._tensors, tensors):
            self._table, self._tensors = cupy.asarray(tensors), tensors.copy()
        return self._table
