"""The argument files of the `Trainer` of PaddleNLP, PaddleFormers and Hugging Face, and of `PromptTrainer`."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import values
from ..config.errors import nearest
from ..config.placed import SECTION, Implied, Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common, hugging_face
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
# A key with such a word is about the optimizer, unless it also has one that says how that is stored or run.
_OPTIMIZING = re.compile(
    r"(^|_)(lrs?|learning_rate|decay|warmup|optim|optimizer|scheduler|adamw?|badam|galore|apollo|lora_?plus)(_|$)"
)
_RUNNING = re.compile(r"(^|_)(offload|shard|fused?|load|save|overlap|unbalanced|timer|benchmark)(_|$)")
# PaddleNLP has none of these.
FORMERS_MARKS = (
    *("stage", "fine_tuning", "train_dataset_type", "convert_from_hf", "load_from_hf", "save_to_hf"),
    *("load_checkpoint_format", "save_checkpoint_format", "recompute_method", "recompute_num_layers"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "sharding_parallel_size"),
)
# Our class for each `lr_scheduler_type`, and the keys that it reads.
_SCHEDULES = {
    "linear": ("LinearDecayWithWarmup", ()),
    "cosine": ("CosineDecayWithWarmup", ("num_cycles", "min_lr")),
    "polynomial": ("PolyDecayWithWarmup", ("lr_end", "power")),
    "constant_with_warmup": ("ConstScheduleWithWarmup", ()),
    "constant": ("", ()),
    hugging_face.COSINE_WITH_FLOOR: ("CosineDecayWithWarmup", ("num_cycles",)),
    hugging_face.STABLE_DECAY: ("", ()),
}
# The template, and the last layer of a SoftVerbalizer.
_PROMPT_PARAMETERS = r"^template\.|^verbalizer\.head\.(.*decoder|bias$)"


class _Arguments:
    """A file may list every argument, so only one that is not at its default counts as set."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.place = source.place
        self.is_hugging_face = hugging_face.is_theirs(source)
        self._defaults = dict(DEFAULTS)
        if self.is_hugging_face:
            self._defaults["num_train_epochs"] = hugging_face.DEFAULT_EPOCHS

    def __getitem__(self, key: str) -> Located:
        value, place = self.source.located(key, None)
        return Located(self._defaults[key] if value is None else value, place)

    def rounded(self, updates: Any) -> int:
        """Make a number of updates whole, as the file's trainer does."""
        return math.ceil(updates) if self.is_hugging_face else math.floor(updates)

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
    hugging_face.check_deepspeed(config)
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
        elif key in DEFAULTS or key in (SECTION, hugging_face.OPTIONS):
            continue
        elif hint := nearest(key, absent, cutoff=0.9):
            config.place.at(key).warn(f"the Trainer has no such argument{hint}", "misspelt-key")
        elif _changes_optimizer(str(key), config.located(key).value):
            config.place.at(key).warn(
                "is not translated, although it seems to change the optimizer; "
                "say the same in an OPTIMIZER section, or remove it",
                "suite-differs",
            )


def _changes_optimizer(key: str, value: Any) -> bool:
    is_neutral_factor = key.endswith(("_scale", "_ratio", "_bound")) and value == 1
    is_on = bool(value) and not is_neutral_factor
    return is_on and bool(_OPTIMIZING.search(key)) and not _RUNNING.search(key)


def run_of(config: Source, given: Timeline) -> Timeline:
    if given.has_length:
        return given
    arguments = _Arguments(config)
    if arguments.get("max_steps", values.number) > 0:
        return replace(given, max_steps=arguments.get("max_steps", values.whole(1)))
    epochs = arguments.get("num_train_epochs", values.positive)
    if epochs == int(epochs):
        return replace(given, epochs=values.exact(epochs))
    updates = arguments.rounded(epochs * given.updates_per_epoch(arguments["num_train_epochs"].place))
    return replace(given, max_steps=max(1, updates))


