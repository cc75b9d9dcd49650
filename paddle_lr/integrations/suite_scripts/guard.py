"""A script must not train without us in silence. Nothing here imports Paddle before the script has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ...suites.overrides import Override
    from .takeover import Takeover

NEVER_BUILT = (
    "the script did not let paddle_lr build its optimizer. That works in the usual training scripts of PaddleClas, "
    "PaddleDetection, PaddleYOLO, PaddleSeg (2.8 or later), PaddleOCR, PaddleVideo (without --multigrid and "
    "--train_dali) and PaddleX, and configure_suite() must come before the optimizer is built. In a script of your "
    "own, use paddle_lr.from_config; for PaddleNLP, paddle_lr.configure_trainer"
)


class EndOfScript(BaseException):
    """Ends a script after a dry run or a range test. The script's `except Exception` lets it pass."""


class DeadRun(FloatingPointError):
    """The script's updates cannot train its model."""


@dataclass
class Takeovers:
    """What the command asks of a script, and the takeovers that have built an optimizer for it.

    Attributes:
        command: The words that start the same command for another script, if there is a command.
        overrides: The command's `-o`.
        scratch: For a dry run or a range test, a folder for whatever the script insists on writing.
        has_child: Whether the work was passed on to another process.
    """

    built: list[Takeover] = field(default_factory=list)
    command: Sequence[str] = ()
    overrides: Sequence[Override] = ()
    is_dry_run: bool = False
    is_range_test: bool = False
    scratch: str | None = None
    has_child: bool = False


def arm(takeovers: Takeovers, _paddle: ModuleType) -> None:
    from ...paddle_internals.first_update import before_first_updates

    before_first_updates(partial(_require_ours, takeovers))


def _require_ours(takeovers: Takeovers, optimizer: Any) -> None:
    from ...optim.settings.table import is_from_section
    from ...paddle_internals.accumulators import parameters_of

    if not takeovers.built:
        raise RuntimeError(NEVER_BUILT)
    if optimizer is not None and not is_from_section(optimizer):
        ours = {parameter for takeover in takeovers.built for parameter in parameters_of(takeover.optimizer)}
        if not ours.isdisjoint(parameters_of(optimizer)):
            raise RuntimeError(
                f"the script updates the model with its own {type(optimizer).__name__}, and not with the optimizer "
                "that paddle_lr built; remove the line that makes it"
            )
