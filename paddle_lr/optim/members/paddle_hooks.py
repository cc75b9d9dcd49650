"""The one mixin for Paddle's classes. It hands each update to the `Updater`, and gives each op its row's settings.

Paddle's public ways all go wrong. Its parameter groups are clipped one by one and take no scheduler, and what is left
on a parameter reaches every other optimizer of the model. Wrappers such as `shard_optimizer` skip `_apply_optimize`,
so whatever can be done for one parameter is done in a hook for one parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cache
from typing import Any

import paddle

from ...config.settings import DEFAULT
from ...paddle_internals.accumulators import is_under_shard_optimizer, parameters_of
from ...paddle_internals.gradients import gradient_of
from ...paddle_internals.ops import cast, plus_multiple
from ...paddle_internals.optimizers import Gradients, coefficient_of, keep_masters, replaced
from .. import sparse
from ..average import Average
from ..settings.table import Settings, Table
from ..swapping import require_training_weights
from ..traits import PADDLES, traits_of
from ..updater import Updater, UpdaterOwner
from .paddle import PaddleMember
from .row_view import NO_DECAY, RowRegularizer, RowState, plain_regularizer
from .split_lamb import update_split_tensors

_HOOKS = (
    *("_apply_optimize", "_append_optimize_op", "_create_accumulators", "_finish_update", "_create_param_lr"),
    *("_create_regularization_of_grad", "_global_learning_rate"),
)


@cache
def with_hooks(plain_class: Any) -> type:
    """Return the subclass that the builders use. Paddle chooses code paths by its name, and checkpoints store that."""
    names = {key: getattr(plain_class, key) for key in ("__module__", "__qualname__", "__doc__")}
    members = {**names, "_plain_class": plain_class, "declared_traits": traits_of(plain_class)}
    if any("load_state_dict" in vars(cls) for cls in plain_class.__mro__ if not cls.__module__.startswith("paddle.")):
        members["load_state_dict"] = plain_class.load_state_dict  # A user's own must not become an alias.
    return type(plain_class)(plain_class.__name__, (PaddleHooks, plain_class), members)


class PaddleHooks(UpdaterOwner):
    """Overrides the methods that Paddle offers to subclasses."""

    # Views are tied to one `__dict__`, so they stay out of it, and a copy of the optimizer makes its own.
    __slots__ = ("_row_states",)
    _row_states: dict[Settings, RowState]
    _plain_class: Any
    _member: PaddleMember
    regularization: Any

    def __new__(cls, *_: Any, **__: Any) -> Any:
        optimizer = object.__new__(cls)
        optimizer._row_states = {}
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def attach_table(self, table: Table, uses_views: bool, given_decay: float, keeps_masters: bool) -> None:
        """Finish the construction. The arguments are those of `PaddleMember`."""
        if hasattr(self, "updater"):
            raise ValueError(f"{type(self).__name__} has an attribute `updater`, which paddle_lr needs; rename it")
        self._member = PaddleMember(self, table, self._plain_class, traits_of(type(self)), uses_views, given_decay)
        keep_masters(self, keeps_masters)
        self.updater = Updater(self, table, {DEFAULT: self._member})
        has_decay = self.regularization or any(settings.decay for settings in table.settings)
        if uses_views and has_decay and isinstance(self, paddle.optimizer.SGD):
            self.regularization = RowRegularizer(self, self.regularization)

    @property
    def _is_in_constructor(self) -> bool:
        return "_member" not in vars(self)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Only a user's own method takes arguments, and it knows of no average.
        if self._is_in_constructor or ((args or kwargs) and self.updater.average is None):
            return super(UpdaterOwner, self).state_dict(*args, **kwargs)
        return super().state_dict(*args, **kwargs)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        overrides_step = self._member.traits.overrides_step
        # While it holds a regularizer, Adam's own step refuses any sparse gradient, even that of an exempt parameter.
        if isinstance(self, paddle.optimizer.Adam) and self.regularization and not overrides_step:
            gradients = [(parameter, gradient_of(parameter)) for parameter in parameters_of(self)]
            if sparse.sparse_parameters(gradients):
                return paddle.optimizer.Optimizer.step(self)
        if self.updater.average is not None:
            has_paddles_groups = any(isinstance(entry, dict) for entry in self._parameter_list[:1])
            if overrides_step or has_paddles_groups or isinstance(self, paddle.optimizer.LBFGS):
                return self._step_past_the_updater(self.updater.average, *args, **kwargs)
        return super().step(*args, **kwargs)

    def _step_past_the_updater(self, average: Average, *args: Any, **kwargs: Any) -> Any:
        """Move the average for a step that may never reach `Updater.step`."""
        require_training_weights(average.tensors, "make an update")
        self.updater.start_average(None)
        updates = average.updates
        result = super().step(*args, **kwargs)
        if average.updates == updates and not self._get_auxiliary_var("found_inf"):
            self.updater.advance_average()
        return result

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            if not isinstance(params_grads, dict):
                return super()._apply_optimize(loss, startup_program, params_grads)
            require_training_weights(self._member.table.parameters, "make an update")
            # The constructor of a user's class has made Paddle's parameter groups, which come one by one.
            params_grads = {**params_grads, "params": self._member.select(params_grads["params"], self._grad_clip)}
        return super(UpdaterOwner, self)._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)

    def row_state_of(self, tensor: paddle.Tensor) -> RowState:
        """Return the row of a parameter at the current step."""
        table = self._member.table
        settings = table.settings_of(tensor)
        state = self._row_states.get(settings)
        if state is None:
            state = self._row_states[settings] = RowState(settings, self._member, self)
        # The first test is only a quick form of the second, as this runs for each tensor of an update.
        scheduler = self._learning_rate
        last: Any = getattr(scheduler, "last_readings", None)
        if last is not state.readings or last.step != scheduler.last_epoch:
            readings = table.readings(self)
            if readings is not state.readings:
                state.move_to(readings, self)
        return state

    def append_regularization_ops(self, parameters_and_grads: Gradients, regularization: Any = None) -> Gradients:
        return self._member.rescaled(self._with_regularizers(parameters_and_grads, regularization))

    def _with_regularizers(self, pairs: Gradients, regularization: Any) -> Gradients:
        """Skip Paddle's loop in the usual cases, because it takes longer than the update of a small tensor."""
        member = self._member
        regularization = plain_regularizer(regularization)
        if member.traits.overrides_regularization or any(getattr(pair[0], "regularizer", None) for pair in pairs):
            return super().append_regularization_ops(pairs, regularization)
        if not member.uses_views:
            return pairs if regularization is None else super().append_regularization_ops(pairs, regularization)
        is_applied_by_op = member.traits.is_decoupled or member.traits.decays_in_op
        if regularization is None and is_applied_by_op and not member.table.has_l1:
            return pairs
        return [(parameter, self._regularized(parameter, gradient, regularization)) for parameter, gradient in pairs]

    def _regularized(self, parameter: paddle.Tensor, gradient: Any, regularization: Any) -> Any:
        regularizer = self.row_state_of(parameter).regularizer(regularization)
        is_l2 = type(regularizer) is paddle.regularizer.L2Decay
        if is_l2 and gradient is not None and parameter.dtype == gradient.dtype:
            return plus_multiple(gradient, coefficient_of(regularizer), parameter)
        return self._create_regularization_of_grad(parameter, gradient, regularization)

    def _create_regularization_of_grad(self, param: paddle.Tensor, grad: Any, regularization: Any = None) -> Any:
        member = self._member
        if member.table.has_exemptions and member.table.exempts(param):
            return grad
        if member.uses_views:
            regularization = self.row_state_of(param).regularizer(regularization)
        # For a wider gradient, Paddle puts a float32 copy in the parameter's place, and so loses its regularizer.
        regularization = getattr(param, "regularizer", None) or regularization
        # If any parameter has a master, Paddle expects one. It is made only later in the parameter's first update.
        lacks_master = self._master_weights and param.name not in self._master_weights
        with replaced(self, {"_master_weights": {}}) if lacks_master else nullcontext():
            return super()._create_regularization_of_grad(param, grad, regularization)

    def _create_param_lr(self, param_and_grad: Any) -> Any:
        if self._member.uses_views:
            return self.row_state_of(param_and_grad[0]).view.row_rate(param_and_grad)
        return super()._create_param_lr(param_and_grad)

    def _create_accumulators(self, block: Any, parameters: Any) -> None:
        if isinstance(parameters, dict) or self._is_in_constructor:
            return super()._create_accumulators(block, parameters)
        parameters = list(parameters)
        member = self._member
        has_masters = self._multi_precision and paddle.in_dynamic_mode()
        with member.masters.creating_state(self, parameters) if has_masters else nullcontext():
            if not (member.uses_views and member.table.has_arguments):
                return super()._create_accumulators(block, parameters)
            for view, share in self._by_view(parameters, lambda parameter: parameter):
                view.row_create_state(block, share)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        member = self._member
        if self.updater.average is not None and is_under_shard_optimizer(self):  # It calls only this and the next.
            require_training_weights([param_and_grad[0]], "make an update")
            self.updater.average.start([param_and_grad[0]], member.master_of)
        if member.lamb_splits and member.lamb_splits.is_split(param_and_grad[0]):
            return None
        if self._master_weights and paddle.in_dynamic_mode() and not isinstance(param_and_grad, dict):
            parameter, gradient = param_and_grad
            master = member.masters.needed_by_hand(self, parameter)
            if master is not None:
                with member.masters.in_place_of(self, parameter, master):
                    return self._append_op_of_row(block, (parameter, cast(gradient, "float32")))
        if member.uses_views or member.table.has_exemptions:
            return self._append_op_of_row(block, param_and_grad)
        return super()._append_optimize_op(block, param_and_grad)

    def _append_op_of_row(self, block: Any, param_and_grad: Any) -> Any:
        member = self._member
        if not member.uses_views:
            parameter = (param_and_grad["params"] if isinstance(param_and_grad, dict) else param_and_grad)[0]
            if member.traits.decays_in_op and member.table.exempts(parameter):
                with replaced(parameter, {"regularizer": NO_DECAY}):
                    return super()._append_optimize_op(block, param_and_grad)
            return super()._append_optimize_op(block, param_and_grad)
        parameter = param_and_grad[0]
        state = self.row_state_of(parameter)
        if state.settings.is_frozen_now:
            return None
        if state.settings.is_exempt and getattr(parameter, "regularizer", None) is not None:
            with replaced(parameter, {"regularizer": None}):  # Momentum's op would read it.
                return self._append_op_of_row(block, param_and_grad)
        result = state.view.row_update(block, param_and_grad)
        if state.beta1_change != 1:
            state.correct_beta1_power(parameter)
        return result

    def _finish_update(self, block: Any, parameters_and_grads: Gradients) -> None:
        if self._member.lamb_splits:
            update_split_tensors(
                self._member, self._member.lamb_splits, parameters_and_grads, self._get_accumulator_master
            )
        if self._member.uses_views and isinstance(self, paddle.optimizer.Adamax):  # It alone reads an argument here.
            for view, share in self._by_view(parameters_and_grads, lambda pair: pair[0]):
                view.row_finish(block, share)
        else:
            super()._finish_update(block, parameters_and_grads)
        average = self.updater.average
        if average is not None and is_under_shard_optimizer(self):
            average.start(average.statistics)
            if not self._get_auxiliary_var("found_inf"):
                self.updater.advance_average()

    def _append_optimize_multi_tensor_op(self, target_block: Any, pairs: Gradients, param_group_idx: int = 0) -> Any:
        """Run one op for all. For that, the builder lets no group have arguments of its own."""
        if not self._member.uses_views:
            return super()._append_optimize_multi_tensor_op(target_block, pairs, param_group_idx)
        states = [self.row_state_of(parameter) for parameter, _ in pairs]
        if self._member.traits.decays_in_op:
            for kind, (parameters, *_) in self._param_dict.items():
                decays = [self.row_state_of(parameter).decay_in_op(parameter) for parameter in parameters]
                self._regularization_method_dict[kind][0] = ["l2_decay" if decay else "" for decay in decays]
                self._regularization_coeff_dict[kind][0] = decays
        with replaced(self, states[0].attributes if states else {}):
            result = super()._append_optimize_multi_tensor_op(target_block, pairs, param_group_idx)
        if not self._get_auxiliary_var("found_inf"):
            for state, (parameter, _) in zip(states, pairs):
                state.correct_beta1_power(parameter)
        return result

    def _by_view(self, items: Iterable[Any], parameter_of: Callable[[Any], Any]) -> list[tuple[Any, list[Any]]]:
        shares: dict[RowState, list[Any]] = {}
        for item in items:
            shares.setdefault(self.row_state_of(parameter_of(item)), []).append(item)
        return [(state.view, share) for state, share in shares.items()]


