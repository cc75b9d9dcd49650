"""What an optimizer gives the engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..kernels.formula import Formula

Numbers = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """A formula, and the part of an update that runs on the host.

    Attributes:
        advance: From a tensor's numbers, which are empty before its first update, to the formula's coefficients and
            the new numbers. As keywords it gets the optimizer's arguments as they are for that tensor now, and `rate`,
            `real`, `shape`, `is_idle` and `next_beta1`.
        numbers: The names of those numbers, which are part of the state.
        copies: The states that start as a copy of the weight. The others start at 0.
        counts_idle_steps: The numbers also advance in a step without a gradient.
        is_paddles: The state is stored as by Paddle's optimizer of the same name.
    """

    formula: Formula
    advance: Callable[..., tuple[Any, Numbers]]
    numbers: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    counts_idle_steps: bool = False
    is_paddles: bool = False
