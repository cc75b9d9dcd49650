"""PaddleClas: `Optimizer` and `Global.epochs`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

from ..config import values
from ..config.durations import REST
from ..config.errors import ConfigError, Place
from ..config.placed import Located, PlacedDict, assembled, located_items, place_of
from ..config.timeline import Timeline, required_iters
from . import common
from .common import EpochUnits
from .source import Entries, Source, Translation, optional, plain_number, require_optimizer, tied, with_length

_ADAM = ("beta1", "beta2", "epsilon", "multi_precision")
_ARGUMENTS = {
    "SGD": ("multi_precision",),
    "Momentum": ("momentum", "use_nesterov", "multi_precision"),
    "Adam": (*_ADAM, "lazy_mode"),
    "AdamW": _ADAM,
    "AdamWDL": _ADAM,
    "Lamb": ("beta1", "beta2", "epsilon"),
    "RMSProp": ("momentum", "rho", "epsilon"),
}
_DEFAULTS: dict[str, Entries] = {
    "Momentum": {"multi_precision": True},
    **{name: {"weight_decay": 0.0} for name in ("AdamW", "AdamWDL", "Lamb")},
}
_SCHEDULES = (
    *("Constant", "ConstLR", "Cosine", "Linear", "Piecewise", "Step", "MultiStepDecay"),
    *("Cyclic", "OneCycleLR", "ReduceOnPlateau", "CosineFixmatch"),
)
_WITHOUT_KWARGS = ("Cyclic", "OneCycleLR", "CosineFixmatch")
_PLATEAU_KEYS = ("factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr", "epsilon")


def one_by_one(config: Mapping[str, Any]) -> list[PlacedDict]:
    """Return, for each optimizer in the list, a config that has that one alone."""
    root = place_of(config, Place())
    entries = located_items(config, root)
    place = root.at("Optimizer")
    configs = []
    for index, item in enumerate(config["Optimizer"]):
        alone = Located([item], replace(place, children={0: place.at(index)}))
        configs.append(assembled(root, {**entries, "Optimizer": alone}))
    return configs


def translate(config: Source, given: Timeline) -> Translation:
    settings = config.child("Global")
    timeline = run_of(settings, given)
    units = EpochUnits.of(timeline, settings.place)
    optimizer, name = _the_optimizer(config)
    schedule = _schedule(optimizer.child("lr"), units)
    return Translation(schedule, partial(_optimizer, optimizer, name), timeline)


def run_of(settings: Source, given: Timeline) -> Timeline:
    return replace(with_length(settings, "epochs", given), num_iters=_updates_per_epoch(settings, given.num_iters))


def _updates_per_epoch(settings: Source, num_iters: int | None) -> int | None:
    batches = settings.get("iter_per_epoch", values.whole(0), None)
    if not batches:
        return num_iters
    updates = batches // settings.get("update_freq", values.whole(1), 1) or batches
    if num_iters not in (None, updates):
        problem = f"sets an epoch to {updates} updates, in place of the {num_iters} given; make the two agree"
        settings.place.at("iter_per_epoch").warn(problem, "units")
    return updates


def _the_optimizer(config: Source) -> tuple[Source, Located | None]:
    """Return the optimizer's keys and, if it is in a list, its name, which is the key above them."""
    if not isinstance(config.located("Optimizer").value, list):
        optimizer = config.child("Optimizer")
        if optimizer.located("scope", "all").value != "all":
            problem = "only `paddle-lr run` applies it; a builder trains the whole model that it is given"
            optimizer.place.at("scope").warn(problem, "other")
        return optimizer, None
    items = config.children("Optimizer")
    if len(items) != 1:
        raise config.place.at("Optimizer").error(
            f"has {len(items)} optimizers, and building needs a list of one: "
            "keep one, and pass the model that its scope names"
        )
    names = items[0].unread()
    if len(names) != 1:
        raise items[0].place.error("expected one optimizer's name, with its keys indented below it")
    optimizer = items[0].child(names[0])
    optimizer.given("scope")
    return optimizer, Located(names[0], optimizer.place)


