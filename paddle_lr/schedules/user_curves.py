"""Curves around functions that users wrote, whose rates must be checked. Nothing here imports Paddle."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass


def _refusal(value: float, step: float) -> ValueError:
    return ValueError(f"the schedule gives {value} at step {step}; a learning rate must be finite and not negative")


@dataclass(frozen=True)
class FromFunction:
    """scale * function(step + offset), for a function that a user wrote."""

    function: Callable[..., float]
    scale: float = 1.0
    offset: int = 0

    def at(self, step: float) -> float:
        value = self.scale * float(self.function(step + self.offset))
        if not 0 <= value < math.inf:
            raise _refusal(value, step)
        return value


class Recurrence:
    """`first`, then `advance(step, previous rate)`. Each rate is computed once and kept, in 8 bytes."""

    def __init__(self, first: float, advance: Callable[[int, float], float]) -> None:
        self._rates = array("d")
        self._advance = advance
        self._keep(first)

    def at(self, step: float) -> float:
        rates = self._rates
        while len(rates) <= step:
            self._keep(self._advance(len(rates), rates[-1]))
        return rates[int(step)]

    def _keep(self, rate: float) -> None:
        if not 0 <= rate < math.inf:
            raise _refusal(rate, len(self._rates))
        self._rates.append(rate)
