"""The JSON Schema of a config, from the registries. It checks keys and kinds of value; the builders check the rest."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Union, get_args, get_origin

from paddle.optimizer.lr import LRScheduler

from ..config.arguments import schema_of
from ..config.docstrings import argument_notes, summary_of
from ..config.durations import REST, UNITS
from ..config.errors import Place
from ..config.section import ACCUMULATE, CLIPS, EMA
from ..config.settings import DECAY, DECAY_KINDS, PEAK, SCHEDULABLE_ARGUMENTS
from ..optim.traits import FUSED, PADDLES, traits_of
from ..schedules.phases import SHAPES
from .choices import MASTERS_KEY
from .registry import OPTIMIZERS, SCHEDULERS, Registry

Json = dict[str, Any]

_DIGITS = r"\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
_FLAG = {"type": "boolean"}
_TEXT = {"type": "string"}
_NULL = {"type": "null"}
_TEXTS = {"type": ["string", "array"], "items": _TEXT}
_NUMBER = {"$ref": "#/definitions/number"}
_DURATION = {"$ref": "#/definitions/duration"}
_SCHEDULE = {"$ref": "#/definitions/schedule"}
_PHASES = {"$ref": "#/definitions/phases"}
_REPEAT = {"$ref": "#/definitions/repeat"}
_SETTING = {"$ref": "#/definitions/setting"}
_WEIGHT_DECAY = {"$ref": "#/definitions/weight_decay"}
_GROUP_OPTIMIZER = {"$ref": "#/definitions/own_optimizer"}
_OF_GROUPS = {**dict.fromkeys(SCHEDULABLE_ARGUMENTS, _SETTING), "adapt": _FLAG, "orthogonalize": _FLAG}
_STRUCTURED = {"phases": _PHASES, "repeat": _REPEAT}


def json_schema() -> Json:
    """Return the schema of a whole file. It has other keys too, so only `OPTIMIZER` and the run's length count."""
    schedulers = _classes_in(SCHEDULERS)
    optimizers = _classes_in(OPTIMIZERS)
    section = _by_name({name: _section(cls) for name, cls in optimizers.items()}, required=False)
    schedule = _by_name({name: _scheduler(cls) for name, cls in schedulers.items()})
    group_optimizer = _by_name({name: _keys(_optimizer_keys(cls), cls=cls) for name, cls in optimizers.items()})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A config of paddle_lr",
        "type": "object",
        "properties": {
            "epochs": _noted("The length of the run, in epochs.", _or_null(_NUMBER)),
            "max_steps": _noted("The length of the run, in updates.", _or_null(_DURATION)),
            "OPTIMIZER": section | {"if": {"required": ["name"]}, "else": _nameless_section()},
        },
        "definitions": {
            # Some YAML readers take 1e-3 for text.
            "number": {"type": ["number", "string"], "pattern": f"^{_DIGITS}$"},
            "duration": {
                "type": ["number", "string"],
                "pattern": rf"^{_DIGITS}({_any_of(UNITS)}[sS]?)?\s*$|^{_any_of([REST])}$",
            },
            "schedule": _mapping_or(schedule, _NUMBER),
            "own_optimizer": _mapping_or(group_optimizer, _choice(optimizers)),
            **_shared_parts(),
        },
    }


def _shared_parts() -> Json:
    phase = {
        "shape": _choice(SHAPES),
        "from": _noted("Where the phase starts. By default, where the one before ended.", _NUMBER),
        "to": _noted("Where the phase ends.", _NUMBER),
        "length": _noted("Such as `500 steps`, `2 epochs` or `10%`. One phase may omit it.", _or_null(_DURATION)),
        "power": _NUMBER,
        "timescale": _DURATION,
        "schedule": _noted("Another scheduler, in place of `shape`, `from` and `to`.", _SCHEDULE),
        "repeat": _or_null(_REPEAT),
    }
    regularizer = _keys({"name": _choice(DECAY_KINDS), "value": _SETTING}, ["name", "value"])
    return {
        "phases": {"type": "array", "items": _keys(phase)},
        "repeat": _keys(dict.fromkeys(("times", "length_factor", "peak_factor"), _NUMBER), ["times"]),
        "setting": _mapping_or(_keys({"phases": _PHASES, "repeat": _or_null(_REPEAT)}, ["phases"]), _NUMBER),
        "weight_decay": {"if": {"type": "object", "required": ["name"]}, "then": regularizer, "else": _SETTING},
    }


