"""Weight decay and its exemptions, in the form that each optimizer takes them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from ..config import values
from ..config.arguments import check_keys, schema_of
from ..config.errors import Place, shown
from ..optim.lars.optimizer import LARS
from ..paddle_internals.overrides import Overrides

KEYS = ("weight_decay", "no_weight_decay_name", "one_dim_param_no_weight_decay")

# An optimizer with one of these arguments decays by itself. The first is asked about a name, the second a tensor.
_DECAYS_NAME = "apply_decay_param_fun"
_EXCLUDES_TENSOR = "exclude_from_weight_decay_fn"
_NO_DECAY = paddle.regularizer.L2Decay(0.0)


@dataclass(frozen=True)
class Decay:
    """A section's decay for the optimizer `cls`. `value` is None where the section leaves it to the optimizer."""

    cls: type
    place: Place
    value: float | None
    is_l1: bool
    exempt: list[paddle.Tensor]

    @classmethod
    def read(cls, cfg: Mapping[str, Any], place: Place, optimizer: type, named: Mapping[str, paddle.Tensor]) -> Decay:
        value, is_l1 = read_strength(cfg.get("weight_decay"), place.at("weight_decay"))
        return cls(optimizer, place, value, is_l1, _read_exempt(cfg, place, named))

    def add_to(self, arguments: dict[str, Any]) -> None:
        """Add what the optimizer's constructor needs to know."""
        if self.value is not None:
            self._add_strength(arguments, self.value)
        if self.exempt and (hook := self._exemption_hook):
            if arguments.get(hook) is not None:
                raise self.place.at(hook).error("cannot be combined with the section's exemptions from decay")
            names = frozenset(parameter.name for parameter in self.exempt)
            hooks = {_DECAYS_NAME: lambda name: name not in names, _EXCLUDES_TENSOR: lambda p: p.name in names}
            arguments[hook] = hooks[hook]

    def override(self, optimizer: paddle.optimizer.Optimizer, overrides: Overrides) -> None:
        """Exempt parameters from the decay that goes through regularizers: the optimizer's, or their own."""
        regularized = _is_regularized(optimizer)
        if self.exempt and self.value != 0 and not regularized and not self._exemption_hook and self._has_decay:
            raise self.place.error(
                f"{self.cls.__name__} applies weight decay in a way of its own; to exempt parameters, "
                f"it must take {_DECAYS_NAME} like AdamW or {_EXCLUDES_TENSOR} like Lamb"
            )
        for parameter in self.exempt:
            if regularized or _has_regularizer(parameter) or parameter in overrides.regularizers:
                overrides.regularizers[parameter] = _NO_DECAY

    def override_for_group(
        self, optimizer: Any, overrides: Overrides, members: Iterable[paddle.Tensor], cfg: Any, place: Place
    ) -> None:
        """A group's decay stands in for the section's, so a parameter's own regularizer outranks it too."""
        value, is_l1 = read_strength(cfg, place)
        if value is None:
            return
        if is_l1 and (self._exemption_hook or isinstance(optimizer, LARS)):
            raise place.error(f"{self.cls.__name__} has its own decay, which cannot be L1; give a number or L2")
        if self._exemption_hook:
            overrides.own_decays.update(dict.fromkeys(members, value))
        elif value or _is_regularized(optimizer):
            regularizer = (paddle.regularizer.L1Decay if is_l1 else paddle.regularizer.L2Decay)(value)
            overrides.regularizers.update({p: regularizer for p in members if not _has_regularizer(p)})

    @property
    def _has_decay(self) -> bool:
        parameter = schema_of(self.cls).parameters.get("weight_decay")
        decays_by_default = issubclass(self.cls, (paddle.optimizer.AdamW, paddle.optimizer.Lamb))
        return bool(self.value or decays_by_default or (parameter and parameter.default))

    @property
    def _exemption_hook(self) -> str | None:
        return next((key for key in (_DECAYS_NAME, _EXCLUDES_TENSOR) if key in schema_of(self.cls).parameters), None)

    def _add_strength(self, arguments: dict[str, Any], value: float) -> None:
        schema, place = schema_of(self.cls), self.place.at("weight_decay")
        key = "lamb_weight_decay" if "lamb_weight_decay" in schema.parameters else "weight_decay"
        # LBFGS takes the argument and never reads it.
        if not schema.takes(key) or issubclass(self.cls, paddle.optimizer.LBFGS):
            if value:
                raise place.error(f"{self.cls.__name__} does not apply a weight_decay that it is given")
            return
        if key in arguments:
            raise place.error(f"says the same thing as {key}; keep one of them")
        if self.is_l1 and self._exemption_hook:
            raise place.error(f"{self.cls.__name__} has its own decay, which cannot be L1; give a number or L2")
        if self.is_l1:
            arguments[key] = paddle.regularizer.L1Decay(value)
        # A zero left in place would make Adam refuse sparse gradients.
        elif value or key not in schema.parameters or schema.parameters[key].default is not None:
            arguments[key] = value


def _is_regularized(optimizer: paddle.optimizer.Optimizer) -> bool:
    return isinstance(optimizer, (paddle.optimizer.Momentum, LARS)) or bool(getattr(optimizer, "regularization", None))


def _has_regularizer(parameter: paddle.Tensor) -> bool:
    return getattr(parameter, "regularizer", None) is not None


def read_strength(cfg: Any, place: Place) -> tuple[float | None, bool]:
    if not isinstance(cfg, Mapping):
        return None if cfg is None else values.rate(cfg, place), False
    check_keys(cfg, ("name", "value"), ("name", "value"), place)
    kind = values.one_of(("L1", "L2", "L1Decay", "L2Decay"), cfg["name"], place.at("name"), "weight decay")
    return values.rate(cfg["value"], place.at("value")), kind.startswith("L1")


def _read_exempt(cfg: Mapping[str, Any], place: Place, named: Mapping[str, paddle.Tensor]) -> list[paddle.Tensor]:
    parts = _read_name_parts(cfg.get("no_weight_decay_name"), place.at("no_weight_decay_name"))
    for part in parts:
        if named and not any(part in name for name in named):
            problem = f"{shown(part)} is in no parameter's name; the model has {shown(list(named))}"
            place.at("no_weight_decay_name").warn(problem)
    key = "one_dim_param_no_weight_decay"
    one_dim = values.flag(cfg.get(key, False), place.at(key))
    return [p for name, p in named.items() if (one_dim and p.ndim <= 1) or any(part in name for part in parts)]


def _read_name_parts(cfg: Any, place: Place) -> list[str]:
    texts = [] if cfg is None else cfg if isinstance(cfg, (list, tuple)) else [cfg]
    if not all(isinstance(text, str) for text in texts):
        raise place.error(f"expected parts of names, separated by spaces; got {shown(cfg)}")
    return " ".join(texts).replace(",", " ").split()
