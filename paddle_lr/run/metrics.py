"""What `Run.observe` is given, and whether it is the best so far."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..config.errors import shown
from ..distributed import ranks
from .progress import Progress
from .setup import count_of

BARE_NAME = "metric"


def means_over_ranks(metric: Any, count: Any) -> dict[str, float]:
    """Return each metric by its name, with each rank weighted by its count. All ranks must call this."""
    everyone = ranks.from_every_rank(ranks.all_or_none(lambda: _checked(metric, count)))
    names = list(everyone[0][0])
    for rank, (metrics, _) in enumerate(everyone):
        if list(metrics) != names:
            raise ValueError(
                f"rank 0 observes {shown(names)}, and rank {rank} {shown(list(metrics))}; "
                "give all ranks the same names in the same order"
            )
    counted = [(metrics, weight) for metrics, weight in everyone if weight]  # Without samples, a mean may be NaN.
    total = sum(weight for _, weight in counted)
    if not total:
        return dict.fromkeys(names, math.nan)
    return {name: sum(metrics[name] * (weight / total) for metrics, weight in counted) for name in names}


def _checked(metric: Any, count: Any) -> tuple[dict[str, float], float]:
    metrics = metric if isinstance(metric, Mapping) else {BARE_NAME: metric}
    if not metrics or not all(isinstance(name, str) and name for name in metrics):
        raise ValueError(f"observe takes a number, or a mapping from names to numbers; got {shown(metric)}")
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError):
            raise TypeError(f"observe needs one number for {shown(name)}; got {shown(value)}") from None
    return numbers, 1 if count is None else count_of(count)


def only_logged(means: Mapping[str, float], name: str) -> str:
    return (
        f"{shown(list(means))} is only logged: `best`, `patience` and ReduceOnPlateau follow {shown(name)}, the first "
        "metric of this run. If you have renamed that, use the old name again"
    )


def is_better(metric: float, best: float, mode: str) -> bool:
    """NaN is never better, and any number is better than NaN."""
    is_no_better = metric >= best if mode == "min" else metric <= best
    return not math.isnan(metric) and not is_no_better


def count_patience(progress: Progress, metric: float, mode: str) -> None:
    """The folder `best` cannot tell this: after a resume, it may be from a later step."""
    if is_better(metric, progress.best.get(mode, math.nan), mode):
        progress.best = {mode: metric}
        progress.without_better = 0
    else:
        progress.without_better += 1
