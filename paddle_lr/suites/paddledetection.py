"""PaddleDetection: `LearningRate`, `OptimizerBuilder` and `epoch`."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..config import values
from ..config.placed import Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common
from .common import EpochUnits
from .source import Entries, Source, Translation, in_epochs, product, with_length

_SCHEDULERS = [{"name": "PiecewiseDecay"}, {"name": "LinearWarmup"}]
_OPTIMIZER = {"type": "Momentum", "momentum": 0.9}
_REGULARIZER = {"type": "L2", "factor": 1e-4}


def translate(config: Source, given: Timeline) -> Translation:
    timeline, lr = with_length(config, "epoch", given), config.child("LearningRate")
    units = EpochUnits.of(timeline, lr.place)
    base = lr.get("base_lr", values.rate, 0.01)
    return Translation(_schedule(lr, base, units), partial(_optimizer, config, base), timeline)


def _schedule(lr: Source, base: float, units: EpochUnits) -> PlacedDict:
    schedulers = lr.children("schedulers", _SCHEDULERS)
    lr.close(ignores_others=False)
    warms_up = bool(schedulers) and schedulers[0].get("use_warmup", values.flag, True)
    if len(schedulers) < 1 + warms_up:
        problem = "expected a decay and then a warm-up, or a decay with `use_warmup: false`"
        raise lr.place.at("schedulers").error(problem)
    decay = schedulers[0]
    name = decay.choice("name", ("PiecewiseDecay", "CosineDecay"), "decay")
    ramp = _ramp(schedulers[1]) if warms_up else {}
    reason = "after the warm-up" if warms_up else "because the decay has `use_warmup: false`"
    for unused in schedulers[1 + warms_up :]:
        unused.place.warn(f"PaddleDetection ignores this entry {reason}; remove it")
    schedule = (_piecewise if name == "PiecewiseDecay" else _cosine)(decay, base, ramp, units)
    decay.close(ignores_others=False)
    return common.outermost(decay, schedule)


def _ramp(warmup: Source) -> Entries:
    is_linear = warmup.choice("name", ("LinearWarmup", "ExpWarmup"), "warm-up") == "LinearWarmup"
    steps, epochs = warmup.get("steps", values.whole(0), 500 if is_linear else 1000), None
    if not is_linear or warmup.get("epochs_first", values.flag, True):
        epochs = warmup.get("epochs", values.non_negative, None)
    else:
        warmup.ignore("epochs", "because epochs_first is false")
    if epochs is None:
        length = Located(f"{max(1, steps)} steps", warmup.place.at("steps"))
    else:
        length = Located(in_epochs(epochs) if epochs else "1 step", warmup.place.at("epochs"))
        warmup.ignore("steps", "beside epochs")
    key, default = ("start_factor", 1 / 3) if is_linear else ("power", 2)
    ramp = {"warmup_steps": length, key: warmup.located(key, default)}
    warmup.close(ignores_others=False)
    return ramp


def _piecewise(decay: Source, base: float, ramp: Entries, units: EpochUnits) -> Entries:
    milestones, rates = units.boundaries(decay, "milestones", [8, 11]), decay.located("values", None)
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
    if len(factors) < (count := len(milestones.value)):
        raise gamma.place.error(f"needs a factor for each of the {count} milestones")
    if len(factors) > count:
        gamma.place.warn(f"is {factors}, so Paddle skips some factors and takes the last; give {count}")
        factors = [*factors[: max(0, count - 1)], factors[-1]]
    rates = Located([base, *(product(base, factor) for factor in factors)][-count - 1 :], gamma.place)
    levels = common.piecewise(milestones, rates)
    peak = {"peak": base} if in_epochs(0) in milestones.value else {}
    return (
        {"name": "WarmupOverlay", **ramp, **peak, "learning_rate": assembled(decay.place, levels)} if ramp else levels
    )


def _cosine(decay: Source, base: float, ramp: Entries, units: EpochUnits) -> Entries:
    total = Located(in_epochs(decay.get("max_epochs", values.positive, 1000)), decay.place.at("max_epochs"))
    floor = Located(product(base, decay.get("min_lr_ratio", values.rate, 0.0)), decay.place.at("min_lr_ratio"))
    plateau = decay.get("last_plateau_epochs", values.non_negative, 0)
    if not ramp and not plateau:
        return {"name": "CosineAnnealingDecay", "learning_rate": base, "T_max": total, "eta_min": floor}
    end = {
        "min_lr": floor,
        **({"plateau_steps": Located(in_epochs(plateau), decay.place.at("last_plateau_epochs"))} if plateau else {}),
    }
    return {"name": "WarmupCosinePlateau", "learning_rate": base, **ramp, "total_steps": total, **end}


def _optimizer(config: Source, base: float) -> PlacedDict:
    builder = config.child("OptimizerBuilder", {})
    optimizer = builder.child("optimizer", _OPTIMIZER)
    name = optimizer.located("type")
    if name.value == "AdamWDL":
        raise optimizer.refusal("type", "it reads the model's layers; write an OPTIMIZER section with layer_decay")
    entries = {"name": name, **_decay(builder, optimizer, name.value)}
    groups = [_group(group, base) for group in optimizer.children("param_groups", None) or []]
    entries = {"name": name, **optimizer.passed_on(common.OUR_KEYS), **entries, **_clip(builder)}
    builder.close(ignores_others=False)
    return assembled(optimizer.place, common.with_groups(entries, groups, optimizer.place.at("param_groups")))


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
    by_norm, by_value = builder.located("clip_grad_by_norm", None), builder.located("clip_grad_by_value", None)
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
            f"Paddle takes this as a factor of base_lr, so the rate is {factor * base:g}; "
            f"for a rate of {factor:g}, write {factor / base:g}"
        )
    entries = common.group(patterns, factor, group.get("weight_decay", values.rate, None))
    for key in group.unread():
        raise group.refusal(key, "a group has its own rate and decay, and no other setting")
    return assembled(group.place, entries)
