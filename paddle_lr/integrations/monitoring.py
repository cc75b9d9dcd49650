"""The metric that a trainer reports to plateaus."""

import re
import warnings
from typing import Any

_SCORE = re.compile(r"(^|_)(acc|accuracy|f1|auc|precision|recall|bleu)(_|$)")


def check_direction(scheduler: Any, monitor: str) -> None:
    is_a_score = _SCORE.search(monitor.lower()) and "loss" not in monitor.lower()
    if is_a_score and not all(own.plateau.maximize for own in getattr(scheduler, "_plateaus", ())):
        warnings.warn(
            f"ReduceOnPlateau would lower the learning rate while {monitor} rises; give it `mode: max`", stacklevel=2
        )
