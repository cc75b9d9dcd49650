"""Rates, decays and freezing for single parameters of one optimizer.

Paddle's public ways all go wrong: parameter groups are clipped one by one and take no scheduler, and what is left on
a parameter reaches every other optimizer of the model. So methods are replaced on the optimizer's instance.
`_apply_optimize` is where `step`, `minimize` and fleet all arrive.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import paddle

from .ops import filled
from .optimizers import Gradients, WholeStepOptimizer, scheduler_of

_UPDATING_METHODS = ("step", "minimize", "_apply_optimize", "_append_optimize_op", "_create_param_lr", "_update")


def takes_rates(cls: type) -> bool:
    """Whether the class is known to update through the methods that `Overrides` replaces."""
    owners = [owner for owner in cls.__mro__ if any(name in vars(owner) for name in _UPDATING_METHODS)]
    is_known = all(owner.__module__.startswith(("paddle.optimizer.", "paddle_lr.")) for owner in owners)
    return is_known and not any(owner.__name__ in ("LBFGS", "Rprop") for owner in owners)


@dataclass
class Overrides:
    """`shares` maps a parameter to a key of `rates(scheduler)` and a factor. `own_decays` are AdamW's and Lamb's."""

    regularizers: dict[paddle.Tensor, Any] = field(default_factory=dict)
    own_decays: dict[paddle.Tensor, float] = field(default_factory=dict)
    frozen: set[paddle.Tensor] = field(default_factory=set)
    shares: dict[paddle.Tensor, tuple[str, float]] = field(default_factory=dict)
    rates: Callable[[Any], Mapping[str, float]] | None = None
    clips_per_group: bool = False
    _present_rates: Mapping[str, float] = field(default_factory=dict)
    _rate_tensors: dict[float, paddle.Tensor] = field(default_factory=dict)

    def install(self, optimizer: Any) -> None:
        if self.regularizers or self.rates:
            optimizer._apply_optimize = partial(self._apply_optimize, optimizer)
        if self.regularizers:
            optimizer._create_regularization_of_grad = partial(self._regularized, optimizer)
        if self.own_decays:
            attribute = "_lamb_weight_decay" if isinstance(optimizer, paddle.optimizer.Lamb) else "_weight_decay"
            optimizer._append_optimize_op = partial(self._update_with_own_decay, optimizer, attribute)
        if self.rates and isinstance(optimizer, WholeStepOptimizer):
            optimizer._rate_of = self._rate_of
        elif self.rates:
            optimizer._create_param_lr = partial(self._rate_tensor, optimizer)

    def _apply_optimize(
        self, optimizer: Any, loss: Any, startup_program: Any, params_grads: Gradients, *args: Any, **kwargs: Any
    ) -> Any:
        if self.rates:
            self._present_rates, self._rate_tensors = self.rates(scheduler_of(optimizer)), {}
            if any(parameter not in self.shares for parameter, _ in params_grads):
                raise ValueError("groups need whole parameters, and cannot update slices or fused buffers")
        if self.frozen:
            params_grads = [pair for pair in params_grads if pair[0] not in self.frozen]
        originals = [parameter.regularizer for parameter in self.regularizers]
        for parameter, regularizer in self.regularizers.items():
            parameter.regularizer = regularizer
        clip = optimizer._grad_clip
        if self.clips_per_group and self.rates and clip is not None:
            optimizer._grad_clip = partial(self._clipped_per_group, clip)
        try:
            return type(optimizer)._apply_optimize(optimizer, loss, startup_program, params_grads, *args, **kwargs)
        finally:
            optimizer._grad_clip = clip
            for parameter, original in zip(self.regularizers, originals):
                parameter.regularizer = original

    def _clipped_per_group(self, clip: Callable[[Gradients], Gradients], pairs: Gradients) -> Gradients:
        groups: dict[str, Gradients] = {}
        for pair in pairs:
            groups.setdefault(self.shares[pair[0]][0], []).append(pair)
        return [pair for group in groups.values() for pair in clip(group)]

    def _regularized(self, optimizer: Any, parameter: paddle.Tensor, gradient: Any, regularization: Any = None) -> Any:
        # With float32 gradients for 16-bit weights, Paddle asks the master weight for its regularizer and finds none.
        own = self.regularizers.get(parameter)
        if own is not None and not own._coeff:
            return gradient
        return type(optimizer)._create_regularization_of_grad(optimizer, parameter, gradient, own or regularization)

    def _update_with_own_decay(self, optimizer: Any, attribute: str, block: Any, pair: Any) -> Any:
        settings = vars(optimizer)
        original = settings[attribute]
        settings[attribute] = self.own_decays.get(pair[0], original)
        try:
            return type(optimizer)._append_optimize_op(optimizer, block, pair)
        finally:
            settings[attribute] = original

    def _rate_of(self, parameter: paddle.Tensor) -> float:
        key, factor = self.shares[parameter]
        return self._present_rates[key] * factor

    def _rate_tensor(self, optimizer: Any, pair: Any) -> paddle.Tensor:
        multiplier = (getattr(pair[0], "optimize_attr", None) or {}).get("learning_rate", 1.0)
        if isinstance(multiplier, paddle.Tensor):
            return multiplier  # To Paddle, a tensor there is the rate itself.
        rate = self._rate_of(pair[0]) * multiplier
        if (tensor := self._rate_tensors.get(rate)) is None:
            tensor = self._rate_tensors[rate] = filled(optimizer._global_learning_rate(), rate)
        return tensor
