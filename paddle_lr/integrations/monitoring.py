"""The direction of the metric that a trainer reports to plateaus."""

from __future__ import annotations

import re
import warnings
from typing import Any

from ..config.errors import shown
from ..schedules.plateau import follow_direction

_LOWER_IS_BETTER = re.compile(r"loss|err(or)?s?$|^([wc]er|ppl|perplexity|r?mse|mae|nll|fid)$")
_HIGHER_IS_BETTER = re.compile(
    r"^(acc|accuracy|top|f1|score|auc|precision|recall|hmean|m?ap|m?iou|dice|kappa|em|match|bleu|rouge\w*|psnr|ssim|"
    r"mcc|pearson|spearman|corr|correlation|r2)[0-9]*$"
)


def follow_metric(scheduler: Any, monitor: str, maximize: bool | None = None) -> None:
    """Give each plateau without a written `mode` the direction `maximize`, or else that of the metric's name."""
    listeners = getattr(scheduler, "plateaus", ())
    if maximize is None:
        maximize = is_higher_better(monitor)
    if maximize is None:
        if not all(listener.plateau.is_direction_written for listener in listeners):
            raise ValueError(
                f"ReduceOnPlateau cannot tell whether {shown(monitor)} should rise or fall; "
                "check that name, and write `mode: max` if higher is better, or else `mode: min`"
            )
    elif not follow_direction(listeners, maximize):
        direction = "rises" if maximize else "falls"
        mode = "max" if maximize else "min"
        warnings.warn(
            f"ReduceOnPlateau would lower the learning rate while {monitor} {direction}; give it `mode: {mode}`",
            stacklevel=2,
        )


def is_higher_better(metric: str) -> bool | None:
    words = re.findall("[a-z0-9]+", metric.lower())
    if any(map(_LOWER_IS_BETTER.search, words)):
        return False
    return True if any(map(_HIGHER_IS_BETTER.search, words)) else None
