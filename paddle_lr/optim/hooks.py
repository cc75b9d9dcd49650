"""How Paddle's optimizers read the table: mixins for the hooks that Paddle offers to subclasses.

Paddle's public ways all go wrong. Its parameter groups are clipped one by one and take no scheduler, and what is left
on a parameter reaches every other optimizer of the model. Wrappers such as `shard_optimizer` skip `_apply_optimize`,
so whatever can be done for one parameter is done in a hook for one parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import paddle

from ..paddle_internals import fleet
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.gradients import gradient_of
from ..paddle_internals.ops import dense, plus_multiple
from ..paddle_internals.optimizers import Gradients, replaced
from ..paddle_internals.sharding import parameter_name
from . import sparse
from .counting import Counting
from .row_view import RowState
from .settings.table import Settings, Table
from .traits import Traits

_NO_DECAY = paddle.regularizer.L2Decay(0.0)


class Guarded(Counting):
    """Counts updates, and makes a sparse gradient dense where an op needs that. A refusal changes no weight."""

    _parameter_table: Table
    _traits: Traits

    def step(self, *args: Any, **kwargs: Any) -> Any:
        # While it holds a regularizer, Adam's own step refuses any sparse gradient, even that of an exempt parameter.
        is_strict = isinstance(self, paddle.optimizer.Adam) and self.regularization and not self._traits.overrides_step
        if is_strict and sparse.sparse_parameters([(p, gradient_of(p)) for p in parameters_of(self)]):
            return paddle.optimizer.Optimizer.step(self)
        return super().step(*args, **kwargs)

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        if paddle.in_dynamic_mode() and (found := sparse.sparse_parameters(pairs)):
            sparse.check_clip(self._grad_clip, pairs, self._parameter_table)
            chosen = {id(parameter) for parameter in found if self._needs_dense(parameter)}
            pairs = [(p, dense(gradient, p) if id(p) in chosen else gradient) for p, gradient in pairs]
            params_grads = {**params_grads, "params": pairs} if isinstance(params_grads, dict) else pairs
        with replaced(self, self._under_sharding(pairs)):
            return super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)

    def _under_sharding(self, pairs: Gradients) -> dict[str, Any]:
        """The attributes that this update needs."""
        if self._use_multi_tensor and any(parameter_name(p.name) != p.name for p, _ in pairs):
            raise ValueError("use_multi_tensor would go on updating the slices of the first step; remove that key")
        own = vars(self)
        if own.get("_apply_decay_param_fun") is own.get("_decays_by_name"):
            return {}
        # Fleet has replaced it by one that knows only its fused buffers, even where it passes the parameters.
        is_fused = not all(self._parameter_table.has_row_for(tensor) for tensor, _ in pairs)
        return {} if is_fused or not fleet.axis("sharding").group else {"_apply_decay_param_fun": self._decays_by_name}

    def _needs_dense(self, parameter: paddle.Tensor) -> bool:
        name = self._parameter_table.name_of(parameter)
        if self._use_multi_tensor:
            raise sparse.refusal(name, "use_multi_tensor cannot take", "remove that key")
        if not getattr(self, "_lazy_mode", False):
            return not self._traits.takes_sparse
        # The user has asked that only the rows in use change, which takes Paddle's sparse op.
        if self._traits.is_decoupled or self._adds_decay(parameter):
            raise sparse.refusal(
                name,
                "only Adam without weight decay updates in lazy_mode",
                "give it a group with `optimizer: {name: Adam, lazy_mode: true}` and `weight_decay: 0`",
            )
        return False

    def _adds_decay(self, parameter: paddle.Tensor) -> bool:
        is_regularized = self.regularization is not None and not self._parameter_table.exempts(parameter)
        return is_regularized or self._has_regularizer(parameter)

    def _has_regularizer(self, parameter: paddle.Tensor) -> bool:
        return getattr(parameter, "regularizer", None) is not None and not self._parameter_table.exempts(parameter)


class Exempting(Guarded):
    """Keeps regularizers away from exempt parameters. That takes no more than any optimizer's way to apply them."""

    def _create_regularization_of_grad(self, param: paddle.Tensor, grad: Any, regularization: Any = None) -> Any:
        if self._parameter_table.exempts(param):
            return grad
        return super()._create_regularization_of_grad(param, grad, regularization)


class ExemptingInOp(Exempting):
    """For a subclass of Momentum that takes no groups."""

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        parameter = (param_and_grad["params"] if isinstance(param_and_grad, dict) else param_and_grad)[0]
        exemption = {"regularizer": _NO_DECAY} if self._parameter_table.exempts(parameter) else {}
        with replaced(parameter, exemption):
            return super()._append_optimize_op(block, param_and_grad)


