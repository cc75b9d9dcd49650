"""How Paddle's optimizers read the table: mixins for the hooks that Paddle offers to subclasses.

Paddle's public ways all go wrong. Its parameter groups are clipped one by one and take no scheduler, and what is left
on a parameter reaches every other optimizer of the model. Wrappers such as `shard_optimizer` skip `_apply_optimize`,
so whatever can be done for one parameter is done in a hook for one parameter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from ..config.settings import Scheduled
from ..paddle_internals.ops import dense, filled, scale_in_place
from ..paddle_internals.optimizers import Gradients, own_rate_of, scheduler_of
from ..schedules.section_scheduler import setting_curves
from . import sparse
from .table import Settings, Table
from .traits import Traits

_Base: Any = paddle.optimizer.Optimizer if TYPE_CHECKING else object
_NO_DECAY = paddle.regularizer.L2Decay(0.0)


def _call_with(holder: Any, attributes: Mapping[str, Any], function: Callable[..., Any], *args: Any) -> Any:
    """Paddle's ops take their settings from attributes, so `holder` has these for the length of one call."""
    if not attributes:
        return function(*args)
    own = holder.__dict__
    before = {name: own.get(name) for name in attributes}
    own.update(attributes)
    try:
        return function(*args)
    finally:
        own.update(before)


class SparseGuard(_Base):
    """Makes a sparse gradient dense for an op that needs that. A refusal comes before any weight changes."""

    _parameter_table: Table
    _traits: Traits

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = params_grads["params"] if isinstance(params_grads, dict) else params_grads
        if paddle.in_dynamic_mode() and (found := sparse.sparse_parameters(pairs)):
            sparse.check_clip(self._grad_clip, pairs, self._parameter_table)
            chosen = {id(parameter) for parameter in found if self._needs_dense(parameter)}
            pairs = [(p, dense(gradient, p) if id(p) in chosen else gradient) for p, gradient in pairs]
            params_grads = {**params_grads, "params": pairs} if isinstance(params_grads, dict) else pairs
        return super()._apply_optimize(loss, startup_program, params_grads, *args, **kwargs)

    def _needs_dense(self, parameter: paddle.Tensor) -> bool:
        if not getattr(self, "_lazy_mode", False):
            return not self._traits.takes_sparse
        # The user has asked that only the rows in use change, which takes Paddle's sparse op.
        if self._traits.is_decoupled or self._use_multi_tensor or self._adds_decay(parameter):
            raise sparse.refusal(
                self._parameter_table.name_of(parameter),
                "only Adam without weight decay and without use_multi_tensor updates in lazy_mode",
                "give it a group with `optimizer: {name: Adam, lazy_mode: true}` and `weight_decay: 0`",
            )
        return False

    def _adds_decay(self, parameter: paddle.Tensor) -> bool:
        return getattr(parameter, "regularizer", None) is not None and not self._parameter_table.exempts(parameter)


class Exempting(SparseGuard):
    """Keeps regularizers away from exempt parameters. That takes no more than any optimizer's way to apply them."""

    def _create_regularization_of_grad(self, param: paddle.Tensor, grad: Any, regularization: Any = None) -> Any:
        if regularization is None and getattr(param, "regularizer", None) is None:
            return grad
        if self._parameter_table.exempts(param):
            return grad
        return super()._create_regularization_of_grad(param, grad, regularization)


class ExemptingInOp(Exempting):
    """For a subclass of Momentum that takes no groups."""

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        parameter = (param_and_grad["params"] if isinstance(param_and_grad, dict) else param_and_grad)[0]
        exemption = {"regularizer": _NO_DECAY} if self._parameter_table.exempts(parameter) else {}
        return _call_with(parameter, exemption, super()._append_optimize_op, block, param_and_grad)


class _Prepared(NamedTuple):
    """A row's values in the forms that Paddle takes. `rates` has a tensor for each multiplier of the rate."""

    rate: float
    rates: dict[float, paddle.Tensor]
    attributes: Mapping[str, Any]
    added_decay: Any
    beta1_change: float


