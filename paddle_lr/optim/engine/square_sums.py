"""The squared norms of sets of gradients, by the kernels. Nothing here waits for a device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.ops import filled
from ..kernels import arguments as columns
from . import backends
from .fused import KernelTable
from .survey import Survey


class SquareSums:
    """Keeps the tables for dense, contiguous gradients like those of `survey`.

    `clip_sets` has a number for each gradient. Those with the same one are added up, and those with 0 are left out.
    """

    def __init__(self, survey: Survey, clip_sets: Sequence[int]) -> None:
        gradients = survey.gradients
        sizes = [math.prod(gradient.shape) for gradient in gradients]
        alike: dict[tuple[str, str], list[int]] = defaultdict(list)
        for index in sorted(range(len(gradients)), key=clip_sets.__getitem__):
            if clip_sets[index] and sizes[index]:
                alike[str(gradients[index].place), dtype_of(gradients[index])].append(index)
        self._set_count = max(clip_sets, default=0)
        self._by_device: dict[str, dict[str, KernelTable]] = defaultdict(dict)
        for (device, dtype), indices in alike.items():
            rows = np.zeros((len(indices), columns.COLUMNS), np.int64)
            rows[:, columns.SIZE] = [sizes[index] for index in indices]
            rows[:, columns.CLIP_SET] = [clip_sets[index] for index in indices]
            self._by_device[device][dtype] = KernelTable(rows, np.array(indices), gradients[indices[0]].place)

    def as_tensors(self, survey: Survey) -> list[paddle.Tensor]:
        """Return a float64 tensor for each device, with that device's sum for each set."""
        results = []
        for tables in self._by_device.values():
            first = next(iter(tables.values()))
            totals = filled(survey.gradients[first.indices[0]], 0, shape=[self._set_count], dtype="float64")
            backend = backends.backend_for(first.place)
            with backend.active():
                _add_up(backend, tables, survey, totals.data_ptr())
            results.append(totals)
        return results

    def clip_factors(self, survey: Survey, limit: float) -> Any:
        """Return the factor that brings each set's norm down to the limit, in an array that the kernels take."""
        if len(self._by_device) != 1:  # Then the sums meet on the host.
            sums = (totals.numpy() for totals in self.as_tensors(survey))
            return factors_for(np.sqrt(sum(sums, np.zeros(self._set_count))), limit)
        (tables,) = self._by_device.values()
        backend = backends.backend_for(next(iter(tables.values())).place)
        with backend.active():
            totals = backend.zeros(self._set_count)
            _add_up(backend, tables, survey, backend.address_of(totals))
            return factors_for(np.sqrt(totals), limit)


class GlobalSquares:
    """The squared norm of all of a model's gradients. It keeps its tables for as long as they fit."""

    def __init__(self) -> None:
        self._seen: list[Any] = []
        self._sums: SquareSums | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GlobalSquares, ()

    def of(self, survey: Survey) -> list[paddle.Tensor] | None:
        """Return a sum for each device, or None if the kernels do not take these gradients."""
        if not (survey.are_dense and survey.are_contiguous):
            return None
        if survey.fingerprints != self._seen:
            are_taken = all(dtype_of(gradient) in columns.DTYPES for gradient in survey.gradients)
            self._sums = SquareSums(survey, [1] * len(survey)) if are_taken else None
            self._seen = survey.fingerprints
        return self._sums.as_tensors(survey) if self._sums else None


def factors_for(norms: Any, limit: float) -> Any:
    return limit / np.maximum(norms, limit)


def _add_up(backend: Any, tables: dict[str, KernelTable], survey: Survey, totals: int) -> None:
    for dtype, table in tables.items():
        backend.add_gradient_squares(dtype, table.pointing_to(survey.addresses), totals)
