"""The trust ratio of a split tensor: each rank measures its part, and the ranks add up their sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from ..splits import Splits
from .in_place import on_numbers
from .slot import Cohort


def with_whole_norms(
    cohorts: Sequence[Cohort],
    tensors: Sequence[paddle.Tensor],
    splits: Splits,
    squares_of: Callable[[Cohort], np.ndarray],
) -> list[Cohort]:
    """Each split tensor that adapts becomes a cohort of its own, with its final rate. All ranks must call this."""
    kept, split = [], []
    for cohort in cohorts:
        flags = [cohort.adapts and splits.is_split(slot.parameter) for slot in cohort.slots]
        kept += [cohort.part([index for index, flag in enumerate(flags) if not flag])] if not all(flags) else []
        split += [cohort.part([index for index, flag in enumerate(flags) if flag])] if any(flags) else []
    own = {slot.parameter: row for cohort in split for slot, row in zip(cohort.slots, squares_of(cohort))}
    totals = splits.totals(tensors, own)
    for cohort in split:
        for slot, gradient in zip(cohort.slots, cohort.gradients):
            norms = np.sqrt(totals[slot.parameter])
            (rate,) = on_numbers(cohort.kind.formula.programs["trust"], [*cohort.coefficients, *norms])
            kept.append(Cohort(cohort.coefficients._replace(rate=rate, adapts=False), [slot], [gradient]))
    return kept
