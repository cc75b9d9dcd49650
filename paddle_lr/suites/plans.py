"""Any config that we read, as our section and its run."""

from __future__ import annotations

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from ..config import durations, values
from ..config.arguments import require_key
from ..config.errors import ConfigError, Place, nearest
from ..config.loading import INCLUDE_KEYS
from ..config.placed import SECTION, Located, assembled, place_of
from . import paddleclas, paddledetection, paddleocr, paddleseg
from .source import Source

_TRANSLATORS = {
    "PaddleClas": paddleclas.translate,
    "PaddleOCR": paddleocr.translate,
    "PaddleDetection": paddledetection.translate,
    "PaddleSeg": paddleseg.translate,
}
# The top-level keys that hold a suite's schedule and optimizer, and the keys that set its run.
SECTIONS = (SECTION, "Optimizer", "LearningRate", "OptimizerBuilder", "lr_scheduler", "optimizer")
RUN_KEYS = ("epochs", "epoch", "iters", "Global.epochs", "Global.epoch_num", "Global.iter_per_epoch")


class Plan(NamedTuple):
    """If a suite's optimizer is beyond us, `refusal` says why, and the section has its `learning_rate` alone."""

    section: Mapping[str, Any]
    place: Place
    num_iters: int | None
    epochs: Fraction | None
    suite: str | None = None
    refusal: ConfigError | None = None

    def without_optimizer(self, refusal: ConfigError) -> Plan:
        rate = Located(self.section["learning_rate"], self.place.at("learning_rate"))
        return self._replace(section=assembled(self.place, {"learning_rate": rate}), refusal=refusal)


def suite_of(config: Mapping[str, Any]) -> str | None:
    """None for our own section, which is PaddleVideo's too, and for a file without an optimizer."""
    if SECTION in config:
        return None
    found = [
        name for name, key in (("PaddleDetection", "LearningRate"), ("PaddleSeg", "lr_scheduler")) if key in config
    ]
    if "Optimizer" in config and "Global" in config:
        settings = config["Global"] if isinstance(config["Global"], Mapping) else {}
        is_ocr = "Architecture" in config or ("epoch_num" in settings and "Arch" not in config)
        if "epoch_num" in settings and "epochs" in settings and not {"Arch", "Architecture"} & config.keys():
            found.append("PaddleClas")
        found.append("PaddleOCR" if is_ocr else "PaddleClas")
    if len(found) > 1:
        raise place_of(config, Place()).error(f"has the keys of both {' and '.join(found)}; remove those of one")
    if not found and "OptimizerBuilder" in config:
        return "PaddleDetection"
    if not found and "optimizer" in config and "iters" in config:
        return "PaddleSeg"
    return next(iter(found), None)


def is_whole(config: Mapping[str, Any]) -> bool:
    """Whether it has an optimizer, and is not just a part that a suite's other files include."""
    needed = {"PaddleDetection": {"LearningRate", "epoch"}, "PaddleSeg": {"lr_scheduler", "iters"}}
    if suite := suite_of(config):
        return all(nearest(key, config, cutoff=0.85) for key in needed.get(suite, ()))  # A typo makes no fragment.
    near_misses = (value for key, value in config.items() if nearest(key, [SECTION], cutoff=0.85))
    return SECTION in config or any(isinstance(value, Mapping) and "learning_rate" in value for value in near_misses)


def one_by_one(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A config for each optimizer. Only PaddleClas has several."""
    is_list = suite_of(config) == "PaddleClas" and isinstance(config["Optimizer"], list) and config["Optimizer"]
    return list(paddleclas.one_by_one(config)) if is_list else [config]


def plan_of(config: Mapping[str, Any], num_iters: int | None, epochs: Any) -> Plan:
    root, suite = place_of(config, Place()), suite_of(config)
    for key in set(INCLUDE_KEYS).intersection(config):
        raise root.at(key).error("includes are relative to a file; pass its path, or the result of load_config")
    epochs = durations.read_epochs(epochs, Place(("epochs",)))
    if suite is None:
        require_key(config, SECTION, root)
        place = place_of(config[SECTION], root.at(SECTION))
        epochs = epochs or durations.read_epochs(config.get("epochs"), root.at("epochs"))
        return Plan(values.mapping(config[SECTION], place), place, num_iters, epochs)
    translation = _TRANSLATORS[suite](Source(config, root, suite), num_iters, epochs)
    refusal = None
    try:
        optimizer = translation.optimizer()
    except ConfigError as error:
        optimizer, refusal = assembled(root, {}), error
    entries = {key: Located(value, optimizer.place.at(key)) for key, value in optimizer.items()}
    groups = {"groups": entries.pop("groups")} if "groups" in entries else {}
    section = assembled(optimizer.place, {**entries, "learning_rate": translation.learning_rate, **groups})
    return Plan(section, section.place, translation.num_iters, translation.epochs, suite, refusal)
