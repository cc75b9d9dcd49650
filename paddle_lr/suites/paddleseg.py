"""PaddleSeg: `lr_scheduler`, `optimizer` and `iters`."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from ..config import values
from ..config.loading import INHERITED
from ..config.placed import Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common
from .source import Entries, Source, Translation, product, require_optimizer

_ADAM = ("beta1", "beta2", "epsilon", "lazy_mode")
_ARGUMENTS = {"SGD": (), "Momentum": ("momentum", "use_nesterov"), "Adam": _ADAM, "AdamW": _ADAM}


def translate(config: Source, given: Timeline) -> Translation:
    """PaddleSeg has no epochs: its `iters` is our `max_steps`."""
    timeline = given if given.has_length else replace(given, max_steps=config.get("iters", values.whole(1)))
    if timeline.updates is None:
        raise timeline.missing_length("the schedule", config.place.at("lr_scheduler"))
    schedule = _schedule(config.child("lr_scheduler"), max(1, round(timeline.updates)))
    return Translation(schedule, partial(_optimizer, config), timeline)


def _schedule(lr: Source, iters: int) -> PlacedDict:
    lr.given(INHERITED)
    name, warmup, start = lr.located("type"), lr.get("warmup_iters", values.whole(0), None), lr.given("last_epoch")
    if warmup is None and "warmup_start_lr" in lr:
        raise lr.place.at("warmup_start_lr").error("needs warmup_iters beside it")
    first_rate = None if warmup is None else lr.located("warmup_start_lr")
    schedule = {"name": name, **lr.passed_on(["name", "iter_step"])}
    if str(name.value).lower() == "polynomialdecay":
        schedule.setdefault("decay_steps", max(1, iters - (warmup or 0)))
    if warmup is not None:
        for key in start:
            raise lr.refusal(key, "it would move the decay and not the warm-up; remove one of them")
        length = Located(warmup, lr.place.at("warmup_iters"))
        schedule = common.warmed(lr, schedule, length, first_rate, lr.located("learning_rate"))
    return common.outermost(lr, {**schedule, **start})


def _optimizer(config: Source) -> PlacedDict:
    source = config.child("optimizer", {})
    source.given(INHERITED)
    require_optimizer(source, "type")
    if str(source.located("type").value).startswith("AdamWDL"):
        raise source.refusal("type", "it reads the model's layers; write an OPTIMIZER section with layer_decay")
    name = source.choice("type", _ARGUMENTS, "optimizer")
    name = "Momentum" if name == "SGD" and "momentum" in source else name
    decay = source.get("weight_decay", values.rate, None)
    decay = 0.01 if decay is None and name == "AdamW" else decay
    entries = {"name": name, **source.given(*_ARGUMENTS[name]), **({} if decay is None else {"weight_decay": decay})}
    if source.located("grad_clip_cfg", None).value is not None:
        entries |= _clip(source.child("grad_clip_cfg"))
    groups = [_group(group, decay) for group in source.children("custom_cfg", None) or []]
    source.close(ignores_others=False)
    return assembled(source.place, common.with_groups(entries, groups, source.place.at("custom_cfg")))


def _clip(source: Source) -> Entries:
    name = source.choice("name", ("ClipGradByNorm", "ClipGradByGlobalNorm", "ClipGradByValue"), "gradient clip")
    limit = source.located("max" if name == "ClipGradByValue" else "clip_norm")
    if name == "ClipGradByValue" and source.get("min", values.number, None) not in (None, -values.number(*limit)):
        raise source.refusal("min", "our clip is the same on both sides of 0")
    source.close(ignores_others=False)
    return common.clip(name, limit)


def _group(group: Source, decay: float | None) -> PlacedDict:
    patterns = Located([re.escape(group.get("name", values.text))], group.place)
    factor, share = group.get("lr_mult", values.rate, 1.0), group.get("weight_decay_mult", values.rate, None)
    if decay is None:
        group.ignore("weight_decay_mult", "without weight_decay")
    group.close(ignores_others=True)
    own_decay = None if decay is None or share is None else product(decay, share)
    return assembled(group.place, common.group(patterns, factor, own_decay))
