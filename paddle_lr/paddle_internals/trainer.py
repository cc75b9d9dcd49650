"""PaddleNLP's `Trainer` has no public way to change how it restores an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .optimizers import unwrapped


def restore_optimizer_with(trainer: Any, restorer_for: Callable[[Any, str], Callable[[Any], None] | None]) -> None:
    """While the trainer resumes, `restorer_for(optimizer, checkpoint)` stands in for `optimizer.set_state_dict`."""

    def load(checkpoint: str | None) -> None:
        optimizer = unwrapped(trainer.optimizer)
        if checkpoint is not None and (restore := restorer_for(optimizer, checkpoint)):
            optimizer.set_state_dict = restore
        try:
            type(trainer)._load_optimizer_and_scheduler(trainer, checkpoint)
        finally:
            vars(optimizer).pop("set_state_dict", None)

    trainer._load_optimizer_and_scheduler = load
