"""Updates that are not made: spikes, and gradients that are not finite."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable

from .progress import Progress
from .update import Outcome

_MOST_SKIPS = 10
_NORMS = 128
_FEWEST_NORMS = 64
_DEVIATIONS = 6
# Norms that are all the same differ by their rounding.
_LEAST_DEVIATION = 1e-6


def is_spike(norms: list[float], norm: float, *, is_watching: bool) -> bool:
    """Compare a norm with the last ones, and add it to them. So a lasting change is soon accepted.

    A run that is not watching keeps them too, for a branch that will.
    """
    limit = math.inf
    if is_watching and len(norms) >= _FEWEST_NORMS:
        mean = math.fsum(norms) / len(norms)
        deviation = math.dist(norms, [mean] * len(norms)) / math.sqrt(len(norms))
        limit = mean + _DEVIATIONS * max(deviation, _LEAST_DEVIATION * mean)
    norms.append(norm)
    del norms[:-_NORMS]
    return norm > limit


def count_skips(progress: Progress, outcome: Outcome, warn_of_overflow: Callable[[str], None] | None) -> None:
    """Warn of a gradient that is not finite, and raise if that lasts. `warn_of_overflow` is for a run with a scaler."""
    if outcome.is_applied or outcome.is_spike:
        progress.skips = 0
        return
    if outcome.norm is None:
        return
    if not outcome.may_be_overflow:
        progress.skips += 1
    problem = (
        f"after update {progress.step:,}, {outcome.culprit} has NaN or infinity, or is too large to square "
        f"(the loss is {outcome.loss:g})"
    )
    if progress.skips >= _MOST_SKIPS:
        raise FloatingPointError(
            f"{problem}, {progress.skips} times in a row; lower the learning rate, or check the data"
        )
    if warn_of_overflow:
        warn_of_overflow(
            f"{problem}, so the update is skipped; with a scaler, that is normal now and then, and needs no action"
        )
    else:
        warnings.warn(
            f"{problem}, so the update is skipped; if this repeats, lower the learning rate, or check the data",
            stacklevel=3,
        )