def _section(cls: type) -> Json:
    return _keys(_optimizer_keys(cls) | _section_keys(traits_of(cls).arguments), cls=cls)


def _nameless_section() -> Json:
    """It may have the arguments of any optimizer that a suite or a trainer builds."""
    keys: Json = {key: {} for cls in PADDLES for key in _optimizer_keys(cls)}
    return _keys(keys | _section_keys(key for traits in PADDLES.values() for key in traits.arguments))


def _section_keys(group_arguments: Iterable[str]) -> Json:
    clip = _keys({"name": _choice(CLIPS), "value": _NUMBER, "per_group": _FLAG}, ["name", "value"])
    ema = _mapping_or(_keys({"decay": _NUMBER, "warmup": _FLAG}), _FLAG)
    scaling = _keys({"reference_batch_size": _NUMBER, "rule": _choice(["linear", "sqrt"])}, ["reference_batch_size"])
    groups = {"type": "object", "additionalProperties": _group(group_arguments)}
    return {
        "learning_rate": _noted("A number, or a schedule.", _SCHEDULE),
        PEAK: _noted("Scale the schedule, so that this is its highest value.", _or_null(_NUMBER)),
        ACCUMULATE: _noted("The batches in one update.", _or_null(_NUMBER)),
        DECAY: _noted("A number, `{phases: [...]}`, or `{name: L1, value: ...}`.", _or_null(_WEIGHT_DECAY)),
        "no_weight_decay_name": _noted("No weight decay for names that have one of these parts.", _or_null(_TEXTS)),
        "one_dim_param_no_weight_decay": _noted("No weight decay for biases and norms.", _FLAG),
        "grad_clip": _noted(
            "Clip the gradients. A number limits their global norm.", _or_null(_mapping_or(clip, _NUMBER))
        ),
        EMA: _noted("Keep a moving average of the weights.", _or_null(ema)),
        "scale_lr": _noted("Let the learning rates follow the batch size.", _or_null(scaling)),
        "groups": _noted("Other settings for parts of the model. The first group that matches wins.", _or_null(groups)),
    }


def _group(arguments: Iterable[str]) -> Json:
    ref = _keys({"ref": _TEXT, "scale": _NUMBER, "delay": _DURATION})
    rate = {"if": {"type": "object", "required": ["ref"]}, "then": ref, "else": _SCHEDULE}
    layers = _keys({"rate": _NUMBER, "layers": _TEXTS, "numbered": _TEXTS, "count": _NUMBER}, ["rate"])
    return _keys(
        {
            "params": _noted("Patterns for whole names of parameters, such as `encoder.*`.", _TEXTS),
            "regex": _noted("Regular expressions to find in the names of parameters.", _TEXTS),
            "types": _noted("Class names of layers, such as `LayerNorm`.", _TEXTS),
            "learning_rate": _noted("A number, a schedule, or `{ref: GROUP, scale: ...}`.", _or_null(rate)),
            PEAK: _noted("Scale the group's schedule, so that this is its highest value.", _or_null(_NUMBER)),
            DECAY: _noted("In place of the section's.", _or_null(_WEIGHT_DECAY)),
            "layer_decay": _noted("A lower learning rate for earlier layers.", _or_null(_mapping_or(layers, _NUMBER))),
            "optimizer": _noted("Another optimizer for this group.", _or_null(_GROUP_OPTIMIZER)),
            "frozen": _noted("Do not update these parameters, ever or for a duration.", {"anyOf": [_FLAG, _DURATION]}),
            "inherit": _noted("Take what is not written here from the first other group without this key.", _FLAG),
            "freeze_statistics": _noted("With `false`, their BatchNorm statistics still change.", _or_null(_FLAG)),
            **{key: _OF_GROUPS.get(key, _NUMBER) for key in arguments},
        }
    )


