"""Parts of schedules and optimizers that several suites share."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ..config import values
from ..config.errors import Place
from ..config.placed import Implied, Located, PlacedDict, assembled
from ..config.section import SECTION_KEYS
from ..config.timeline import Timeline, required_iters
from .source import Entries, Source, in_epochs, optional, plain_number

# The `no_weight_decay()` of every model that PaddleClas and PaddleSeg ship with the `get_num_layers()` of `AdamWDL`.
VIT_EMBEDDINGS = ("pos_embed", "cls_token")
OUR_KEYS = tuple(key for key in SECTION_KEYS if key != "weight_decay")


@dataclass(frozen=True)
class EpochUnits:
    """Writes a suite's epochs as our durations. With `by_epoch`, the schedule's ticks are epochs already."""

    epochs: Fraction
    num_iters: int | None
    by_epoch: bool = False

    @classmethod
    def of(cls, timeline: Timeline, place: Place) -> EpochUnits:
        epochs = timeline.epochs or Fraction(timeline.max_steps or 0, timeline.updates_per_epoch(place))
        return cls(epochs, timeline.num_iters)

    def length(self, epochs: float | Fraction) -> Any:
        return plain_number(epochs) if self.by_epoch else in_epochs(epochs)

    def period(self, source: Source, key: str) -> Located:
        """Return the period at `key`, rounded down as the suites do."""
        epochs = source.get(key, values.positive)
        place = source.place.at(key)
        if self.by_epoch or epochs == int(epochs):
            return Located(self.length(epochs), place)
        return Located(f"{int(epochs * required_iters(self.num_iters, place))} steps", place)

    def boundaries(self, source: Source, key: str, *default: Any) -> Located:
        return Located(source.get(key, values.list_of(self._boundary), *default), source.place.at(key))

    def _boundary(self, value: Any, place: Place) -> Any:
        """Return the first step at or past the epoch `value`."""
        epochs = values.non_negative(value, place)
        if self.by_epoch or epochs == int(epochs):
            return self.length(epochs)
        return f"{math.ceil(epochs * required_iters(self.num_iters, place))} steps"

    def check_injected(self, lr: Source) -> None:
        """Warn of keys that the suite overwrites with the run's values."""
        for key, actual in (("epochs", self.epochs), ("step_each_epoch", self.num_iters)):
            if lr.located(key, None).value != actual:
                lr.ignore(key, "and takes the run's own value")


def piecewise(boundaries: Located, rates: Located) -> Entries:
    """Return a `PiecewiseDecay`. Of too many rates, Paddle takes the first ones and the last."""
    listed = values.list_of(values.rate)(*rates)
    count = len(boundaries.value)
    if len(listed) > count + 1:
        problem = f"gives {len(listed)} rates for {count} boundaries, so Paddle skips some; give {count + 1}"
        listed = [*listed[:count], listed[-1]]
        rates.place.warn(problem, "extra-values", {rates.place.path: listed})
    return {"name": "PiecewiseDecay", "boundaries": boundaries, "values": Located(listed, rates.place)}


def levels(lr: Source, units: EpochUnits) -> tuple[Entries, Located]:
    """Translate the `Piecewise` of PaddleClas and PaddleOCR, and its first rate."""
    decay = piecewise(units.boundaries(lr, "decay_epochs"), lr.located("values"))
    return decay, Located(next(iter(decay["values"].value), 0.0), decay["values"].place)


def multi_step(lr: Source, units: EpochUnits, *gamma: float) -> Entries:
    milestones = units.boundaries(lr, "milestones")
    return {**decay_of("MultiStepDecay", lr), "milestones": milestones, "gamma": lr.located("gamma", *gamma)}


def step(lr: Source, units: EpochUnits) -> Entries:
    return {**decay_of("StepDecay", lr), "step_size": units.period(lr, "step_size"), "gamma": lr.located("gamma")}


def decay_of(name: str, lr: Source) -> Entries:
    return {"name": name, "learning_rate": lr.located("learning_rate")}


def warmed(lr: Source, decay: Any, length: Located, start: Any, peak: Any) -> Entries:
    """Return a linear warm-up, after which the clock of `decay` starts."""
    rest = assembled(lr.place, decay) if isinstance(decay, dict) else decay
    return {"name": "LinearWarmup", "warmup_steps": length, "start_lr": start, "end_lr": peak, "learning_rate": rest}


def outermost(lr: Source, schedule: Any, *, iter_step: bool = True, last_epoch: Located | None = None) -> Any:
    if not isinstance(schedule, dict):
        return schedule
    start = {"last_epoch": last_epoch} if last_epoch and last_epoch.value != -1 else {}
    return assembled(lr.place, {"name": schedule["name"], "iter_step": iter_step, **schedule, **start})


def exemptions(optimizer: Source) -> Entries:
    given = optimizer.given("no_weight_decay_name", "one_dim_param_no_weight_decay")
    if "," in str(optimizer.located("no_weight_decay_name", "").value):
        raise optimizer.refusal("no_weight_decay_name", "a comma would be part of a name; separate them with spaces")
    return optional(given)


def regularizer(source: Source, kind_key: str, strength_key: str) -> Located | PlacedDict:
    kind = source.choice(kind_key, ("L1", "L2", "L1Decay", "L2Decay"), "regularizer")
    strength = source.located(strength_key, 0.0)
    source.close(ignores_others=False)
    return strength if kind.startswith("L2") else assembled(source.place, {"name": "L1", "value": strength})


def clip(name: str, value: Located) -> Entries:
    return {"grad_clip": assembled(value.place, {"name": name, "value": value})}


def group(patterns: Located, factor: float, weight_decay: float | None) -> Entries:
    entries: Entries = {"regex": patterns}
    if factor != 1:
        entries["learning_rate"] = {"ref": "default", "scale": factor}
    if weight_decay is not None:
        entries["weight_decay"] = weight_decay
    return entries


def layer_decayed(rate: Located, numbered: list[str], embeddings: str, count: Located | None = None) -> Entries:
    """Return the groups of `AdamWDL`. `embeddings` matches what precedes the first layer; the rest keeps its rate."""
    decay: Entries = {"rate": rate, "numbered": numbered}
    if count:
        decay["count"] = count
    pattern = rf"({'|'.join(numbered)})\.[0-9]+\.|{embeddings}"
    layers = assembled(rate.place, {"regex": pattern, "layer_decay": assembled(rate.place, decay)})
    return {"groups": assembled(rate.place, {"layers": layers})}


def without_decay(*name_parts: str) -> Entries:
    """Return the keys that exempt from weight decay what `AdamWDL` does."""
    return {"one_dim_param_no_weight_decay": True, "no_weight_decay_name": Implied(" ".join((".bias", *name_parts)))}


def with_groups(entries: Entries, groups: list[PlacedDict], place: Place) -> Entries:
    """Add `groups` to `entries`. The suites use Paddle's parameter groups, and those are clipped one by one."""
    if not groups:
        return entries
    named: Entries = {}
    for number, settings in enumerate(groups, 1):
        patterns = settings["regex"]
        word = patterns[0].strip("^\\.") if len(patterns) == 1 else ""
        is_usable = word.isidentifier() and word not in (*named, "default")
        named[word if is_usable else f"group {number}"] = settings
    if entries.get("grad_clip", {}).get("name") == "ClipGradByGlobalNorm":
        entries["grad_clip"]["per_group"] = True
    return {**entries, "groups": assembled(place, named)}
