"""What the optimizer hands to an implementation of the step. Nothing here imports Paddle."""

from __future__ import annotations

from typing import NamedTuple

DTYPES = ("float32", "float64", "float16", "bfloat16")

# A kernel takes two arrays with a row for each tensor. `tensors` is int64: four addresses and the element count.
PARAMETER, GRADIENT, VELOCITY, MASTER, SIZE = range(5)
# `settings` is float64. ADAPT is 0 or 1.
RATE, MOMENTUM, DECAY, ADAPT = range(4)
Settings = tuple[float, float, float, bool]


class Rule(NamedTuple):
    """The settings that all tensors share."""

    eta: float
    epsilon: float
    rescale_grad: float
    trust_clip: bool = False


class Layout(NamedTuple):
    """The dtypes of a row's tensors. The velocity, any master weight and all arithmetic are in `real`."""

    parameter: str
    gradient: str
    has_master: bool

    @property
    def real(self) -> str:
        return "float64" if self.parameter == "float64" else "float32"
