"""The base of our own optimizers."""

from __future__ import annotations

import paddle

from ..paddle_internals.optimizers import WholeStepOptimizer
from .counting import Counting
from .table import Table, Values


class TableOptimizer(Counting, WholeStepOptimizer):
    """One that a builder made has a table, and reads it directly."""

    _parameter_table: Table | None = None

    def _rate_and_decay(self, parameter: paddle.Tensor, values: Values) -> tuple[float, float]:
        """What the next update applies to `parameter`, whose row has these `values`."""
        raise NotImplementedError
