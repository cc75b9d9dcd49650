"""The trust ratio of a split tensor: each rank measures its part, and the ranks add up their sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from ..splits import Splits
from .buckets import Bucket
from .in_place import on_numbers


def with_whole_norms(
    buckets: Sequence[Bucket],
    tensors: Sequence[paddle.Tensor],
    splits: Splits,
    squares_of: Callable[[Bucket], np.ndarray],
) -> list[Bucket]:
    """Each split tensor that adapts becomes a bucket of its own, with its final rate. All ranks must call this."""
    kept = []
    split = []
    for bucket in buckets:
        flags = [bucket.adapts and splits.is_split(state.parameter) for state in bucket.states]
        if not all(flags):
            kept.append(bucket.part([index for index, flag in enumerate(flags) if not flag]))
        if any(flags):
            split.append(bucket.part([index for index, flag in enumerate(flags) if flag]))
    local_sums = {state.parameter: row for bucket in split for state, row in zip(bucket.states, squares_of(bucket))}
    totals = splits.totals(tensors, local_sums)
    for bucket in split:
        for index, state in enumerate(bucket.states):
            norms = np.sqrt(totals[state.parameter])
            (rate,) = on_numbers(bucket.formula.programs["trust"], [*bucket.coefficients, *norms])
            coefficients = bucket.coefficients._replace(rate=rate, adapts=False)
            kept.append(bucket.part([index])._replace(coefficients=coefficients))
    return kept
