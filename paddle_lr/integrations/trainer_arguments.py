"""What a trainer was told about optimizing: a section without `name` adds to it, and any other replaces it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..config.errors import Place
from ..config.placed import SECTION, Located, assembled, located_items
from ..config.section import Section
from ..config.settings import PEAK
from ..config.shorthands import spelled_out
from ..suites.dialects import TRAINER, suite_of
from ..suites.overlay import is_overlay
from ..suites.trainer_arguments import DEFAULTS, FORMERS_MARKS, SCRIPTS_KEYS, UNTRANSLATED_SWITCHES

LIBRARIES = ("paddleformers", "paddlenlp")
_ARGUMENT_OF_KEY = {
    **{key: key for key in ("learning_rate", "weight_decay")},
    PEAK: "learning_rate",
    "grad_clip": "max_grad_norm",
    **{key: f"adam_{key}" for key in ("beta1", "beta2", "epsilon")},
}
_OF_THE_SCHEDULE = (
    *("lr_scheduler_type", "warmup_ratio", "warmup_steps", "decay_steps", "num_cycles", "lr_end", "power", "min_lr"),
)
_REPLACED = ("optim", *_ARGUMENT_OF_KEY.values(), *_OF_THE_SCHEDULE, *SCRIPTS_KEYS, *UNTRANSLATED_SWITCHES)
_REPLACED_FAMILIES = ("ppt_learning_rate", "ppt_weight_decay", "ppt_adam_", "muon_", "lorapro")
_BUILDERS = ("create_optimizer_and_scheduler", "create_optimizer", "create_scheduler")
_REFUSED = {
    "freeze_training": "the trainer would make no update",
    "tensorwise_offload_optimizer": "it works only with an optimizer that the trainer builds",
}


def refuse_conflicts(args: Any) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, False):
            raise ValueError(f"turn off the trainer's {name} to use an OPTIMIZER section: {reason}")


def with_arguments(config: Mapping[str, Any], args: Any) -> Mapping[str, Any]:
    """Return the config. If its section has no `name`, put the trainer's arguments beside it, as its host.

    An argument that is at its default leaves room for one that the config has itself.
    """
    if not _adds_to_arguments(config):
        return config
    written = located_items(config, Place())
    entries = written if suite_of(config) == TRAINER else {SECTION: written[SECTION]}
    defaults = {field.name: _plain(_default(field)) for field in dataclasses.fields(args)}
    # The trainer gives the length of its run by itself.
    for key in sorted({*DEFAULTS, *UNTRANSLATED_SWITCHES}.intersection(defaults) - {"num_train_epochs", "max_steps"}):
        value = _plain(getattr(args, key))
        if key not in entries or value != defaults[key]:
            entries[key] = Located(value, Place((key,)))
    if "min_lr" in defaults:
        entries.setdefault(FORMERS_MARKS[0], Located(None, Place()))
    return assembled(Place(), entries)


def _adds_to_arguments(config: Mapping[str, Any]) -> bool:
    return is_overlay(config.get(SECTION)) and suite_of(config) in (None, TRAINER)


def _replaced_by_overlay(section: Mapping[str, Any]) -> list[str]:
    names = [name for key, name in _ARGUMENT_OF_KEY.items() if key in section]
    if isinstance(section.get("learning_rate"), Mapping):
        names += _OF_THE_SCHEDULE
    return [*names, *SCRIPTS_KEYS]


def replaced_arguments(trainer: Any, config: Mapping[str, Any], section: Section) -> dict[str, Any]:
    """Return the arguments that the section replaces and that are not at their defaults."""
    args = trainer.args
    changed = {}
    defaults = {field.name: _default(field) for field in dataclasses.fields(args)}
    in_families = [name for name in defaults if name.startswith(_REPLACED_FAMILIES)]
    names = (
        _replaced_by_overlay(spelled_out(config[SECTION], Place()))
        if _adds_to_arguments(config)
        else [*_REPLACED, *in_families]
    )
    for name in names:
        if name in defaults:
            value = _plain(getattr(args, name))
            if value != _plain(defaults[name]):
                changed[name] = value
    are_both_off = changed.get("max_grad_norm") == 0 and not section.written.get("grad_clip")
    if are_both_off or "grad_clip" not in section.written:
        changed.pop("max_grad_norm", None)
    if trainer.optimizer_grouped_parameters is not None:
        changed["optimizer_grouped_parameters"] = "..."
    is_freeze_lost = getattr(args, "freeze_plm", False) and not _adds_to_arguments(config)
    if is_freeze_lost and not all(p.stop_gradient for p in trainer.pretrained_model.parameters()):
        changed["freeze_plm"] = "True (give it to the model, or write a frozen group)"
    return changed


def replaced_methods(trainer: Any) -> list[str]:
    """List a subclass's own ways to build. What `Trainer` and `PromptTrainer` build follows from their arguments."""
    methods = []
    for cls in type(trainer).__mro__:
        if cls.__name__ not in ("Trainer", "PromptTrainer") or library_of(cls) not in LIBRARIES:
            methods += [f"{cls.__name__}.{name}" for name in _BUILDERS if name in vars(cls)]
    return methods


def library_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _plain(value: Any) -> Any:
    """An enum stands for the text that is its default."""
    return getattr(value, "value", value)
