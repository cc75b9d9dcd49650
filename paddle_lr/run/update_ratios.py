"""How far one update moves each group, against the size of its weights."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
import paddle

from ..optim.settings.table import updated_by, updater_of
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.layers import has_memory
from ..paddle_internals.ops import elements_at
from ..paddle_internals.sharding import is_sharded
from .readout import read_together

UPDATES_BETWEEN_RATIOS = 100
_MOST_OF_A_TENSOR = 256
_GOLDEN = (math.sqrt(5) - 1) / 2


class WeightSample:
    """The same elements of each tensor in every run, as they are before an update. It uses no random numbers."""

    def __init__(self, optimizer: Any) -> None:
        self._updater: Any = updater_of(optimizer)
        self._reads_masters = not is_sharded(optimizer)  # There a rank has only parts of them.
        self._parameters = [parameter for parameter in updated_by(optimizer) if _can_be_sampled(parameter)]
        self._before = self._sample()

    def _sample(self) -> list[paddle.Tensor]:
        with paddle.no_grad(), outside_auto_cast():
            weights = map(self._exact_weight, self._parameters)
            return [elements_at(weight, _positions(_size(weight))) for weight in weights]

    def _exact_weight(self, parameter: paddle.Tensor) -> paddle.Tensor:
        master = self._updater.master_of(parameter) if self._reads_masters else None
        return parameter if master is None else master

    def ratios(self) -> dict[str, float]:
        """Call this after the update. It waits for the device."""
        if not self._parameters:
            return {}
        before, after = map(np.array, read_together(self._before, self._sample()))
        sizes = np.array(list(map(_size, self._parameters)))
        counts = np.minimum(sizes, _MOST_OF_A_TENSOR)
        with np.errstate(all="ignore"):
            # A sample stands for all elements of its tensor.
            squares = (
                np.add.reduceat(np.square([after - before, before]), counts.cumsum() - counts, axis=1) * sizes / counts
            )
            totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
            for parameter, pair in zip(self._parameters, squares.T):
                totals[self._updater.table.settings_of(parameter).group] += pair
            return {group: float(np.sqrt(moved / weights)) for group, (moved, weights) in totals.items()}


def _size(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape)


def _can_be_sampled(parameter: paddle.Tensor) -> bool:
    return has_memory(parameter) and not parameter.is_dist() and not parameter.is_complex() and _size(parameter) > 0


@cache
def _positions(size: int) -> np.ndarray:
    if size <= _MOST_OF_A_TENSOR:
        return np.arange(size, dtype="int64")
    # Even spacing could fall in step with the rows, and see only one column.
    return (np.arange(_MOST_OF_A_TENSOR) * _GOLDEN % 1 * size).astype("int64")