class ByRow(Exempting):
    """Gives each parameter the rate, the decay and the arguments of its row.

    The section's regularizer is in `_section_regularizer`, as Paddle would add one in `regularization` to every row.
    """

    _section_regularizer: Any = None
    _cache: tuple[Any, dict[Settings, _Prepared]] = (None, {})

    def _prepared(self, settings: Settings) -> _Prepared:
        readings = self._parameter_table.readings(self)
        if self._cache[0] is not readings:
            self._cache = (readings, {})
        if (prepared := self._cache[1].get(settings)) is None:
            prepared = self._cache[1][settings] = self._prepare(settings)
        return prepared

    def _prepare(self, settings: Settings) -> _Prepared:
        table, traits = self._parameter_table, self._traits
        if table.timing is not None and not paddle.in_dynamic_mode():
            raise RuntimeError("groups and scheduled settings work in dynamic graphs only")
        rate, decay, arguments = table.values(settings, self)
        attributes: dict[str, Any] = {traits.arguments[key]: value for key, value in arguments.items()}
        if "batch_num" in arguments:
            attributes["_n_tensor"] = None  # ASGD makes it again.
        regularizer, is_l1 = self._section_regularizer, bool(settings.decay and settings.decay.is_l1)
        if decay is not None:
            regularizer = None
            if traits.decay_attribute:
                attributes[traits.decay_attribute] = decay
            elif decay and (is_l1 or not traits.decays_in_op):
                regularizer = (paddle.regularizer.L1Decay if is_l1 else paddle.regularizer.L2Decay)(decay)
            if traits.decays_in_op:
                in_op = 0.0 if is_l1 else decay
                attributes |= {"_regularization_method": "l2_decay" if in_op else "", "_regularization_coeff": in_op}
        return _Prepared(rate, {}, attributes, regularizer, self._beta1_change(settings, arguments))

    def _beta1_change(self, settings: Settings, arguments: Mapping[str, float]) -> float:
        """The op takes this update's `beta1` for the next one's too, which would bias the mean gradient."""
        beta1 = settings.arguments.get("beta1")
        if not (self._traits.keeps_beta1_power and isinstance(beta1, Scheduled) and arguments["beta1"]):
            return 1.0
        scheduler = scheduler_of(self)
        return setting_curves(scheduler)[beta1.name].at(scheduler.last_epoch + 1) / arguments["beta1"]

    def _apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any, *args: Any, **kwargs: Any) -> Any:
        table, clip = self._parameter_table, self._grad_clip
        table.readings(self)  # A wrong scheduler is refused before anything changes.
        # Fleet puts a clip of its own in the place of `RowClip`.
        by_group = {"_grad_clip": partial(table.clipped, clip)} if table.clips_per_group and clip else {}
        update = partial(super()._apply_optimize, **kwargs)
        return _call_with(self, by_group, update, loss, startup_program, table.unfrozen(params_grads), *args)

    def _create_param_lr(self, param_and_grad: Any) -> Any:
        table, multiplier = self._parameter_table, own_rate_of(param_and_grad[0])
        if table.timing is None or isinstance(multiplier, paddle.Tensor):
            return super()._create_param_lr(param_and_grad)
        prepared = self._prepared(table.settings_of(param_and_grad[0]))
        if (tensor := prepared.rates.get(multiplier)) is None:
            tensor = prepared.rates[multiplier] = filled(self._global_learning_rate(), prepared.rate * multiplier)
        return tensor

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        parameter = param_and_grad[0]
        settings = self._parameter_table.settings_of(parameter)
        if settings.is_frozen:
            return None
        prepared, update = self._prepared(settings), super()._append_optimize_op
        if prepared.added_decay is not None:
            param_and_grad = self._with_decay(param_and_grad, prepared.added_decay)
        if settings.is_exempt and getattr(parameter, "regularizer", None) is not None:
            update = partial(_call_with, parameter, {"regularizer": None}, update)  # Momentum's op would read it.
        result = _call_with(self, prepared.attributes, update, block, param_and_grad)
        if prepared.beta1_change != 1:
            self._change_beta1_power(parameter, prepared.beta1_change)
        return result

    def _append_optimize_multi_tensor_op(self, target_block: Any, pairs: Gradients, param_group_idx: int = 0) -> Any:
        """One op for all, so the builder lets no group have arguments of its own."""
        table = self._parameter_table
        rows = [self._prepared(table.settings_of(parameter)) for parameter, _ in pairs]
        if self._traits.decays_in_op:
            for kind, (parameters, *_) in self._param_dict.items():
                decays = list(map(self._decay_in_op, parameters))
                self._regularization_method_dict[kind][0] = ["l2_decay" if decay else "" for decay in decays]
                self._regularization_coeff_dict[kind][0] = decays
        decayed = [self._with_decay(pair, row.added_decay) for pair, row in zip(pairs, rows)]
        update = super()._append_optimize_multi_tensor_op
        result = _call_with(self, rows[0].attributes if rows else {}, update, target_block, decayed, param_group_idx)
        if not self._get_auxiliary_var("found_inf"):
            for (parameter, _), row in zip(pairs, rows):
                if row.beta1_change != 1:
                    self._change_beta1_power(parameter, row.beta1_change)
        return result

    def _create_accumulators(self, block: Any, parameters: Iterable[paddle.Tensor]) -> None:
        self._for_each_argument_set(super()._create_accumulators, block, parameters, lambda parameter: parameter)

    def _finish_update(self, block: Any, parameters_and_grads: Gradients) -> None:
        if isinstance(self, paddle.optimizer.Adamax):  # It alone reads an argument here.
            self._for_each_argument_set(super()._finish_update, block, parameters_and_grads, lambda pair: pair[0])
        else:
            super()._finish_update(block, parameters_and_grads)

    def _for_each_argument_set(
        self, hook: Callable[..., None], block: Any, items: Iterable[Any], parameter_of: Callable[[Any], Any]
    ) -> None:
        table = self._parameter_table
        if not any(settings.arguments for settings in table.settings):
            return hook(block, items)
        batches: dict[Settings, list[Any]] = {}
        for item in items:
            batches.setdefault(table.settings_of(parameter_of(item)), []).append(item)
        for settings, batch in batches.items():
            _call_with(self, self._prepared(settings).attributes, hook, block, batch)

    def _adds_decay(self, parameter: paddle.Tensor) -> bool:
        prepared = self._prepared(self._parameter_table.settings_of(parameter))
        return prepared.added_decay is not None or super()._adds_decay(parameter)

    def _with_decay(self, pair: Any, regularizer: Any) -> Any:
        """A parameter's own regularizer takes the place of the row's, and Paddle has already applied it."""
        parameter, gradient = pair
        if regularizer is None or getattr(parameter, "regularizer", None) is not None:
            return pair
        return parameter, paddle.optimizer.Optimizer._create_regularization_of_grad(
            self, parameter, gradient, regularizer
        )

    def _decay_in_op(self, parameter: paddle.Tensor) -> float:
        settings, own = self._parameter_table.settings_of(parameter), getattr(parameter, "regularizer", None)
        if own is None or settings.is_exempt:
            return self._prepared(settings).attributes.get("_regularization_coeff", self._regularization_coeff)
        return own._coeff if isinstance(own, paddle.regularizer.L2Decay) else 0.0

    def _change_beta1_power(self, parameter: paddle.Tensor, factor: float) -> None:
        scale_in_place(self._get_accumulator_master(self._beta1_pow_acc_str, parameter), factor)


class RowClip(paddle.nn.ClipGradByGlobalNorm):
    """Knows the frozen parameters and the groups by itself, for a wrapper that skips `_apply_optimize`."""

    def __init__(self, clip_norm: float, table: Table) -> None:
        super().__init__(clip_norm)
        self._table = table

    def __call__(self, params_grads: Gradients) -> Gradients:
        return self._table.clipped(super().__call__, params_grads)
