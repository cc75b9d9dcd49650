"""What the engine hands to the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .formula import MOST_STATES, Formula

DTYPES = ("float32", "float64", "float16", "bfloat16")

# The columns of a table: int64, with a row for each tensor. Tensors with one CLIP_SET share a norm; 0 is no clip.
SIZE, CLIP_SET, ADAPTS = range(3)
# These five are the fields of `Rounding`.
KEY, START, OFFSET, SPAN, GAP = range(3, 8)
# The others are addresses.
GRADIENT, OUTPUT, AVERAGED, PARAMETER, MASTER, STATES = range(8, 14)
COLUMNS = STATES + MOST_STATES
# An element has 32 random bits. Each result of a formula is rounded by the upper half of their product with its factor.
DRAW_FACTORS = tuple(0x9E3779B1**result % 2**32 for result in range(1 + MOST_STATES))


class Rounding(NamedTuple):
    """What the random bits of one tensor depend on, besides the number of the update.

    The element `i` has the place `offset + j + j // span * gap` in the whole tensor, where `j = start + i`. So a
    tensor-parallel part is runs of `span` elements with a `gap` after each, and a slice of it begins at `start`.
    """

    key: int
    start: int = 0
    offset: int = 0
    span: int = 0
    gap: int = 0


class Layout(NamedTuple):
    """This names the dtypes of a row's tensors. Master weights, averages and all arithmetic are in `real`.

    Attributes:
        is_compact: The states are in bfloat16. They and a bfloat16 weight are rounded stochastically.
        output: The dtype of a separate tensor that gets the formula's first result. The weight then stays as it is.
    """

    parameter: str
    gradient: str
    has_master: bool = False
    has_average: bool = False
    is_compact: bool = False
    output: str | None = None

    @property
    def real(self) -> str:
        return "float64" if self.parameter == "float64" else "float32"

    def state_dtypes(self, formula: Formula) -> list[str]:
        """A copy of the weight gathers small steps, so it is never compact."""
        return ["bfloat16" if self.is_compact and name not in formula.copies else self.real for name in formula.states]


class Launch(NamedTuple):
    """No tensor of the `table` is empty. `coefficients` is float64, and also has a row for each tensor."""

    formula: Formula
    layout: Layout
    table: np.ndarray
    coefficients: np.ndarray


class Shared(NamedTuple):
    """What all launches of one update share. `clip_factors` is None, or has a float64 for each clip set from 1 on."""

    clip_factors: Any = None
    average_share: float = 0.0
    update_number: int = 0
