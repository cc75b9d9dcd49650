"""The squared norms of sets of gradients, by the kernels. Nothing here waits for a device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import paddle

from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.ops import filled
from ...paddle_internals.optimizers import Gradients
from ..kernels import arguments as columns
from . import backends
from .buckets import Tensors, gradient_fingerprints
from .fused import KernelTable


class SquareSums:
    """Keeps the tables for dense, contiguous gradients of these shapes, dtypes and devices.

    `clip_sets` has a number for each gradient. Those with the same one are added up, and those with 0 are left out.
    """

    def __init__(self, gradients: Tensors, clip_sets: Sequence[int]) -> None:
        sizes = [math.prod(gradient.shape) for gradient in gradients]
        alike: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index in sorted(range(len(gradients)), key=clip_sets.__getitem__):
            if clip_sets[index] and sizes[index]:
                alike[str(gradients[index].place), dtype_of(gradients[index])].append(index)
        self._set_count = max(clip_sets, default=0)
        self._by_device: dict[str, list[tuple[str, list[int], KernelTable]]] = defaultdict(list)
        for (device, dtype), indices in alike.items():
            rows = np.zeros((len(indices), columns.COLUMNS), np.int64)
            rows[:, columns.SIZE] = [sizes[index] for index in indices]
            rows[:, columns.CLIP_SET] = [clip_sets[index] for index in indices]
            self._by_device[device].append((dtype, indices, KernelTable(rows, gradients[indices[0]].place)))

    def as_tensors(self, gradients: Tensors) -> list[paddle.Tensor]:
        """Return a float64 tensor for each device, with that device's sum for each set."""
        results = []
        for parts in self._by_device.values():
            _, indices, table = parts[0]
            totals = filled(gradients[indices[0]], 0, shape=[self._set_count], dtype="float64")
            backend = backends.backend_for(table.place)
            with backend.active():
                _add_up(backend, parts, gradients, totals.data_ptr())
            results.append(totals)
        return results

    def clip_factors(self, gradients: Tensors, limit: float) -> Any:
        """Return the factor that brings each set's norm down to the limit, in an array that the kernels take."""
        if len(self._by_device) != 1:  # Then the sums meet on the host.
            sums = (totals.numpy() for totals in self.as_tensors(gradients))
            return factors_for(np.sqrt(sum(sums, np.zeros(self._set_count))), limit)
        (parts,) = self._by_device.values()
        backend = backends.backend_for(parts[0][2].place)
        with backend.active():
            totals = backend.zeros(self._set_count)
            _add_up(backend, parts, gradients, backend.address_of(totals))
            return factors_for(np.sqrt(totals), limit)


class GlobalSquares:
    """The squared norm of all of a model's gradients. It keeps its tables for as long as they fit."""

    def __init__(self) -> None:
        self._seen: list[Any] = []
        self._sums: SquareSums | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalSquares, ()

    def of(self, pairs: Gradients) -> list[paddle.Tensor] | None:
        """Return a sum for each device, or None if the kernels do not take these gradients."""
        gradients = list(map(itemgetter(1), pairs))
        if not all(map(paddle.Tensor.is_dense, gradients)) or not all(map(paddle.Tensor.is_contiguous, gradients)):
            return None
        seen = gradient_fingerprints(list(map(itemgetter(0), pairs)), gradients)
        if seen != self._seen:
            are_taken = all(dtype_of(gradient) in columns.DTYPES for gradient in gradients)
            self._sums = SquareSums(gradients, [1] * len(gradients)) if are_taken else None
            self._seen = seen
        return self._sums.as_tensors(gradients) if self._sums else None


def factors_for(norms: Any, limit: float) -> Any:
    return limit / np.maximum(norms, limit)


def _add_up(backend: Any, parts: list[tuple[str, list[int], KernelTable]], gradients: Tensors, totals: int) -> None:
    for dtype, indices, table in parts:
        table.point_to(map(gradients.__getitem__, indices))
        backend.add_gradient_squares(dtype, table.rows, totals)
