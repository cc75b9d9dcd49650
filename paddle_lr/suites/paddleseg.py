"""PaddleSeg: `lr_scheduler`, `optimizer` and `iters`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..config import values
from ..config.durations import REST
from ..config.loading import INHERITED
from ..config.placed import Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common
from .source import Entries, Source, Translation, product, require_optimizer, tied

_ADAM = ("beta1", "beta2", "epsilon", "lazy_mode")
_ARGUMENTS = {
    "SGD": (),
    "Momentum": ("momentum", "use_nesterov"),
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "AdamWDL_CAE": ("beta1", "beta2", "lazy_mode"),
}
_END_KEYS = {"polynomialdecay": "end_lr", "onecyclelr": "end_learning_rate"}
# The arguments of Paddle's classes that count steps.
_LENGTHS = {
    "polynomialdecay": ("decay_steps",),
    "piecewisedecay": ("boundaries",),
    "stepdecay": ("step_size",),
    "multistepdecay": ("milestones",),
    "cosineannealingdecay": ("T_max",),
    "cosineannealingwarmrestarts": ("T_0",),
    "onecyclelr": ("total_steps",),
    "linearlr": ("total_steps",),
    "reduceonplateau": ("patience", "cooldown"),
}
_DECAY_LENGTHS = ("decay_steps", "T_max", "total_steps")
_PADDLES_END_RATE = 1e-4
_PADDLES_POLYNOMIAL = {"power": 1.0, "end_lr": _PADDLES_END_RATE}
_OLD_POLYNOMIAL = {"power": 0.9, "end_lr": 0.0}


def translate(config: Source, given: Timeline) -> Translation:
    timeline = run_of(config, given)
    if timeline.updates is None:
        raise timeline.missing_length("the schedule", config.place.at("lr_scheduler"))
    is_old = _is_up_to_2_7(config.located("optimizer", None).value)
    schedule = _schedule(config.child("lr_scheduler"), max(1, round(timeline.updates)), is_old)
    return Translation(schedule, partial(_optimizer, config, is_old), timeline)


def run_of(config: Source, given: Timeline) -> Timeline:
    """Return the run. PaddleSeg has no epochs: its `iters`, which are batches, give our `max_steps`."""
    if given.has_length:
        return given
    return replace(given, max_steps=config.updates_in(config.get("iters", values.whole(1))))


def _is_up_to_2_7(optimizer: Any) -> bool | None:
    """Return whether the file is for release 2.7 or earlier, or None if no key tells."""
    keys = optimizer if isinstance(optimizer, Mapping) else {}
    if "custom_cfg" in keys or "grad_clip_cfg" in keys or keys.get("type") == "AdamWDL_CAE":
        return False
    return True if "backbone_lr_mult" in keys else None


def _schedule(lr: Source, iters: int, is_old: bool | None) -> PlacedDict:
    lr.given(INHERITED)
    name = lr.located("type")
    warmup = lr.get("warmup_iters", values.whole(0), None)
    warmup = warmup and lr.updates_in(warmup)
    start = lr.given("last_epoch")
    if warmup is None and "warmup_start_lr" in lr:
        raise lr.place.at("warmup_start_lr").error("needs warmup_iters beside it")
    first_rate = None if warmup is None else lr.located("warmup_start_lr")
    schedule = {"name": name, **lr.passed_on(["name", "iter_step"])}
    if lr.accumulate > 1:
        schedule |= _per_update(lr, str(name.value).lower())
    for key in _DECAY_LENGTHS:
        if key in schedule and schedule[key].value == iters:
            schedule[key] = Located(tied(iters), schedule[key].place)
    if str(name.value).lower() == "polynomialdecay":
        schedule.setdefault("decay_steps", tied(max(1, iters - (warmup or 0)), REST))
        old = {key: value for key, value in _OLD_POLYNOMIAL.items() if key not in schedule}
        if is_old:
            schedule |= old
        elif old and is_old is None:
            lr.place.warn(
                f"up to release 2.7, PaddleSeg took {' and '.join(f'`{key}: {old[key]:g}`' for key in old)} here, and "
                f"now it takes Paddle's default, as we do; write {' and '.join(old)} to settle it",
                "old-release",
                {lr.place.at(key).path: _PADDLES_POLYNOMIAL[key] for key in old},
            )
    if end_key := _END_KEYS.get(str(name.value).lower()):
        schedule.setdefault(end_key, _PADDLES_END_RATE)  # PaddleSeg takes it even if it is above the start.
    if warmup is not None:
        if start:
            raise lr.refusal("last_epoch", "it would move the decay and not the warm-up; remove one of them")
        length = Located(warmup, lr.place.at("warmup_iters"))
        schedule = common.warmed(lr, schedule, length, first_rate, lr.located("learning_rate"))
    return common.outermost(lr, {**schedule, **start})


def _per_update(lr: Source, name: str) -> Entries:
    """Return the arguments that count batches, for a scheduler that steps once for `accumulate` of them."""
    if name == "exponentialdecay":
        return {"gamma": lr.get("gamma", values.positive) ** lr.accumulate}
    if name in ("naturalexpdecay", "inversetimedecay"):
        return {"gamma": product(lr.get("gamma", values.rate), lr.accumulate)}
    if name not in _LENGTHS:
        raise lr.refusal("type", "we cannot make it count updates for `accumulate`; write a section with a `name`")
    return {key: lr.in_updates(key) for key in _LENGTHS[name] if key in lr}


def _optimizer(config: Source, is_old: bool | None) -> PlacedDict:
    source = config.child("optimizer", {})
    source.given(INHERITED)
    require_optimizer(source, "type")
    if source.located("type").value == "AdamWDL":
        raise source.refusal("type", "PaddleSeg itself cannot train with it; write AdamWDL_CAE")
    name = source.choice("type", _ARGUMENTS, "optimizer")
    momentum = _old_momentum(source, is_old)
    if name == "SGD" and ("momentum" in source or momentum):
        name = "Momentum"
    decay = source.get("weight_decay", values.rate, None)
    if decay is None and name.startswith("AdamW"):
        decay = 0.01
    entries = {"name": name, **momentum, **source.given(*_ARGUMENTS[name])}
    if decay is not None:
        entries["weight_decay"] = decay
    if source.located("grad_clip_cfg", None).value is not None:
        entries |= _clip(source.child("grad_clip_cfg"))
    groups = [_group(group, decay) for group in source.children("custom_cfg", None) or []]
    if name == "AdamWDL_CAE":
        if groups:
            raise source.place.at("custom_cfg").error("PaddleSeg cannot combine this with AdamWDL_CAE; remove it")
        entries |= _layer_decayed(source, decay)
    elif "backbone_lr_mult" in source:
        backbone = Located([r"^backbone\."], source.place.at("backbone_lr_mult"))
        factor = source.get("backbone_lr_mult", values.rate)
        groups.append(assembled(backbone.place, common.group(backbone, factor, None)))
    source.close(ignores_others=False)
    return assembled(source.place, common.with_groups(entries, groups, source.place.at("custom_cfg")))


def _old_momentum(source: Source, is_old: bool | None) -> Entries:
    if source.located("type").value != "sgd" or "momentum" in source:
        return {}
    if is_old is None:
        source.place.at("type").warn(
            "up to release 2.7, PaddleSeg gave `sgd` a momentum of 0.9, and now it gives none, as we do; write "
            "`momentum` to settle it",
            "old-release",
            {source.place.at("momentum").path: 0.9},
        )
    return {"momentum": 0.9} if is_old else {}


def _layer_decayed(source: Source, decay: float | None) -> Entries:
    if decay:
        problem = (
            "PaddleSeg's own AdamWDL_CAE decays pos_embed and cls_token by mistake, and paddle_lr does not; "
            "expect slightly different weights"
        )
        source.place.at("weight_decay").warn(problem, "suite-differs")
    if source.located("grad_clip_cfg", None).value is not None:
        problem = "PaddleSeg's own AdamWDL_CAE does not clip, and paddle_lr does; remove this key to train as it did"
        place = source.place.at("grad_clip_cfg")
        place.warn(problem, "suite-differs", {place.path: None})
    groups = common.layer_decayed(source.located("layerwise_decay", 0.65), ["blocks"], "embed")
    return {"name": "AdamW", **common.without_decay(*common.VIT_EMBEDDINGS), **groups}


def _clip(source: Source) -> Entries:
    name = source.choice("name", ("ClipGradByNorm", "ClipGradByGlobalNorm", "ClipGradByValue"), "gradient clip")
    limit = source.located("max" if name == "ClipGradByValue" else "clip_norm")
    if name == "ClipGradByValue" and source.get("min", values.number, None) not in (None, -values.number(*limit)):
        raise source.refusal("min", "our clip is the same on both sides of 0; write a `min` of -max")
    source.close(ignores_others=False)
    return common.clip(name, limit)


def _group(group: Source, decay: float | None) -> PlacedDict:
    patterns = Located([re.escape(group.get("name", values.text))], group.place)
    factor = group.get("lr_mult", values.rate, 1.0)
    share = group.get("weight_decay_mult", values.rate, None)
    if decay is None:
        group.ignore("weight_decay_mult", "without weight_decay")
    group.close(ignores_others=True)
    group_decay = None if decay is None or share is None else product(decay, share)
    return assembled(group.place, common.group(patterns, factor, group_decay))
