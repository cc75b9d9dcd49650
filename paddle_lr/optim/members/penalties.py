"""The regularizers that our rules add to a gradient. L1 and L2 become a part of the rule's formula."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from paddle.regularizer import L1Decay, L2Decay

from ...paddle_internals.optimizers import coefficient_of, coefficients_of
from ..engine.buckets import Bucket
from ..kernels.adjustments import add_l1, add_l2

_KNOWN = {type(None), L1Decay, L2Decay}


class Penalty(NamedTuple):
    """None leaves a term out of the formula."""

    l1: float | None = None
    l2: float | None = None

    def added_to(self, bucket: Bucket) -> Bucket:
        if self.l2 is not None:
            bucket = bucket.adjusted(add_l2, self.l2)
        if self.l1 is not None:
            bucket = bucket.adjusted(add_l1, self.l1)
        return bucket


def penalty_of(regularizer: Any) -> Penalty:
    if type(regularizer) is L1Decay:
        return Penalty(l1=coefficient_of(regularizer) or None)
    if type(regularizer) is L2Decay:
        return Penalty(l2=coefficient_of(regularizer) or None)
    return Penalty()


def key_of(regularizer: Any) -> tuple[type, Penalty]:
    """Return the same for regularizers that do the same. A suite's model has a new one for each parameter."""
    return type(regularizer), penalty_of(regularizer)


def is_custom(regularizer: Any) -> bool:
    """Say whether it is a user's, which must be called."""
    return type(regularizer) not in _KNOWN


def has_custom(regularizers: Iterable[Any]) -> bool:
    return not _KNOWN.issuperset(map(type, filter(None, regularizers)))


def fingerprint(regularizers: list[Any]) -> Any:
    """Return what stays equal for as long as the regularizers do the same."""
    return regularizers, coefficients_of(filter(None, regularizers))
