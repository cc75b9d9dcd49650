"""What a trainer was told about optimizing, and will not do under a section."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..config.section import Section
from ..suites.trainer_arguments import SCRIPTS_KEYS, UNTRANSLATED_SWITCHES

LIBRARIES = ("paddleformers", "paddlenlp")
_REPLACED = (
    *("optim", "learning_rate", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "warmup_ratio", "warmup_steps", "decay_steps", "num_cycles", "lr_end", "power"),
    *("min_lr", *SCRIPTS_KEYS, *UNTRANSLATED_SWITCHES),
)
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


def replaced_arguments(trainer: Any, section: Section) -> dict[str, Any]:
    """Return the arguments that the section replaces and that are not at their defaults."""
    args = trainer.args
    changed = {}
    defaults = {field.name: _default(field) for field in dataclasses.fields(args)}
    in_families = [name for name in defaults if name.startswith(_REPLACED_FAMILIES)]
    for name in (*_REPLACED, *in_families):
        if name in defaults:
            value = _plain(getattr(args, name))
            if value != _plain(defaults[name]):
                changed[name] = value
    are_both_off = changed.get("max_grad_norm") == 0 and not section.written.get("grad_clip")
    if are_both_off or "grad_clip" not in section.written:
        changed.pop("max_grad_norm", None)
    if trainer.optimizer_grouped_parameters is not None:
        changed["optimizer_grouped_parameters"] = "..."
    if getattr(args, "freeze_plm", False) and not all(p.stop_gradient for p in trainer.pretrained_model.parameters()):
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
