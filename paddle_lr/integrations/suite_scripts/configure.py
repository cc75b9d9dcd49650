"""`configure_suite`. It imports neither Paddle nor a suite, as a script sets their flags before it imports them."""

from __future__ import annotations

from functools import cache, partial
from importlib import import_module
from types import ModuleType

import wrapt

from .guard import Takeovers, arm

# Once a suite's module is imported, a function of its adapter gets the script's `Takeovers` and that module.
_HOOKS = {
    "ppcls.engine.engine": ("paddleclas", "take_over"),
    "ppdet.optimizer": ("paddledetection", "take_over"),
    "ppdet.engine.trainer": ("paddledetection", "follow_trainer"),
    "ppdet.utils.checkpoint": ("paddledetection", "follow_resume"),
    "paddleseg.core.train": ("paddleseg", "follow_training"),
    "paddleseg.cvlibs.builder": ("paddleseg", "take_over"),
    "paddleseg.utils.utils": ("paddleseg", "follow_resume"),
    "ppocr.optimizer": ("paddleocr", "take_over"),
    "ppocr.utils.save_load": ("paddleocr", "follow_resume"),
    "ppocr.utils.ema": ("paddleocr", "follow_average"),
    "paddlevideo.tasks.train": ("paddlevideo", "take_over"),
    "paddlex.utils.config": ("paddlex", "read_section"),
    "paddlex.repo_apis.base.runner": ("paddlex", "pass_on"),
}


def configure_suite() -> None:
    """Make a suite's training script build its optimizer and scheduler with paddle_lr. It takes no arguments.

    It is for PaddleClas, PaddleDetection, PaddleYOLO, PaddleSeg, PaddleOCR, PaddleVideo and PaddleX. Call it anywhere
    before the script builds its optimizer. If the script then updates weights with another one, that is a
    `RuntimeError`. `paddle-lr run SCRIPT` does the same without a change to the script.

    Example:
        >>> import paddle_lr
        >>> paddle_lr.configure_suite()  # In tools/train.py, below the imports.
    """
    register_hooks()


@cache
def register_hooks() -> Takeovers:
    """Hook the imports of Paddle and the suites, once in a process. Return the record that the hooks share."""
    takeovers = Takeovers()
    wrapt.register_post_import_hook(partial(arm, takeovers), "paddle")
    for module, (adapter, function) in _HOOKS.items():
        wrapt.register_post_import_hook(partial(_adapt, adapter, function, takeovers), module)
    return takeovers


def _adapt(adapter: str, function: str, takeovers: Takeovers, module: ModuleType) -> None:
    hook = getattr(import_module(f".{adapter}", __package__), function)
    hook(takeovers, module)
