"""PaddleDetection and its fork PaddleYOLO: `LearningRate`, `OptimizerBuilder` and `epoch`."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from ..config import values
from ..config.placed import Located, PlacedDict, assembled
from ..config.timeline import Timeline, required_iters
from . import common
from .common import EpochUnits
from .source import Entries, Source, Translation, in_epochs, product, tied, with_length

_SCHEDULERS = [{"name": "PiecewiseDecay"}, {"name": "LinearWarmup"}]
_OPTIMIZER = {"type": "Momentum", "momentum": 0.9}
_REGULARIZER = {"type": "L2", "factor": 1e-4}
# For these, PaddleYOLO's trainer overwrites the optimizer's momentum.
YOLO_ARCHITECTURES = ("YOLOv5", "YOLOv6", "YOLOv7", "YOLOv8")
# These multiply their loss by the global batch size, and YOLOv6 by the number of cards.
SUMMING_ARCHITECTURES = ("YOLOv5", "YOLOv7", "YOLOv8")
_YOLO_MOMENTUM = {"shape": "linear", "from": 0.8, "to": 0.937, "length": "3 epochs"}


def translate(config: Source, given: Timeline) -> Translation:
    timeline = with_length(config, "epoch", given)
    lr = config.child("LearningRate")
    units = EpochUnits.of(timeline, lr.place)
    base = lr.get("base_lr", values.rate, 0.01)
    schedule = _schedule(lr, base, units)
    return Translation(schedule, partial(_optimizer, config, base, schedule["name"]), timeline)


def _schedule(lr: Source, base: float, units: EpochUnits) -> PlacedDict:
    schedulers = lr.children("schedulers", _SCHEDULERS)
    lr.close(ignores_others=False)
    warms_up = bool(schedulers) and schedulers[0].get("use_warmup", values.flag, True)
    used = 2 if warms_up else 1
    if len(schedulers) < used:
        problem = "expected a decay and then a warm-up, or a decay with `use_warmup: false`"
        raise lr.place.at("schedulers").error(problem)
    decay = schedulers[0]
    name = decay.choice("name", _DECAYS, "decay")
    ramp = _ramp(schedulers[1], units) if warms_up else {}
    reason = "after the warm-up" if warms_up else "because the decay has `use_warmup: false`"
    for unused in schedulers[used:]:
        unused.place.warn(f"PaddleDetection ignores this entry {reason}; remove it", "ignored-key")
    schedule = _DECAYS[name](decay, base, ramp, units)
    decay.close(ignores_others=False)
    return common.outermost(decay, schedule)


def _ramp(warmup: Source, units: EpochUnits) -> Entries:
    name = warmup.choice("name", ("LinearWarmup", "ExpWarmup", "BurninWarmup"), "warm-up")
    if name == "BurninWarmup":
        return _burn_in(warmup, units)
    if name == "ExpWarmup" and not any(key in warmup for key in ("steps", "epochs", "power")):
        problem = "lasts for 1000 steps, but in release 2.4 of PaddleDetection for 5; write `steps` to settle it"
        warmup.place.warn(problem, "old-release", {warmup.place.at("steps").path: 1000})
    is_linear = name == "LinearWarmup"
    steps = warmup.get("steps", values.whole(0), 500 if is_linear else 1000)
    epochs = None
    if not is_linear or warmup.get("epochs_first", values.flag, True):
        epochs = warmup.get("epochs", values.non_negative, None)
    else:
        warmup.ignore("epochs", "because epochs_first is false")
    if epochs is None:
        length = Located(f"{max(1, warmup.updates_in(steps))} steps", warmup.place.at("steps"))
    else:
        length = Located(in_epochs(epochs) if epochs else "1 step", warmup.place.at("epochs"))
        warmup.ignore("steps", "beside epochs")
    key, default = ("start_factor", 1 / 3) if is_linear else ("power", 2)
    ramp = {"warmup_steps": length, key: warmup.located(key, default)}
    warmup.close(ignores_others=False)
    return ramp


def _burn_in(warmup: Source, units: EpochUnits) -> Entries:
    """Translate the `BurninWarmup` of releases 2.3 and 2.4. It ends with the first epoch at the latest."""
    steps = warmup.updates_in(warmup.get("steps", values.whole(1), 1000))
    place = warmup.place.at("steps")
    warmup.close(ignores_others=False)
    return {"warmup_steps": Located(f"{min(steps, required_iters(units.num_iters, place))} steps", place), "power": 4}


def _piecewise(decay: Source, base: float, ramp: Entries, units: EpochUnits) -> Entries:
    milestones = units.boundaries(decay, "milestones", [8, 11])
    rates = decay.located("values", None)
    if rates.value is not None:
        if ramp:
            raise rates.place.error("PaddleDetection cannot combine values with a warm-up; give factors in gamma")
        decay.ignore("gamma", "beside values")
        return common.piecewise(milestones, rates)
    gamma = decay.located("gamma", [0.1, 0.01])
    if isinstance(gamma.value, list):
        factors = values.list_of(values.rate)(*gamma)
    else:
        factors = [values.rate(*gamma) * 0.1**index for index in range(len(milestones.value))]
    count = len(milestones.value)
    if len(factors) < count:
        raise gamma.place.error(f"needs a factor for each of the {count} milestones")
    if len(factors) > count:
        problem = f"is {factors}, so Paddle skips some factors and takes the last; give {count}"
        factors = [*factors[: max(0, count - 1)], factors[-1]]
        gamma.place.warn(problem, "extra-values", {gamma.place.path: factors})
    rates = Located([base, *(product(base, factor) for factor in factors)][-count - 1 :], gamma.place)
    levels = common.piecewise(milestones, rates)
    if not ramp:
        return levels
    peak = {"peak": base} if in_epochs(0) in milestones.value else {}
    return {"name": "WarmupOverlay", **ramp, **peak, "learning_rate": assembled(decay.place, levels)}


def _cosine(decay: Source, base: float, ramp: Entries, units: EpochUnits) -> Entries:
    epochs = decay.get("max_epochs", values.positive, 1000)
    length = tied(in_epochs(epochs)) if epochs == units.epochs else in_epochs(epochs)
    total = Located(length, decay.place.at("max_epochs"))
    floor = Located(product(base, decay.get("min_lr_ratio", values.rate, 0.0)), decay.place.at("min_lr_ratio"))
    plateau = decay.get("last_plateau_epochs", values.non_negative, 0)
    if not ramp and not plateau:
        return {"name": "CosineAnnealingDecay", "learning_rate": base, "T_max": total, "eta_min": floor}
    end = {"min_lr": floor}
    if plateau:
        end["plateau_steps"] = Located(in_epochs(plateau), decay.place.at("last_plateau_epochs"))
    return {"name": "WarmupCosinePlateau", "learning_rate": base, **ramp, "total_steps": total, **end}


def _yolo(decay: Source, base: float, ramp: Entries, units: EpochUnits) -> Entries:
    if not ramp:
        raise decay.place.at("use_warmup").error("PaddleYOLO cannot run YOLOv5LRDecay without a warm-up; add one")
    epochs, place = decay.located("max_epochs", 300)
    ends = {
        "max_epochs": Located(tied(epochs) if epochs == units.epochs else epochs, place),
        **decay.given("min_lr_ratio"),
    }
    return {"name": "YOLOv5LRDecay", "learning_rate": base, **ends, **ramp}


_DECAYS = {"PiecewiseDecay": _piecewise, "CosineDecay": _cosine, "YOLOv5LRDecay": _yolo}


def _optimizer(config: Source, base: float, schedule: str) -> PlacedDict:
    builder = config.child("OptimizerBuilder", {})
    optimizer = builder.child("optimizer", _OPTIMIZER)
    name = optimizer.located("type")
    if name.value == "AdamWDL":
        entries = _layer_decayed(builder, optimizer)
    else:
        decay = _decay(builder, optimizer, name.value)
        groups = [_group(group, base) for group in optimizer.children("param_groups", None) or []]
        groups += _exempt_by_name(optimizer, schedule)
        entries = {"name": name, **optimizer.passed_on(common.OUR_KEYS), **decay, **_clip(builder)}
        entries = common.with_groups(entries | _momentum(config, optimizer), groups, optimizer.place.at("param_groups"))
    builder.close(ignores_others=False)
    return assembled(optimizer.place, entries)


def _layer_decayed(builder: Source, optimizer: Source) -> Entries:
    betas = optimizer.get("betas", values.list_of(Located), [0.9, 0.999])
    place = optimizer.place.at("betas")
    if len(betas) != 2:
        raise place.error("expected two numbers, such as [0.9, 0.999]")
    optimizer.choice("set_param_lr_func", ["layerwise_lr_decay"], "function", "layerwise_lr_decay")
    _decay(builder, optimizer, "AdamW")
    entries: Entries = {"name": Located("AdamW", optimizer.place.at("type")), "beta1": betas[0], "beta2": betas[1]}
    entries |= {"weight_decay": optimizer.located("weight_decay", 0.05), **_clip(builder)}
    if "grad_clip" in entries:
        problem = "PaddleDetection's own AdamWDL does not clip, and paddle_lr does; remove this key to train as it did"
        entries["grad_clip"].place.warn(problem, "suite-differs", {entries["grad_clip"].place.path: None})
    if optimizer.get("filter_bias_and_bn", values.flag, True):
        entries |= common.without_decay(*optimizer.get("skip_decay_names", values.list_of(values.text), None) or [])
    else:
        optimizer.ignore("skip_decay_names", "because filter_bias_and_bn is false")
    rate = optimizer.located("layer_decay", 0.65)
    count = optimizer.located("num_layers")
    optimizer.close(ignores_others=False)
    return entries | common.layer_decayed(rate, ["blocks", "layers"], "cls_token|patch_embed|pos_embed", count)


def _exempt_by_name(optimizer: Source, schedule: str) -> list[PlacedDict]:
    """Translate the `without_weight_decay_params` of release 2.3."""
    parts = optimizer.get("without_weight_decay_params", values.list_of(values.text), None)
    patterns = Located(list(map(re.escape, parts or ())), optimizer.place.at("without_weight_decay_params"))
    if parts and schedule == "WarmupCosinePlateau":
        patterns.place.warn(
            "is a key of release 2.3, whose CosineDecay ran during the warm-up; here it starts after the warm-up, as "
            "since 2.4. Write param_groups to confirm that",
            "old-release",
        )
    return [assembled(patterns.place, common.group(patterns, 1, 0.0))] if parts else []


def _momentum(config: Source, optimizer: Source) -> Entries:
    architecture = config.located("architecture", None).value
    if architecture not in YOLO_ARCHITECTURES or optimizer.located("type").value not in ("Momentum", "RMSProp"):
        return {}
    if optimizer.get("momentum", values.share, None) not in (None, _YOLO_MOMENTUM["to"]):
        optimizer.ignore("momentum", f"for {architecture}, whose momentum goes from 0.8 to 0.937 in three epochs")
    return {"momentum": {"phases": [_YOLO_MOMENTUM, {"shape": "constant"}]}}


def _decay(builder: Source, optimizer: Source, name: Any) -> Entries:
    is_regularized = builder.located("regularizer", _REGULARIZER).value not in (None, False, "None", {})
    if str(name).lower() == "adamw":
        if is_regularized:
            builder.ignore("regularizer", "with AdamW, which has its own weight_decay")
        return optimizer.given("weight_decay")
    optimizer.ignore("weight_decay", "except in AdamW, and takes the regularizer")
    if not is_regularized:
        return {}
    return {"weight_decay": common.regularizer(builder.child("regularizer", _REGULARIZER), "type", "factor")}


def _clip(builder: Source) -> Entries:
    by_norm = builder.located("clip_grad_by_norm", None)
    by_value = builder.located("clip_grad_by_value", None)
    if by_norm.value is not None:
        if by_value.value is not None:
            builder.ignore("clip_grad_by_value", "beside clip_grad_by_norm")
        return common.clip("ClipGradByGlobalNorm", by_norm)
    if by_value.value is None:
        return {}
    return common.clip("ClipGradByValue", Located(abs(values.number(*by_value)), by_value.place))


def _group(group: Source, base: float) -> PlacedDict:
    patterns = group.located("params")
    values.list_of(values.regex)(*patterns)
    factor = group.get("learning_rate", values.rate, 1.0)
    if 0 < factor <= min(base, 1e-3):
        group.place.at("learning_rate").warn(
            f"Paddle takes this as a factor of base_lr, so the learning rate is {factor * base:g}; "
            f"for a learning rate of {factor:g}, write {factor / base:g}",
            "units",
            {group.place.at("learning_rate").path: product(factor, 1 / base)},
        )
    entries = common.group(patterns, factor, group.get("weight_decay", values.rate, None))
    if unread := group.unread():
        reason = "a group has its own learning rate and weight decay, and no other setting; write an OPTIMIZER section"
        raise group.refusal(unread[0], reason)
    return assembled(group.place, entries)
