"""What happens to a gradient before a rule sees it, as a part of the rule's formula."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import Any

from .formula import Formula, Value

# From a weight, its gradient and some coefficients, to the adjusted gradient.
Adjustment = Callable[..., Value]


def clip_by_value(w: Value, g: Value, low: Value, high: Value) -> Value:
    return (high <= g).where(high, g.maximum(low))


def add_l1(w: Value, g: Value, l1: Value) -> Value:
    return g + l1 * w.sign()


def add_l2(w: Value, g: Value, l2: Value) -> Value:
    return (l2 * l2 <= 0).where(g, g + l2 * w)  # 0 times an infinite weight, as in a mask, would be NaN.


@cache
def adjusted(formula: Formula, adjustment: Adjustment) -> Formula:
    """Return the formula with the adjustment before it. The adjustment's coefficients follow those of the formula."""
    fields = list(signature(adjustment).parameters)[2:]

    def after_adjustment(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda c, w, g, *states: function(c, w, adjustment(w, g, *(getattr(c, key) for key in fields)), *states)

    return replace(
        formula,
        coefficients=namedtuple("Coefficients", [*formula.coefficients._fields, *fields]),
        update=after_adjustment(formula.update),
        measure=formula.measure and after_adjustment(formula.measure),
    )
