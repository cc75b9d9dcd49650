"""The trainers of PaddleNLP, PaddleFormers and PaddleDetection, and `paddle.Model`, have few public hooks.

A hook here is usually an attribute of one trainer, which hides the method of its class.
"""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle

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


def around_evaluating(trainer: Any, context: Callable[[], Context]) -> None:
    """A subclass may replace any of these methods, and call only the others."""
    for name in ("evaluate", "predict", "evaluation_loop", "prediction_loop"):
        if hasattr(trainer, name):
            _around(trainer, name, lambda *_, **__: context())


def around_exporting(trainer: Any, context: Callable[[], Context]) -> None:
    """The trainer also comes here for the weights of a checkpoint."""
    for name in ("save_model", "export_model"):
        if hasattr(trainer, name):
            _around(trainer, name, lambda *_, **__: context())


def before_callbacks(trainer_class: Any, call: Callable[[Any], None]) -> None:
    """Give each trainer of PaddleDetection to `call`, before it makes its callbacks."""
    init_callbacks = trainer_class._init_callbacks

    def call_and_init(trainer: Any) -> None:
        call(trainer)
        init_callbacks(trainer)

    trainer_class._init_callbacks = call_and_init


def loads_flex(trainer: Any) -> bool:
    return getattr(trainer.args, "load_checkpoint_format", None) == "flex_checkpoint"


def restore_optimizer(trainer: Any, checkpoint: str) -> None:
    """Load the optimizer as for a resume. A flex checkpoint loads the weights with it."""
    if loads_flex(trainer):
        trainer._load_flex_checkpoint(checkpoint)
    else:
        trainer._load_optimizer_and_scheduler(checkpoint)


def around_model_passes(model: Any, context: Callable[[], Context]) -> None:
    """Enter `context` around each pass of a `paddle.Model` that evaluates or predicts. Callbacks run outside of it."""
    for name in ("eval_batch", "predict_batch"):
        _around(model, name, lambda *_, **__: context())
    _around(model, "_run_one_epoch", lambda _, __, mode, *___: nullcontext() if mode == "train" else context())


def around_model_saving(model: Any, context: Callable[[bool], Context]) -> None:
    """`context` is told whether the files are for more training, and so hold the optimizer."""

    def saving(path: str, training: bool = True) -> Context:
        if training:
            saved_paths(model).add(path)
        return context(training)

    _around(model, "save", saving)


def saved_paths(model: Any) -> set[str]:
    """Return the paths of a `paddle.Model`'s saves for more training, since the caller last cleared this set."""
    return vars(model).setdefault("_saved_paths", set())


def loading_model() -> paddle.Model | None:
    """Find the `paddle.Model` whose `load` is running. Paddle gives an optimizer no other link to it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is paddle.Model.load.__code__:
            return frame.f_locals["self"]
    return None


def _around(trainer: Any, name: str, context: Callable[..., Context]) -> None:
    method = getattr(trainer, name)

    @functools.wraps(method)
    def within_context(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(trainer, name, within_context)