def _schedule(lr: Source, units: EpochUnits) -> Any:
    name = lr.choice("name", _SCHEDULES, "schedule") if "name" in lr else lr.located("name", None).value
    units.check_injected(lr)
    if name in (None, "Constant"):
        schedule = lr.located("learning_rate")
        lr.given("last_epoch")
    else:
        units = replace(units, by_epoch=lr.get("by_epoch", values.flag, False))
        entries = _fixmatch(lr, units) if name == "CosineFixmatch" else _warmed(name, lr, units)
        has_a_start = not isinstance(entries, dict) or entries["name"] != "ReduceOnPlateau"
        start = lr.located("last_epoch", -1) if has_a_start else None
        schedule = common.outermost(lr, entries, iter_step=not units.by_epoch, last_epoch=start)
    lr.close(ignores_others=name not in _WITHOUT_KWARGS)
    return schedule


def _warmed(name: str, lr: Source, units: EpochUnits) -> Any:
    warmup = min(values.exact(lr.get("warmup_epoch", values.non_negative, 0)), units.epochs)
    start = lr.located("warmup_start_lr", 0.0)
    place = lr.place.at("warmup_epoch")
    decay, peak = _decay(name, lr, units, units.epochs - warmup)
    verbose = optional(lr.given("verbose")) if name in _WITHOUT_KWARGS else {}
    if not warmup:
        return {**decay, **verbose} if verbose else decay
    length = units.length(warmup)
    if name == "Linear" and units.by_epoch:
        length = round(warmup * required_iters(units.num_iters, place))
        place.warn(
            f"with Linear and by_epoch, PaddleClas warms up for {length} epochs; remove by_epoch",
            "units",
            {lr.place.at("by_epoch").path: False},
        )
    return {**common.warmed(lr, decay, Located(length, place), start, peak), **verbose}


def _decay(name: str, lr: Source, units: EpochUnits, span: Fraction) -> tuple[Any, Any]:
    """Return what follows the warm-up, and the rate that the warm-up climbs to."""
    if name == "Piecewise":
        return _piecewise(lr, units, span)
    if name == "Cyclic":
        required = {key: lr.located(key) for key in ("base_learning_rate", "max_learning_rate", "step_size_up")}
        others = lr.given("step_size_down", "mode", "exp_gamma", "scale_fn", "scale_mode")
        return {"name": "CyclicLR", **required, **others}, required["base_learning_rate"]
    if name == "OneCycleLR":
        peak = lr.located("max_learning_rate")
        end = lr.located("end_learning_rate", 1e-10)
        ends = {"max_learning_rate": peak, "end_learning_rate": end, "total_steps": _all_updates(lr, units)}
        return {"name": name, **ends, **lr.given("divide_factor", "phase_pct", "anneal_strategy", "three_phase")}, peak
    peak = lr.located("learning_rate")
    decay: Any = peak
    if name == "Cosine":
        decay = {
            **common.decay_of("CosineAnnealingDecay", lr),
            "T_max": tied(units.length(span), REST),
            **lr.given("eta_min"),
        }
    elif name == "Linear":
        shape = {"end_lr": lr.located("end_lr", 0.0), **lr.given("power", "cycle")}
        decay = {**common.decay_of("PolynomialDecay", lr), "decay_steps": tied(units.length(span), REST), **shape}
    elif name == "Step":
        decay = common.step(lr, units)
    elif name == "MultiStepDecay":
        decay = common.multi_step(lr, units, 0.1)
    elif name == "ReduceOnPlateau":
        decay = {**common.decay_of(name, lr), "mode": lr.located("mode", "min"), **lr.given(*_PLATEAU_KEYS)}
    if not span and name in ("Cosine", "Linear"):
        return peak, peak
    return decay, peak


def _piecewise(lr: Source, units: EpochUnits, span: Fraction) -> tuple[Any, Any]:
    if not lr.get("learning_rate", values.rate, None):
        return common.levels(lr, units)
    peak = lr.located("learning_rate")
    ignored = lr.given("decay_epochs", "values")
    if ignored and not _is_a_tenth_every_30_epochs(lr, span):
        peak.place.warn(
            f"with this key, PaddleClas ignores {' and '.join(ignored)}, and divides the learning rate by 10 every 30 "
            "epochs; "
            "releases 2.4 and 2.5 obeyed them. Remove this key to have them obeyed in every release",
            "old-release",
            {peak.place.path: None},
        )
    decay = {**common.decay_of("StepDecay", lr), "step_size": units.length(30), "gamma": 0.1}
    return decay if math.ceil(units.epochs) > 30 else peak, peak


