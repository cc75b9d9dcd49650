"""A script must not train without us in silence. Nothing here imports Paddle before the script has."""

from __future__ import annotations

from types import ModuleType
from typing import Any

NEVER_BUILT = (
    "the script did not let paddle_lr build its optimizer. That works in the usual training scripts of PaddleClas, "
    "PaddleDetection, PaddleYOLO, PaddleSeg (2.8 or later), PaddleOCR and PaddleVideo (without --multigrid and "
    "--train_dali), and configure_suite() must come before the optimizer is built. In a script of your own, use "
    "paddle_lr.from_config; for PaddleNLP, paddle_lr.configure_trainer"
)
BUILT: list[Any] = []


def arm(_paddle: ModuleType) -> None:
    from ...paddle_internals.first_update import before_first_updates

    before_first_updates(_require_ours)


def _require_ours(optimizer: Any) -> None:
    from ...optim.settings.table import is_from_section
    from ...paddle_internals.accumulators import parameters_of

    if not BUILT:
        raise RuntimeError(NEVER_BUILT)
    if optimizer is not None and not is_from_section(optimizer):
        ours = {parameter for own in BUILT for parameter in parameters_of(own.optimizer)}
        if not ours.isdisjoint(parameters_of(optimizer)):
            raise RuntimeError(
                f"the script updates the model with its own {type(optimizer).__name__}, and not with the optimizer "
                "that paddle_lr built; remove the line that makes it"
            )
