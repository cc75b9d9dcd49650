"""What an optimizer gives the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..kernels.formula import Formula
from ..state import Slot, SlotKind

Numbers = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """A formula, and the part of an update that runs on the host.

    Attributes:
        advance: Takes a tensor's numbers, which are empty before its first update, and returns the formula's
            coefficients and the new numbers. As keywords it gets the optimizer's current arguments for that tensor,
            and `rate`, `real`, `shape`, `is_idle` and `next_beta1`.
        numbers: The names of those numbers, which are part of the state.
        counts_idle_steps: The numbers also advance in a step without a gradient.
        is_paddles: The state is stored as by Paddle's optimizer of the same name.
    """

    formula: Formula
    advance: Callable[..., tuple[Any, Numbers]]
    numbers: tuple[str, ...] = ()
    counts_idle_steps: bool = False
    is_paddles: bool = False

    def __deepcopy__(self, _: Any) -> Rule:
        return self  # Rules are told apart by identity.

    def slots(self, parameter_dtype: str) -> list[Slot]:
        """Describe the state that the rule keeps for a parameter of this dtype, without its master weight."""
        real = "float64" if parameter_dtype == "float64" else "float32"
        number_dtype = real if self.is_paddles else "float64"
        return [
            *(Slot(name, SlotKind.ELEMENTS, real) for name in self.formula.states),
            *(Slot(name, SlotKind.NUMBER, number_dtype) for name in self.numbers),
        ]
