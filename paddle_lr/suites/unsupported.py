"""Configs that we do not translate. They are named, as some would pass for another suite's and mean something else."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..config.errors import NotSupported, Place
from ..config.placed import SECTION
from ..config.values import setting

_3D_DATASETS = re.compile("kitti|nuscenes|waymo|apollo|cbgs|modelnet|blender|llff", re.IGNORECASE)
_SPEECH_KEYS = ("optim_conf", "model_optim_conf", "optimizer_params", "generator_optimizer_params", "optimizer.optim")


class _Keys:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def get(self, path: str) -> Any:
        return setting(self._config, path)

    def has(self, *paths: str) -> bool:
        return all(self.get(path) is not None for path in paths)


class Form(NamedTuple):
    name: str
    fits: Callable[[_Keys], bool]
    remedy: str = f"write an {SECTION} section"


def _is_paddle3d(keys: _Keys) -> bool:
    """Tell Paddle3D from PaddleSeg, whose layout it took. PaddleSeg's files have a `loss` and count no epochs."""
    is_3d = keys.has("epochs") or bool(_3D_DATASETS.search(str(keys.get("train_dataset.type"))))
    return is_3d and keys.has("model", "train_dataset", "optimizer.type") and not keys.has("loss")


_OLD_PADDLECLAS = Form("PaddleClas before 2.2", lambda keys: keys.has("OPTIMIZER.function", "LEARNING_RATE"))
_PADDLEX = Form(
    "PaddleX",
    lambda keys: keys.has("Global.model", "Global.mode"),
    "its optimizer is in the suite's config that PaddleX makes of it. To check that, write "
    "`paddle-lr run --dry-run` in place of `python` in your training command",
)
_FORMS = (
    Form("PaddleOCR before 2.0", lambda keys: keys.has("Optimizer.function")),
    Form(
        "PaddleSeg before 2.1",
        lambda keys: keys.has("iters", "optimizer", "learning_rate") and not keys.has("lr_scheduler"),
    ),
    Form(
        "PaddleDetection's static graph", lambda keys: keys.has("LearningRate", "max_iters") and not keys.has("epoch")
    ),
    Form(
        "PASSL or PLSC",
        lambda keys: keys.has("Optimizer", "Model", "DistributedStrategy") or keys.has("Optimizer", "LRScheduler"),
    ),
    Form("PaddleGAN", lambda keys: keys.has("optimizer", "lr_scheduler", "snapshot_config")),
    Form("PASSL", lambda keys: keys.has("optimizer", "lr_scheduler.name", "dataloader")),
    Form("Paddle3D", _is_paddle3d),
    Form("PaddleSpeech", lambda keys: any(map(keys.has, _SPEECH_KEYS))),
    Form("PaddleRec", lambda keys: keys.has("runner", "hyper_parameters")),
    _PADDLEX,
)


def unsupported_form(config: Mapping[str, Any]) -> Form | None:
    """Return the unsupported form that fits, if any. A file with our section is otherwise ours."""
    keys = _Keys(config)
    forms = (_OLD_PADDLECLAS, _PADDLEX) if SECTION in config else _FORMS
    return next((form for form in forms if form.fits(keys)), None)


def refuse_unsupported(config: Mapping[str, Any], root: Place) -> None:
    if form := unsupported_form(config):
        verdict = "cannot be read alone" if form is _PADDLEX else "is not supported"
        problem = f"this is a file of {form.name}, which {verdict}; {form.remedy}"
        raise root.error(problem, kind=NotSupported)
