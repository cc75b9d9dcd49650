"""The `Trainer` of PaddleNLP and PaddleFormers has no public hook where it wraps, saves or restores an optimizer.

Each hook here is an attribute of one trainer, which hides the method of its class.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

Context = AbstractContextManager[Any]


def around_wrapping(trainer: Any, context: Callable[[], Context]) -> None:
    """Wrapping gives the model and the optimizer to AMP and fleet. By then, a resumed model has its parameters."""
    _around(trainer, "_wrap_model", lambda *_, **__: context())


def around_saving(trainer: Any, context: Callable[[], Context]) -> None:
    _around(trainer, "_save_checkpoint", lambda *_, **__: context())


def around_restoring(trainer: Any, context: Callable[[str | None], Context]) -> None:
    """`context` gets the checkpoint's folder. Meanwhile the trainer calls the optimizer's `set_state_dict`."""
    _around(trainer, "_load_optimizer_and_scheduler", context)


def around_restoring_flex(trainer: Any, context: Callable[[str], Context]) -> None:
    """`context` gets the checkpoint's folder. Meanwhile the trainer fills what `sharded_state_dict` gives it."""
    if hasattr(trainer, "_load_flex_checkpoint"):
        _around(trainer, "_load_flex_checkpoint", context)


def _around(trainer: Any, name: str, context: Callable[..., Context]) -> None:
    method = getattr(trainer, name)

    def within_context(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(trainer, name, within_context)
