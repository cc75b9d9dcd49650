"""What the engine hands to the kernels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .formula import MOST_STATES, Formula

DTYPES = ("float32", "float64", "float16", "bfloat16")

# The columns of a table: int64, with a row for each tensor. Those from GRADIENT on are addresses.
SIZE, CLIPS, ADAPTS, GRADIENT, AVERAGED, PARAMETER, MASTER, STATES = range(8)
COLUMNS = STATES + MOST_STATES


class Layout(NamedTuple):
    """This names the dtypes of a row's tensors. States, master weights, averages and all arithmetic are in `real`."""

    parameter: str
    gradient: str
    has_master: bool = False
    has_average: bool = False

    @property
    def real(self) -> str:
        return "float64" if self.parameter == "float64" else "float32"


class Launch(NamedTuple):
    """No tensor of the `table` is empty. `coefficients` is float64, and also has a row for each tensor."""

    formula: Formula
    layout: Layout
    table: np.ndarray
    coefficients: np.ndarray