class ByRow(Exempting):
    """Gives each parameter the rate, the decay and the arguments of its row."""

    # Views are tied to one `__dict__`, so they stay out of it, and a copy of the optimizer makes its own.
    __slots__ = ("_row_states",)
    _row_states: dict[Settings, RowState]

    def __new__(cls, *_: Any, **__: Any) -> Any:
        optimizer = object.__new__(cls)
        optimizer._row_states = {}
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def _state_of(self, tensor: paddle.Tensor) -> RowState:
        table = self._parameter_table
        if (state := self._row_states.get(settings := table.settings_of(tensor))) is None:
            state = self._row_states[settings] = RowState(settings, self)
        # The first test is only a quick form of the second, as this runs for each tensor of an update.
        scheduler, readings = self._learning_rate, state.readings
        last: Any = getattr(scheduler, "last_readings", None)
        is_fresh = last is readings and last.step == scheduler.last_epoch
        if not is_fresh and readings is not (present := table.readings(self)):
            state.move_to(present, self)
        return state

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        table, clip = self._parameter_table, self._grad_clip
        table.readings(self)  # A wrong scheduler is refused before anything changes.
        # Fleet puts a clip of its own in the place of `RowClip`.
        with replaced(self, {"_grad_clip": partial(table.clipped, clip)} if table.clip_groups and clip else {}):
            return super()._apply_optimize(loss, startup_program, table.unfrozen(params_grads), *args, **kwargs)

    def append_regularization_ops(self, parameters_and_grads: Gradients, regularization: Any = None) -> Gradients:
        """Paddle's loop takes longer than the update of a small tensor, so the usual cases go past it."""
        pairs, regularization = parameters_and_grads, plain_regularizer(regularization)
        if self._traits.overrides_regularization or any(getattr(pair[0], "regularizer", None) for pair in pairs):
            return super().append_regularization_ops(pairs, regularization)
        if (
            regularization is None
            and (self._traits.is_decoupled or self._traits.decays_in_op)
            and not self._parameter_table.has_l1
        ):
            return pairs
        return [(parameter, self._regularized(parameter, gradient, regularization)) for parameter, gradient in pairs]

    def _regularized(self, parameter: paddle.Tensor, gradient: Any, optimizers_own: Any) -> Any:
        regularizer = self._state_of(parameter).regularizer(optimizers_own)
        if (
            type(regularizer) is paddle.regularizer.L2Decay
            and gradient is not None
            and parameter.dtype == gradient.dtype
        ):
            return plus_multiple(gradient, regularizer._coeff, parameter)
        return self._create_regularization_of_grad(parameter, gradient, optimizers_own)

    def _create_regularization_of_grad(self, param: paddle.Tensor, grad: Any, regularization: Any = None) -> Any:
        regularizer = self._state_of(param).regularizer(regularization)
        return super()._create_regularization_of_grad(param, grad, regularizer)

    def _create_param_lr(self, param_and_grad: Any) -> Any:
        return self._state_of(param_and_grad[0]).view._create_param_lr(param_and_grad)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        state = self._state_of(parameter := param_and_grad[0])
        if state.settings.is_frozen:
            return None
        if state.settings.is_exempt and getattr(parameter, "regularizer", None) is not None:
            with replaced(parameter, {"regularizer": None}):  # Momentum's op would read it.
                return self._append_optimize_op(block, param_and_grad)
        result = state.view._append_optimize_op(block, param_and_grad)
        state.correct_beta1_power(parameter)
        return result

    def _append_optimize_multi_tensor_op(self, target_block: Any, pairs: Gradients, param_group_idx: int = 0) -> Any:
        """One op for all, so the builder lets no group have arguments of its own."""
        states = [self._state_of(parameter) for parameter, _ in pairs]
        if self._traits.decays_in_op:
            for kind, (parameters, *_) in self._param_dict.items():
                decays = list(map(self._decay_in_op, parameters))
                self._regularization_method_dict[kind][0] = ["l2_decay" if decay else "" for decay in decays]
                self._regularization_coeff_dict[kind][0] = decays
        with replaced(self, states[0].attributes if states else {}):
            result = super()._append_optimize_multi_tensor_op(target_block, pairs, param_group_idx)
        if not self._get_auxiliary_var("found_inf"):
            for state, (parameter, _) in zip(states, pairs):
                state.correct_beta1_power(parameter)
        return result

    def _create_accumulators(self, block: Any, parameters: Iterable[paddle.Tensor]) -> None:
        if not self._parameter_table.has_arguments:
            return super()._create_accumulators(block, parameters)
        for view, own in self._by_view(parameters, lambda parameter: parameter):
            view._create_accumulators(block, own)

    def _finish_update(self, block: Any, parameters_and_grads: Gradients) -> None:
        if not isinstance(self, paddle.optimizer.Adamax):  # It alone reads an argument here.
            return super()._finish_update(block, parameters_and_grads)
        for view, own in self._by_view(parameters_and_grads, lambda pair: pair[0]):
            view._finish_update(block, own)

    def _by_view(self, items: Iterable[Any], parameter_of: Callable[[Any], Any]) -> list[tuple[Any, list[Any]]]:
        batches: dict[RowState, list[Any]] = {}
        for item in items:
            batches.setdefault(self._state_of(parameter_of(item)), []).append(item)
        return [(state.view, batch) for state, batch in batches.items()]

    def _adds_decay(self, parameter: paddle.Tensor) -> bool:
        return self._state_of(parameter).regularizer(
            plain_regularizer(self.regularization)
        ) is not None or self._has_regularizer(parameter)

    def _decay_in_op(self, parameter: paddle.Tensor) -> float:
        state, own = self._state_of(parameter), getattr(parameter, "regularizer", None)
        if own is None or state.settings.is_exempt:
            return state.view._regularization_coeff
        return own._coeff if isinstance(own, paddle.regularizer.L2Decay) else 0.0


class RowRegularizer(paddle.regularizer.L2Decay):
    """SGD's `regularization`. `shard_optimizer` calls that for every parameter, and skips the optimizer's own hooks."""

    def __init__(self, optimizer: ByRow, sections: Any) -> None:
        super().__init__(getattr(sections, "_coeff", 0.0))
        self._optimizer, self._kind = optimizer, type(sections or paddle.regularizer.L2Decay())

    def sections(self) -> Any:
        return self._kind(self._coeff) if self._coeff else None

    def __call__(self, param: paddle.Tensor, grad: paddle.Tensor, block: Any) -> paddle.Tensor:
        regularizer = self._optimizer._state_of(param).regularizer(self.sections())
        return (regularizer or _NO_DECAY)(param, grad, block)


def plain_regularizer(regularizer: Any) -> Any:
    return regularizer.sections() if isinstance(regularizer, RowRegularizer) else regularizer