def _is_a_tenth_every_30_epochs(lr: Source, span: Fraction) -> bool:
    """Return whether `decay_epochs` and `values` say so too, for the `span` that the warm-up leaves of the run."""
    try:
        boundaries, rates = (lr.get(key, values.list_of(values.rate)) for key in ("decay_epochs", "values"))
    except ConfigError:
        return False
    peak = lr.get("learning_rate", values.rate)
    if len(rates) <= len(boundaries):
        return False
    epochs: list[float] = list(range(0, min(math.ceil(span), 30 * len(rates) + 1), 30))
    epochs += [boundary for boundary in boundaries if boundary < span]
    for epoch in epochs:
        passed = sum(epoch >= boundary for boundary in boundaries)
        if not math.isclose(rates[passed], peak * 0.1 ** (epoch // 30)):
            return False
    return True


def _fixmatch(lr: Source, units: EpochUnits) -> Entries:
    lengths = {"total_steps": _all_updates(lr, units), "warmup_steps": lr.located("num_warmup_steps")}
    return {**common.decay_of("CosineFixmatch", lr), **lengths, **lr.given("num_cycles")}


def _all_updates(lr: Source, units: EpochUnits) -> Any:
    """Return the run's updates as ticks, even where a tick is an epoch."""
    if units.by_epoch:
        return plain_number(units.epochs * required_iters(units.num_iters, lr.place.at("by_epoch")))
    return tied(units.length(units.epochs))


def _optimizer(source: Source, listed_name: Located | None) -> PlacedDict:
    if not listed_name:
        require_optimizer(source, "name")
    written = listed_name or source.located("name")
    name = values.one_of(_ARGUMENTS, *written, kind="PaddleClas optimizer")
    entries = {"name": Located(name, written.place), **_DEFAULTS.get(name, {}), **source.given(*_ARGUMENTS[name])}
    if source.located("regularizer", None).value is not None:
        entries["weight_decay"] = common.regularizer(source.child("regularizer"), "name", "coeff")
        source.ignore("weight_decay", "beside regularizer")
    else:
        entries |= optional(source.given("weight_decay"))
    if name == "Momentum" and not source.located("no_weight_decay_name", None).value:
        if source.get("one_dim_param_no_weight_decay", values.flag, False):
            source.ignore("one_dim_param_no_weight_decay", "in Momentum, unless there is a no_weight_decay_name too")
    elif name in ("Momentum", "AdamW", "RMSProp", "Lamb"):
        entries |= common.exemptions(source)
    elif name == "AdamWDL":
        entries |= _layer_decayed(source, written.place)
    if source.given("clip_norm"):
        entries |= common.clip("ClipGradByNorm", source.located("clip_norm"))
    if name == "RMSProp":
        source.ignore("multi_precision", "in RMSProp")
    source.close(ignores_others=name in ("AdamW", "AdamWDL", "Lamb"))
    return assembled(source.place, entries)


def _layer_decayed(source: Source, place: Place) -> Entries:
    if source.located("weight_decay", None).value or source.located("regularizer", None).value:
        problem = (
            "PaddleClas's own AdamWDL applies the weight decay twice in each update, and paddle_lr applies it once; "
            "double weight_decay to train about as it did"
        )
        place.warn(problem, "suite-differs")
    if source.given("clip_norm"):
        source.place.at("clip_norm").warn(
            "PaddleClas's own AdamWDL does not clip, and paddle_lr does; remove this key to train as it did",
            "suite-differs",
            {source.place.at("clip_norm").path: None},
        )
    entries: Entries = {"name": Located("AdamW", place)}
    if source.get("filter_bias_and_bn", values.flag, True):
        entries |= common.without_decay(*common.VIT_EMBEDDINGS)
    if source.get("layerwise_decay", values.rate, None):
        entries |= common.layer_decayed(source.located("layerwise_decay"), ["blocks"], "embed|token|conv1|ln_pre")
    return entries