def _scheduler(cls: type) -> Json:
    keys = _arguments_of(cls) | {"iter_step": _noted("Count updates if true, and epochs if false.", _FLAG)}
    required = [key for key in schema_of(cls).required if key != "num_iters"]
    return _keys(keys, required, cls) | {"description": summary_of(cls)}


def _optimizer_keys(cls: type) -> Json:
    keys = _arguments_of(cls) | _arguments_of(FUSED.get(cls, cls))
    keys[MASTERS_KEY] = _noted("With `false`, 16-bit weights get no float32 master weights.", _FLAG)
    left_out = ("learning_rate", "parameters", DECAY, "grad_clip")
    return {key: schema for key, schema in keys.items() if key not in left_out}


def _arguments_of(cls: type) -> Json:
    notes = argument_notes(cls)
    plain = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    found = {}
    for key, parameter in schema_of(cls).parameters.items():
        if schema_of(cls).check_for(key):
            value = _of_type(plain.get(key, parameter).annotation, key)
        elif key == "learning_rate":
            value = _SCHEDULE
        elif key in SCHEDULABLE_ARGUMENTS and not issubclass(cls, LRScheduler):
            value = _SETTING
        elif isinstance(parameter.default, bool):
            value = _FLAG
        elif isinstance(parameter.default, (int, float)):
            value = _DURATION if issubclass(cls, LRScheduler) else _NUMBER
        else:
            value = {}
        found[key] = _noted(notes[key], value) if key in notes else value
    return found | {"name": _TEXT}


def _of_type(annotation: Any, key: str) -> Json:
    origin = get_origin(annotation)
    inner = get_args(annotation)
    if origin is Union and type(None) in inner:
        return _or_null(_of_type(Union[inner[:-1]], key))
    if origin is Union:
        return _SCHEDULE if LRScheduler in inner else _DURATION
    if origin is Literal:
        return _choice(inner)
    if origin in (Mapping, Sequence):
        return _STRUCTURED.get(key) or {"type": "array", "items": _of_type(inner[0], key)}
    return _NUMBER if annotation in (int, float) else {}


def _classes_in(registry: Registry) -> dict[str, type]:
    return {name: registry.named_in({"name": name}, Place()) for name in sorted(registry.names())}


def _by_name(cases: Mapping[str, Json], required: bool = True) -> Json:
    """Return the schema of a mapping whose key `name` chooses the other keys."""

    def is_named(name: str) -> Json:
        has_twin = sum(other.lower() == name.lower() for other in cases) > 1
        return {"required": ["name"], "properties": {"name": {"const": name} if has_twin else _any_case([name])}}

    return {
        "type": "object",
        "required": ["name"] if required else [],
        "properties": {"name": _choice(cases)},
        "allOf": [{"if": is_named(name), "then": keys} for name, keys in cases.items()],
    }


def _keys(properties: Json, required: Collection[str] = (), cls: type | None = None) -> Json:
    if {"beta1", "beta2"} <= properties.keys():
        betas = {"type": "array", "items": _SETTING, "minItems": 2, "maxItems": 2}
        properties = {"betas": _noted("Short for beta1 and beta2.", betas), **properties}
    is_open = cls is not None and schema_of(cls).is_open
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": is_open}


def _choice(names: Iterable[str]) -> Json:
    """Accept the names in any letter case. The `enum` is there for an editor to complete from."""
    return {"anyOf": [{"enum": [*names]}, _any_case(names)]}


def _any_case(names: Iterable[str]) -> Json:
    return _TEXT | {"pattern": f"^{_any_of(names)}$"}


def _any_of(names: Iterable[str]) -> str:
    """Return a pattern for the names in any letter case, for which JSON Schema has no flag."""
    alternatives = "|".join(map(re.escape, names))
    return re.sub("[A-Za-z]", lambda letter: f"[{letter[0]}{letter[0].swapcase()}]", f"({alternatives})")


def _mapping_or(mapping: Json, other: Json) -> Json:
    return {"if": {"type": "object"}, "then": mapping, "else": other}


def _or_null(value: Json) -> Json:
    return {"if": _NULL, "else": value}


def _noted(description: str, value: Json) -> Json:
    """Add a description. It needs `allOf`, as draft 7 ignores the keys beside `$ref`."""
    return {"description": description, "allOf": [value]}