def missing_hook(cls: type, arguments: dict[str, Any]) -> str | None:
    """Say what keeps `cls` from reading rows. This makes one update of a tensor of our own."""
    absent = [name for name in _HOOKS if not hasattr(cls, name)]
    if absent:
        return f"it has no method {absent[0]}"
    if not hasattr(cls, "takes_groups"):  # Then the update is its base's, and a user's constructor need not run twice.
        cls = next(base for base in cls.__mro__ if base in PADDLES)
        arguments = {}
    updated = []

    class Probe(cls):
        def _create_param_lr(self, param_and_grad: Any) -> paddle.Tensor:
            return paddle.zeros_like(self._global_learning_rate())

        def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
            updated.append(param_and_grad)
            return super()._append_optimize_op(block, param_and_grad)

    with paddle.utils.unique_name.guard(), paddle.no_grad():
        weight = paddle.base.framework.EagerParamBase([2, 2], "float32")
        paddle.nn.initializer.Constant(1)(weight)
        weight.grad = paddle.ones([2, 2], "float32")
        probe = Probe(learning_rate=1.0, parameters=[weight], **arguments)
        probe.step()
    traits = traits_of(cls)
    attributes = [*traits.arguments.values(), traits.decay_attribute]
    absent = [name for name in attributes if name and name not in vars(probe)]
    if absent:
        return f"it has no attribute {absent[0]}"
    if not updated or isinstance(updated[0], dict):
        return "its step does not call _append_optimize_op with a parameter and its gradient"
    if (weight.numpy() != 1).any():
        return "it does not take its learning rate from _create_param_lr"
    return None
