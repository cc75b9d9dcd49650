"""`build_optimizer`: an `OPTIMIZER` section as a Paddle optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ..config import values
from ..config.arguments import check_keys, schema_of
from ..config.errors import Place, constructing, shown
from ..config.placed import SECTION, place_of
from ..optim.names import named_parameters
from ..paddle_internals.optimizers import keep_master_weights
from ..paddle_internals.overrides import Overrides
from ..schedules.adapters import is_constant
from . import decay, group_rates, groups
from .registry import OPTIMIZERS

_SECTION_KEYS = ("name", "learning_rate", "grad_clip", "groups", "scale_lr", *decay.KEYS)
_CLIPS = ("ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue")
_FUNCTION_KEYS = ("apply_decay_param_fun", "exclude_from_weight_decay_fn", "lr_ratio")
_AVERAGING_KEYS = ("momentum", "rho", "beta1", "beta2")
# These read their rate once. Paddle 2.6 has no Rprop.
FIXED_RATE = tuple(getattr(paddle.optimizer, name) for name in ("LBFGS", "Rprop") if hasattr(paddle.optimizer, name))


def build_optimizer(
    cfg: Mapping[str, Any],
    lr_scheduler: LRScheduler | float,
    model: paddle.nn.Layer,
    use_amp: bool = False,
    amp_level: str | None = None,
) -> paddle.optimizer.Optimizer:
    """Build the optimizer of an `OPTIMIZER` section for `model`. Neither `cfg` nor the model is changed.

    The rate comes from `lr_scheduler`; for a section with `groups` or `scale_lr`, that must be the result of
    `schedule_from_config`. Under `use_amp` with the level `O2`, the optimizer keeps master weights.
    """
    if not (named := named_parameters(model)):
        raise ValueError("the model has no parameters to optimize")
    return _built(cfg, lr_scheduler, named, _needs_master_weights(use_amp, amp_level))


def check_optimizer(cfg: Mapping[str, Any], scheduler: LRScheduler) -> None:
    """Say all that `build_optimizer` would say of the section, whatever the model."""
    _built(cfg, scheduler, {}, master_weights=False)


def _built(
    cfg: Mapping[str, Any], lr_scheduler: LRScheduler | float, named: Mapping[str, paddle.Tensor], master_weights: bool
) -> paddle.optimizer.Optimizer:
    place = place_of(cfg, Place((SECTION,)))
    cls = optimizer_class(values.mapping(cfg, place), place)
    schema = schema_of(cls)
    group_rates.check_origin(lr_scheduler, cfg, place)
    arguments = {
        key: _own_argument(cls, key, value, place.at(key)) for key, value in cfg.items() if key not in _SECTION_KEYS
    }
    if cfg.get("grad_clip") is not None:
        arguments["grad_clip"] = _grad_clip(cls, cfg["grad_clip"], place.at("grad_clip"))
    weight_decay = decay.Decay.read(cfg, place, cls, named)
    weight_decay.add_to(arguments)
    if master_weights and "multi_precision" in schema.parameters and not arguments.setdefault("multi_precision", True):
        raise place.at("multi_precision").error("is false, but the AMP level O2 needs master weights")

    rate = _learning_rate(cls, lr_scheduler, place.at("learning_rate"))
    with constructing(cls.__name__, place):
        optimizer = cls(learning_rate=rate, parameters=list(named.values()) or [_stand_in()], **arguments)
    overrides = Overrides(clips_per_group=_clips_per_group(cfg, place))
    if cfg.get("groups"):
        groups.override(optimizer, overrides, lr_scheduler, cfg["groups"], place.at("groups"), named, weight_decay)
    weight_decay.override(optimizer, overrides)
    overrides.install(optimizer)
    if master_weights and "multi_precision" not in arguments and not keep_master_weights(optimizer):
        raise place.at("name").error(f"{cls.__name__} keeps no master weights, which the AMP level O2 needs")
    return optimizer


def optimizer_class(cfg: Mapping[str, Any], place: Place) -> type:
    """The class that the section names, once the section's keys are known to suit it."""
    cls = OPTIMIZERS.named_in(cfg, place)
    schema_of(cls).check_keys(cfg, place, extra=_SECTION_KEYS, supplied=("learning_rate", "parameters"))
    return cls


def check_section_keys(cfg: Mapping[str, Any], place: Place) -> None:
    """A section that is read for its schedule alone need not name an optimizer."""
    if "name" in cfg:
        optimizer_class(cfg, place)
    else:
        check_keys(cfg, _SECTION_KEYS, (), place)


def _own_argument(cls: type, key: str, value: Any, place: Place) -> Any:
    if key in _FUNCTION_KEYS and value is not None:
        return values.function(value, place)
    schema = schema_of(cls)
    default = getattr(schema.parameters.get(key), "default", None)
    # Paddle would take a momentum of 9, or none at all, and fail or diverge later.
    if cls.__module__.startswith("paddle.") and isinstance(default, float) and not paddle.is_tensor(value):
        return (values.share if key in _AVERAGING_KEYS else values.rate)(value, place)
    return schema.checked(key, value, place)


def _grad_clip(cls: type, cfg: Any, place: Place) -> Any:
    # LBFGS takes the argument and never reads it.
    if not schema_of(cls).takes("grad_clip") or issubclass(cls, paddle.optimizer.LBFGS):
        raise place.error(f"{cls.__name__} does not clip gradients")
    if not isinstance(cfg, Mapping):
        raise place.error(f"expected a mapping such as {{name: ClipGradByGlobalNorm, value: 1.0}}, got {shown(cfg)}")
    check_keys(cfg, ("name", "value", "per_group"), ("name", "value"), place)
    name = values.one_of(_CLIPS, cfg["name"], place.at("name"), "gradient clip")
    return getattr(paddle.nn, name)(float(values.positive(cfg["value"], place.at("value"))))


def _clips_per_group(cfg: Mapping[str, Any], place: Place) -> bool:
    place = place.at("grad_clip", "per_group")
    is_asked = values.flag((cfg.get("grad_clip") or {}).get("per_group", False), place)
    if is_asked and not cfg.get("groups"):
        place.warn("has no effect without groups")
    return is_asked


@cache
def _stand_in() -> paddle.Tensor:
    with paddle.utils.unique_name.guard():
        return paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant())


def _needs_master_weights(use_amp: bool, amp_level: str | None) -> bool:
    if not use_amp or amp_level is None:
        return False
    return values.one_of(("O0", "OD", "O1", "O2"), amp_level, Place(("amp_level",)), "AMP level") == "O2"


def _learning_rate(cls: type, lr_scheduler: LRScheduler | float, place: Place) -> LRScheduler | float:
    if not isinstance(lr_scheduler, LRScheduler):
        return values.rate(lr_scheduler, Place(("lr_scheduler",)))
    if not issubclass(cls, FIXED_RATE):
        return lr_scheduler
    if not is_constant(lr_scheduler):
        raise place.error(f"{cls.__name__} reads its rate once and cannot follow a schedule; give a number")
    return lr_scheduler()
