"""The argument files of the `Trainer` of PaddleNLP and PaddleFormers, and of `PromptTrainer`."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import values
from ..config.errors import nearest
from ..config.placed import Implied, Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common
from .source import Entries, Source, Translation, product

_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_SHAPES = {"num_cycles": 0.5, "min_lr": 0.0, "lr_end": 1e-7, "power": 1.0}
_PROMPT = {"ppt_learning_rate": 1e-4, "ppt_weight_decay": 0.0, **{f"ppt_adam_{key}": _ADAM[key] for key in _ADAM}}
DEFAULTS: Entries = {
    **{"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 0, "warmup_ratio": 0.0, **_SHAPES},
    **{"num_train_epochs": 1, "max_steps": -1, "decay_steps": 0},
    **{"optim": "adamw", "weight_decay": 0.0, "max_grad_norm": 1.0, **{f"adam_{key}": _ADAM[key] for key in _ADAM}},
    **{**_PROMPT, "freeze_plm": False, "freeze_dropout": False, "freeze_training": False},
}
# Subclasses of `TrainingArguments` in the libraries' own scripts have these, and each script obeys them in its own way.
SCRIPTS_KEYS = ("min_learning_rate", "lr_scheduler", "decay_function", "moe_gate_lr_ratio")
UNTRANSLATED_SWITCHES = ("use_lowprecision_moment", "use_lorapro")
OTHER_TOOLS_KEYS = ("epochs", "epoch", "iters", "lr", "optimizer", "momentum", "scheduler", "warmup", "grad_clip")
# Our class for each `lr_scheduler_type`, and the keys that it reads.
_SCHEDULES = {
    "linear": ("LinearDecayWithWarmup", ()),
    "cosine": ("CosineDecayWithWarmup", ("num_cycles", "min_lr")),
    "polynomial": ("PolyDecayWithWarmup", ("lr_end", "power")),
    "constant_with_warmup": ("ConstScheduleWithWarmup", ()),
    "constant": ("", ()),
}
# The template, and the last layer of a SoftVerbalizer.
_PROMPT_PARAMETERS = r"^template\.|^verbalizer\.head\.(.*decoder|bias$)"


class _Arguments:
    """A file may list every argument, so only one that is not at its default counts as set."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.place = source.place

    def __getitem__(self, key: str) -> Located:
        value, place = self.source.located(key, None)
        return Located(DEFAULTS[key] if value is None else value, place)

    def get(self, key: str, check: values.Check) -> Any:
        return check(*self[key])

    def ignore(self, keys: Any, reason: str) -> None:
        for key in keys:
            if self[key].value != DEFAULTS[key]:
                self.source.ignore(key, reason)

    @property
    def trains_prompt_only(self) -> bool:
        return self.get("freeze_plm", values.flag) or self.get("freeze_dropout", values.flag)


def translate(config: Source, given: Timeline) -> Translation:
    arguments = _Arguments(config)
    _warn_of_unread(config)
    if arguments.get("freeze_training", values.flag):
        raise config.refusal("freeze_training", "it trains nothing; remove it")
    timeline = run_of(config, given)
    return Translation(_schedule(arguments, timeline), partial(_optimizer, arguments), timeline)


def _warn_of_unread(config: Source) -> None:
    """Warn of unread keys that look like ours. The file's other keys are for the model and the data."""
    absent = [key for key in DEFAULTS if key not in config]
    for key in config.unread():
        if key in (*SCRIPTS_KEYS, *OTHER_TOOLS_KEYS):
            problem = "the Trainer ignores this key, and so do we; a script that reads it has a schedule of its own"
            config.place.at(key).warn(f"{problem}, or an optimizer of its own", "ignored-key")
        elif key in UNTRANSLATED_SWITCHES and config.get(key, values.flag, None):
            config.place.at(key).warn(
                "is not translated, so this is a plain AdamW; write an OPTIMIZER section for another optimizer",
                "suite-differs",
            )
        elif key not in DEFAULTS and (hint := nearest(key, absent, cutoff=0.9)):
            config.place.at(key).warn(f"the Trainer has no such argument{hint}", "misspelt-key")


def run_of(config: Source, given: Timeline) -> Timeline:
    if given.has_length:
        return given
    arguments = _Arguments(config)
    if arguments.get("max_steps", values.number) > 0:
        return replace(given, max_steps=arguments.get("max_steps", values.whole(1)))
    epochs = arguments.get("num_train_epochs", values.positive)
    if epochs == int(epochs):
        return replace(given, epochs=values.exact(epochs))
    updates = int(epochs * given.updates_per_epoch(arguments["num_train_epochs"].place))  # The trainer rounds down.
    return replace(given, max_steps=max(1, updates))


