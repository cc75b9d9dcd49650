"""One of Paddle's optimizers, as the parameters with one set of settings see it.

Paddle's ops take their settings from attributes, such as `_beta2`. A view shares the optimizer's `__dict__`, and so all
its state. The row's own attributes are slots of the view, which Python looks at first. So the optimizer never changes.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import paddle

from ...paddle_internals.ops import fill_in_place, filled, scale_in_place
from ...paddle_internals.optimizers import Mixin, coefficient_of, rate_attribute_of
from ...schedules.section_scheduler import Readings
from ..settings.table import Settings, Values
from ..traits import Traits

if TYPE_CHECKING:
    from .paddle import PaddleMember

NO_DECAY = paddle.regularizer.L2Decay(0.0)


class RowState:
    """A row at one step, in the forms that Paddle takes. `rates` has a tensor for each multiplier of the rate."""

    values: Values
    attributes: Mapping[str, Any]
    view: Any

    def __init__(self, settings: Settings, member: PaddleMember, optimizer: Any) -> None:
        self.table = member.table
        if self.table.timing is not None and not paddle.in_dynamic_mode():
            raise RuntimeError(
                "groups and scheduled settings work in dynamic graphs only; remove paddle.enable_static()"
            )
        self.settings = settings
        self.rates: dict[float, paddle.Tensor] = {}
        self.readings = self.table.readings(optimizer)
        self._traits = member.traits
        self._read(self.table.values(settings, optimizer), optimizer)
        self.view = object.__new__(_view_class(member.plain_class, tuple(self.attributes)))
        self.view.__dict__ = optimizer.__dict__
        self.view.row_state = self
        self._show()

    def move_to(self, readings: Readings, optimizer: Any) -> None:
        values = self.table.values(self.settings, optimizer)
        if values.rate != self.values.rate:
            for multiplier, tensor in self.rates.items():
                fill_in_place(tensor, values.rate * multiplier)
        if values.arguments or values.decay != self.values.decay:
            self._read(values, optimizer)
            self._show()
        self.values = values
        self.readings = readings

    def _read(self, values: Values, optimizer: Any) -> None:
        traits = self._traits
        is_l1 = bool(self.settings.decay and self.settings.decay.is_l1)
        self.values = values
        self.attributes = _attributes(values, is_l1, traits)
        self.added_decay = None
        if values.decay and not traits.is_decoupled and (is_l1 or not traits.decays_in_op):
            decay_class = paddle.regularizer.L1Decay if is_l1 else paddle.regularizer.L2Decay
            self.added_decay = decay_class(values.decay)
        next_beta1 = self.table.next_beta1(self.settings, optimizer) if traits.keeps_beta1_power else None
        self.beta1_change = 1.0
        if next_beta1 is not None and values.arguments["beta1"]:
            self.beta1_change = next_beta1 / values.arguments["beta1"]

    def _show(self) -> None:
        for name, value in self.attributes.items():
            setattr(self.view, name, value)

    def regularizer(self, optimizers_regularizer: Any) -> Any:
        """Return what is added to the gradient of a parameter that has no regularizer itself."""
        return optimizers_regularizer if self.values.decay is None else self.added_decay

    def decay_in_op(self, parameter: paddle.Tensor) -> float:
        """Return the L2 decay that Momentum's op adds for this parameter."""
        regularizer = getattr(parameter, "regularizer", None)
        if regularizer is None or self.settings.is_exempt:
            return self.view.row_decay()
        return coefficient_of(regularizer) if isinstance(regularizer, paddle.regularizer.L2Decay) else 0.0

    def correct_beta1_power(self, parameter: paddle.Tensor) -> None:
        """The op takes this update's `beta1` for the next one's too, which would bias the mean gradient."""
        if self.beta1_change != 1:
            scale_in_place(self.view.row_beta1_power(parameter), self.beta1_change)


def _attributes(values: Values, is_l1: bool, traits: Traits) -> Mapping[str, Any]:
    attributes: dict[str, Any] = {traits.arguments[key]: value for key, value in values.arguments.items()}
    if "batch_num" in values.arguments:
        attributes["_n_tensor"] = None  # ASGD makes it again.
    if values.decay is not None and traits.decay_attribute:
        attributes[traits.decay_attribute] = values.decay
    elif values.decay is not None and traits.decays_in_op:
        l2_decay = 0.0 if is_l1 else values.decay
        attributes["_regularization_coeff"] = l2_decay
        attributes["_regularization_method"] = "l2_decay" if l2_decay else ""
    return attributes


class _View(Mixin):
    """The methods that a view adds to the optimizer's class. Their prefix keeps them apart from those of a user."""

    row_state: RowState

    def row_rate(self, param_and_grad: Any) -> Any:
        state = self.row_state
        multiplier = rate_attribute_of(param_and_grad[0])
        tensor = state.rates.get(multiplier)
        if tensor is None:
            if state.table.timing is None or isinstance(multiplier, paddle.Tensor):
                return super()._create_param_lr(param_and_grad)
            tensor = state.rates[multiplier] = filled(self._global_learning_rate(), state.values.rate * multiplier)
        return tensor

    _create_param_lr = row_rate

    def row_decay(self) -> float:
        return self._regularization_coeff

    def row_beta1_power(self, parameter: paddle.Tensor) -> paddle.Tensor:
        return self._get_accumulator_master(self._beta1_pow_acc_str, parameter)

    def row_create_state(self, block: Any, parameters: list[paddle.Tensor]) -> None:
        self._create_accumulators(block, parameters)

    def row_update(self, block: Any, param_and_grad: Any) -> Any:
        return self._append_optimize_op(block, param_and_grad)

    def row_finish(self, block: Any, parameters_and_grads: Any) -> None:
        self._finish_update(block, parameters_and_grads)


@cache
def _view_class(cls: type, attributes: tuple[str, ...]) -> type:
    return type(cls)(cls.__name__, (_View, cls), {"__slots__": ("row_state", *attributes)})


class RowRegularizer(paddle.regularizer.L2Decay):
    """SGD's `regularization`. `shard_optimizer` calls that for every parameter, and skips the optimizer's own hooks."""

    def __init__(self, optimizer: Any, regularizer: Any) -> None:
        super().__init__(coefficient_of(regularizer) if regularizer else 0.0)
        self._optimizer = optimizer
        self._decay_class = type(regularizer or NO_DECAY)

    @property
    def plain(self) -> Any:
        """The section's own regularizer. A script may have changed its coefficient through this object."""
        return self._decay_class(self._coeff) if self._coeff else None

    def __call__(self, param: paddle.Tensor, grad: paddle.Tensor, block: Any) -> paddle.Tensor:
        regularizer = self._optimizer.row_state_of(param).regularizer(self.plain)
        return (regularizer or NO_DECAY)(param, grad, block)


def plain_regularizer(regularizer: Any) -> Any:
    return regularizer.plain if isinstance(regularizer, RowRegularizer) else regularizer


def section_regularizer(optimizer: Any) -> Any:
    return plain_regularizer(getattr(optimizer, "regularization", None))
