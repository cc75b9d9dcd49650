"""PaddleOCR: `Optimizer` and `Global.epoch_num`."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..config import values
from ..config.placed import Located, PlacedDict, assembled
from ..config.timeline import Timeline
from . import common
from .common import EpochUnits
from .source import Entries, Source, Translation, in_epochs, product, require_optimizer, tied, with_length

_ADAM = ("beta1", "beta2", "epsilon", "lazy_mode")
_ARGUMENTS = {
    "Momentum": ("momentum",),
    "Adam": _ADAM,
    "AdamW": (*_ADAM, "multi_precision"),
    "RMSProp": ("momentum", "rho", "epsilon"),
    "Adadelta": ("rho", "epsilon"),
}
_DEFAULTS: dict[str, Entries] = {"Adadelta": {"epsilon": 1e-8}}
_SCHEDULES = (
    *("Const", "Cosine", "Linear", "LinearWarmupCosine", "Piecewise", "Step", "MultiStepDecay"),
    *("DecayLearningRate", "OneCycle", "CyclicalCosine", "TwoStepCosine"),
)
_REGULARIZERS = ("L1", "L2", "L1Decay", "L2Decay", "CosineL2", "CosineL2Decay")
_FIRST_COSINE = "200 epochs"


def translate(config: Source, given: Timeline) -> Translation:
    timeline = with_length(config.child("Global"), "epoch_num", given)
    optimizer = config.child("Optimizer")
    units = EpochUnits.of(timeline, optimizer.place)
    return Translation(_schedule(optimizer.child("lr"), units), partial(_optimizer, optimizer), timeline)


def _schedule(lr: Source, units: EpochUnits) -> Any:
    name = lr.choice("name", _SCHEDULES, "schedule", "Const")
    whole_run = tied(in_epochs(units.epochs))
    units.check_injected(lr)
    start = None if name == "DecayLearningRate" else lr.located("last_epoch", -1)
    if name == "DecayLearningRate":
        schedule = _polynomial(lr, whole_run, 0.0, lr.located("factor", 0.9))
    elif name == "LinearWarmupCosine":
        decay = {
            **common.decay_of("CosineAnnealingDecay", lr),
            "T_max": whole_run,
            "eta_min": lr.located("min_lr", 1e-8),
        }
        first_rate = lr.located("start_lr", 1e-5)
        peak = lr.located("learning_rate")
        schedule = common.warmed(lr, decay, lr.in_updates("warmup_steps", 5000), first_rate, peak)
    else:
        warmup = lr.get("warmup_epoch", values.non_negative, 0)
        schedule, peak = _decay(name, lr, units, warms_up=bool(warmup))
        if warmup:
            schedule = common.warmed(lr, schedule, Located(in_epochs(warmup), lr.place.at("warmup_epoch")), 0.0, peak)
    lr.close(ignores_others=True)
    return common.outermost(lr, schedule, last_epoch=start)


def _decay(name: str, lr: Source, units: EpochUnits, warms_up: bool) -> tuple[Any, Any]:
    """Return what follows the warm-up, and the rate that the warm-up climbs to."""
    whole_run = tied(in_epochs(units.epochs))
    if name == "Piecewise":
        return common.levels(lr, units)
    if name == "OneCycle":
        peak = lr.located("max_lr")
        end = product(lr.get("max_lr", values.rate), 1 / 250_000)
        ends = {"max_learning_rate": peak, "end_learning_rate": end, "total_steps": whole_run}
        return {"name": "OneCycleLR", **ends, **lr.given("anneal_strategy", "three_phase")}, peak
    peak = lr.located("learning_rate")
    decay: Any = peak
    if name == "Cosine":
        decay = {**common.decay_of("CosineAnnealingDecay", lr), "T_max": whole_run}
    elif name == "Linear":
        decay = _polynomial(lr, whole_run, lr.located("end_lr", 0.0), lr.located("power", 1.0))
    elif name == "Step":
        decay = common.step(lr, units)
    elif name == "MultiStepDecay":
        decay = common.multi_step(lr, units)
    elif name == "CyclicalCosine":
        period = Located(in_epochs(lr.get("cycle", values.positive)), lr.place.at("cycle"))
        decay = {**common.decay_of("CosineAnnealingWarmRestarts", lr), "T_0": period}
    elif name == "TwoStepCosine" and warms_up:
        decay = {**common.decay_of(name, lr), "T_max1": _FIRST_COSINE, "T_max2": whole_run}
    elif name == "TwoStepCosine":  # Without a warm-up, PaddleOCR multiplies on from the first cosine's 0.
        decay = {**common.decay_of("WarmupCosine", lr), "total": _FIRST_COSINE}
    return decay, peak


def _polynomial(lr: Source, length: str, end: Any, power: Located) -> Entries:
    return {**common.decay_of("PolynomialDecay", lr), "decay_steps": length, "end_lr": end, "power": power}


def _regularizer(source: Source) -> Any:
    if not source.choice("name", _REGULARIZERS, "regularizer").startswith("Cosine"):
        return common.regularizer(source, "name", "factor")
    start = source.located("factor", 5e-5)
    warmup = source.get("warmup_epoch", values.non_negative, 0)
    hold = {"shape": "constant", "from": start, "length": Located(in_epochs(warmup), source.place.at("warmup_epoch"))}
    fall = {"shape": "cosine", "from": start, "to": source.located("end_factor", 0.0)}
    source.close(ignores_others=False)
    phases = [hold, fall] if warmup else [fall]
    return assembled(source.place, {"phases": [assembled(source.place, phase) for phase in phases]})


def _optimizer(source: Source) -> PlacedDict:
    require_optimizer(source, "name")
    name = source.choice("name", _ARGUMENTS, "optimizer")
    entries = {"name": name, **_DEFAULTS.get(name, {}), **source.given(*_ARGUMENTS[name])}
    if name == "Adam" and source.located("training_step", None).value == "LF_2":
        if source.get("group_lr", values.flag, False):
            raise source.refusal("training_step", "with group_lr it picks layers of VisionLAN; write groups for them")
    elif name == "Adam":
        for key in ("group_lr", "training_step"):
            source.ignore(key, "unless training_step is LF_2")
    decay = source.located("weight_decay", None)
    if source.located("regularizer", None).value is not None:
        if "weight_decay" in source:
            raise decay.place.error("PaddleOCR refuses this key beside regularizer; keep one of them")
        entries["weight_decay"] = _regularizer(source.child("regularizer"))
    elif decay.value is not None:
        entries["weight_decay"] = decay
    if name == "AdamW":
        entries |= common.exemptions(source)
    if source.given("clip_norm"):
        entries |= common.clip("ClipGradByNorm", source.located("clip_norm"))
        source.ignore("clip_norm_global", "beside clip_norm")
    elif source.given("clip_norm_global"):
        entries |= common.clip("ClipGradByGlobalNorm", source.located("clip_norm_global"))
    source.close(ignores_others=True)
    return assembled(source.place, entries)


def batch_size_of(config: Mapping[str, Any]) -> int | None:
    """Return the mean batch of one rank. `MultiScaleSampler` takes the place of the loader's own batch size."""
    sampler = values.setting(config, "Train.sampler")
    if not sampler:
        return values.setting(config, "Train.loader.batch_size_per_card")
    if "scales" not in sampler:
        return sampler.get("batch_size")
    first_size = sampler.get("first_bs", 128)
    if sampler.get("fix_bs", True):
        return first_size
    # The scales take turns. Each gets as many pixels as the first, after it is rounded down to a multiple.
    scales = [(scale, scale) if isinstance(scale, int) else scale for scale in sampler["scales"]]
    width_unit, height_unit = sampler.get("divided_factor", (8, 16))
    pixels = first_size * scales[0][0] * scales[0][1]
    areas = [(width - width % width_unit) * (height - height % height_unit) for width, height in scales]
    return round(statistics.mean(max(1, pixels // area) for area in areas))