def _schedule(arguments: _Arguments, timeline: Timeline) -> Any:
    if str(arguments["lr_scheduler_type"].value).lower() in hugging_face.OTHER_SCHEDULES:
        raise arguments.source.refusal("lr_scheduler_type", "write this schedule in an OPTIMIZER section")
    kind = values.one_of(_SCHEDULES, *arguments["lr_scheduler_type"], kind="lr_scheduler_type")
    options = hugging_face.options_of(arguments.source)
    if kind == hugging_face.STABLE_DECAY:
        arguments.ignore([*_SHAPES, "decay_steps"], f"with the lr_scheduler_type {kind}")
        warmup = _warmup(arguments, timeline, may_be_share=timeline.updates is None)
        schedule = hugging_face.stable_decay(options, arguments["learning_rate"], warmup)
    else:
        schedule = _one_decay(arguments, kind, options, timeline)
    options.close(ignores_others=kind.startswith("constant"))
    return schedule


def _one_decay(arguments: _Arguments, kind: str, options: Source, timeline: Timeline) -> Any:
    name, keys = _SCHEDULES[kind]
    rate = arguments["learning_rate"]
    arguments.ignore([key for key in _SHAPES if key not in keys], f"with the lr_scheduler_type {kind}")
    shape = {key: arguments[key] for key in keys if key != "min_lr" or arguments[key].value}
    given_options = options.given(*(key for key in keys if key != "min_lr"))
    arguments.ignore(given_options, f"beside the one in {hugging_face.OPTIONS}")
    shape |= given_options
    length = arguments["decay_steps"] if arguments.get("decay_steps", values.number) > 0 else None
    if arguments.trains_prompt_only:
        arguments.ignore([*keys, "decay_steps", "learning_rate"], "with freeze_plm")
        rate = arguments["ppt_learning_rate"]
        shape = {key: DEFAULTS[key] for key in shape}
        length = None
    is_formers = any(key in arguments.source for key in FORMERS_MARKS)
    if "min_lr" in shape and not (is_formers or arguments.trains_prompt_only):
        problem = "only PaddleFormers has this argument; remove it to decay to 0, as PaddleNLP does"
        arguments["min_lr"].place.warn(problem, "old-release")
    if kind == hugging_face.COSINE_WITH_FLOOR:
        shape["min_lr"] = hugging_face.floor_of(options, values.rate(*rate))
    ends_early = length is not None and 1.01 * length.value < (timeline.updates or 0)
    if length and ends_early and "num_cycles" in shape and shape["num_cycles"].value == _SHAPES["num_cycles"]:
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
    steps = arguments.rounded(ratio * int(timeline.updates))
    if may_be_share and steps == math.floor(values.exact(ratio) * timeline.updates):
        return Located(ratio, place)
    return Located(steps, place)


def _optimizer(arguments: _Arguments) -> PlacedDict:
    if str(arguments["optim"].value).lower() not in ("adamw", *hugging_face.ADAMW_NAMES):
        raise arguments.source.refusal("optim", "only plain AdamW is supported; write an OPTIMIZER section")
    if arguments.source.get("adafactor", values.flag, None):
        raise arguments.source.refusal("adafactor", "only plain AdamW is supported; write an OPTIMIZER section")
    adam = {key: arguments[f"adam_{key}"] for key in _ADAM}
    entries: Entries = {"name": "AdamW", **adam, "weight_decay": arguments["weight_decay"], "grad_clip": None}
    if arguments.get("max_grad_norm", values.number) > 0:
        entries |= common.clip("ClipGradByGlobalNorm", arguments["max_grad_norm"])
    may_get_decay = values.setting(arguments.source.located(SECTION, None).value or {}, "weight_decay")
    if arguments["weight_decay"].value or arguments["ppt_weight_decay"].value or may_get_decay:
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
