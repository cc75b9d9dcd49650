"""One of Paddle's optimizers, as the parameters with one set of settings see it.

Paddle's ops take their settings from attributes, such as `_beta2`. A view shares the optimizer's `__dict__`, and so all
its state. The row's own attributes are slots of the view, which Python looks at first. So the optimizer never changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import paddle

from ..paddle_internals.ops import fill_in_place, filled, scale_in_place
from ..paddle_internals.optimizers import Mixin, rate_attribute_of
from ..schedules.section_scheduler import Readings
from .settings.table import Settings, Values
from .traits import Traits


class RowState:
    """A row at one step, in the forms that Paddle takes. `rates` has a tensor for each multiplier of the rate."""

    values: Values
    attributes: Mapping[str, Any]
    view: Any

    def __init__(self, settings: Settings, optimizer: Any) -> None:
        if optimizer._parameter_table.timing is not None and not paddle.in_dynamic_mode():
            raise RuntimeError(
                "groups and scheduled settings work in dynamic graphs only; remove paddle.enable_static()"
            )
        self.settings, self.rates = settings, dict[float, paddle.Tensor]()
        self.readings = optimizer._parameter_table.readings(optimizer)
        self._read(optimizer._parameter_table.values(settings, optimizer), optimizer)
        plain_class = optimizer._plain_class
        self.view = object.__new__(_view_class(plain_class, tuple(self.attributes)))
        self.view.__dict__, self.view._row_state = optimizer.__dict__, self
        self._show()

    def move_to(self, readings: Readings, optimizer: Any) -> None:
        values = optimizer._parameter_table.values(self.settings, optimizer)
        if values.rate != self.values.rate:
            for multiplier, tensor in self.rates.items():
                fill_in_place(tensor, values.rate * multiplier)
        if values.arguments or values.decay != self.values.decay:
            self._read(values, optimizer)
            self._show()
        self.values, self.readings = values, readings

    def _read(self, values: Values, optimizer: Any) -> None:
        traits, is_l1 = optimizer._traits, bool(self.settings.decay and self.settings.decay.is_l1)
        self.values, self.attributes = values, _attributes(values, is_l1, traits)
        self.added_decay = None
        if values.decay and not traits.is_decoupled and (is_l1 or not traits.decays_in_op):
            self.added_decay = (paddle.regularizer.L1Decay if is_l1 else paddle.regularizer.L2Decay)(values.decay)
        upcoming = optimizer._parameter_table.next_beta1(self.settings, optimizer) if traits.keeps_beta1_power else None
        self.beta1_change = (
            1.0 if upcoming is None or not values.arguments["beta1"] else upcoming / values.arguments["beta1"]
        )

    def _show(self) -> None:
        for name, value in self.attributes.items():
            setattr(self.view, name, value)

    def regularizer(self, optimizers_own: Any) -> Any:
        """What is added to the gradient of a parameter that has no regularizer itself."""
        return optimizers_own if self.values.decay is None else self.added_decay

    def correct_beta1_power(self, parameter: paddle.Tensor) -> None:
        """The op takes this update's `beta1` for the next one's too, which would bias the mean gradient."""
        if self.beta1_change != 1:
            scale_in_place(
                self.view._get_accumulator_master(self.view._beta1_pow_acc_str, parameter), self.beta1_change
            )


def _attributes(values: Values, is_l1: bool, traits: Traits) -> Mapping[str, Any]:
    attributes: dict[str, Any] = {traits.arguments[key]: value for key, value in values.arguments.items()}
    if "batch_num" in values.arguments:
        attributes["_n_tensor"] = None  # ASGD makes it again.
    if values.decay is not None and traits.decay_attribute:
        attributes[traits.decay_attribute] = values.decay
    elif values.decay is not None and traits.decays_in_op:
        attributes["_regularization_coeff"] = in_op = 0.0 if is_l1 else values.decay
        attributes["_regularization_method"] = "l2_decay" if in_op else ""
    return attributes


class _RowRate(Mixin):
    def _create_param_lr(self, param_and_grad: Any) -> Any:
        state, multiplier = self._row_state, rate_attribute_of(param_and_grad[0])
        if (tensor := state.rates.get(multiplier)) is None:
            if self._parameter_table.timing is None or isinstance(multiplier, paddle.Tensor):
                return super()._create_param_lr(param_and_grad)
            tensor = state.rates[multiplier] = filled(self._global_learning_rate(), state.values.rate * multiplier)
        return tensor


@cache
def _view_class(cls: type, attributes: tuple[str, ...]) -> type:
    return type(cls)(cls.__name__, (_RowRate, cls), {"__slots__": ("_row_state", *attributes)})