def _schedule(arguments: _Arguments, timeline: Timeline) -> Any:
    kind = values.one_of(_SCHEDULES, *arguments["lr_scheduler_type"], kind="lr_scheduler_type")
    name, keys = _SCHEDULES[kind]
    rate = arguments["learning_rate"]
    arguments.ignore([key for key in _SHAPES if key not in keys], f"with the lr_scheduler_type {kind}")
    shape = {key: arguments[key] for key in keys if key != "min_lr" or arguments[key].value}
    length = arguments["decay_steps"] if arguments.get("decay_steps", values.number) > 0 else None
    if arguments.trains_prompt_only:
        arguments.ignore([*keys, "decay_steps", "learning_rate"], "with freeze_plm")
        rate = arguments["ppt_learning_rate"]
        shape = {key: DEFAULTS[key] for key in shape}
        length = None
    if "min_lr" in shape and not arguments.trains_prompt_only:
        problem = "only PaddleFormers has this argument; remove it to decay to 0, as PaddleNLP does"
        arguments["min_lr"].place.warn(problem, "old-release")
    is_one_fall = kind == "cosine" and arguments["num_cycles"].value == _SHAPES["num_cycles"]
    if is_one_fall and length and 1.01 * length.value < (timeline.updates or 0):
        length.place.warn("the cosine climbs again after this step; make it as long as the run", "rising-rate")
    if kind == "constant":
        arguments.ignore(["warmup_steps", "warmup_ratio"], "with the lr_scheduler_type constant")
        return rate
    warmup = _warmup(arguments, timeline, may_be_share=length is None)
    needs_total = kind != "constant_with_warmup" or not isinstance(warmup.value, int)
    total = {"total_steps": length or "100%"} if needs_total else {}
    return assembled(arguments.place, {"name": name, "learning_rate": rate, **total, "warmup": warmup, **shape})


def _warmup(arguments: _Arguments, timeline: Timeline, may_be_share: bool) -> Located:
    if arguments.get("warmup_steps", values.number) > 0:
        arguments.ignore(["warmup_ratio"], "beside warmup_steps")
        return Located(arguments.get("warmup_steps", values.whole(1)), arguments["warmup_steps"].place)
    ratio = arguments.get("warmup_ratio", values.share)
    place = arguments["warmup_ratio"].place
    if not ratio or (may_be_share and timeline.updates is None):
        return Located(ratio or 0, place)
    if timeline.updates is None:
        raise timeline.missing_length("beside decay_steps, this", place)
    # The trainer multiplies floats, so to it 0.29 of 100 is 28.
    steps = int(ratio * int(timeline.updates))
    if may_be_share and steps == math.floor(values.exact(ratio) * timeline.updates):
        return Located(ratio, place)
    return Located(steps, place)


def _optimizer(arguments: _Arguments) -> PlacedDict:
    if str(arguments["optim"].value).lower() != "adamw":
        raise arguments.source.refusal("optim", "only adamw is supported; write an OPTIMIZER section")
    adam = {key: arguments[f"adam_{key}"] for key in _ADAM}
    entries: Entries = {"name": "AdamW", **adam, "weight_decay": arguments["weight_decay"], "grad_clip": None}
    if arguments.get("max_grad_norm", values.number) > 0:
        entries |= common.clip("ClipGradByGlobalNorm", arguments["max_grad_norm"])
    if arguments["weight_decay"].value or arguments["ppt_weight_decay"].value:
        entries["no_weight_decay_name"] = Implied("bias norm")
    if arguments.trains_prompt_only:
        arguments.ignore([key for key in _PROMPT if key != "ppt_learning_rate"], "with freeze_plm")
        groups = {
            "prompt": {"regex": _PROMPT_PARAMETERS},
            "plm": {"params": "*", "frozen": True, "freeze_statistics": False},
        }
        entries["groups"] = Located(groups, arguments["freeze_plm"].place)
    elif any(key in arguments.source for key in (*_PROMPT, "freeze_plm")):
        entries["groups"] = assembled(arguments.place, {"prompt": _prompt_group(arguments)})
        if entries["grad_clip"]:
            entries["grad_clip"]["per_group"] = True  # Paddle clips its parameter groups one by one.
    return assembled(arguments.place, entries)


def _prompt_group(arguments: _Arguments) -> PlacedDict:
    scale = product(
        arguments.get("ppt_learning_rate", values.rate), 1 / arguments.get("learning_rate", values.positive)
    )
    rate = {"learning_rate": {"ref": "default", "scale": scale}, "weight_decay": arguments["ppt_weight_decay"]}
    adam = {}
    for key in _ADAM:
        setting = arguments[f"ppt_adam_{key}"]
        if setting.value != arguments[f"adam_{key}"].value:
            adam[key] = setting
    return assembled(arguments["ppt_learning_rate"].place, {"regex": _PROMPT_PARAMETERS, **rate, **adam})
