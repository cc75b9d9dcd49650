"""Which class stands for an optimizer of Paddle's, or of a user's, and what such an optimizer applies."""

from __future__ import annotations

from functools import cache
from typing import Any

import paddle
import paddle.distributed as dist

from ..paddle_internals.optimizers import WholeStepOptimizer, coefficient_of, rate_for
from .hooks import ByRow, Exempting, ExemptingInOp, Guarded, RowRegularizer, plain_regularizer
from .in_optimizer import Averaging
from .masters import MasterWeights
from .settings.table import Settings, Table, Values
from .split_lamb import SplitLamb
from .traits import PADDLES, traits_of

# An optimizer with one of these arguments exempts by itself. The first is asked about a name, the second a tensor.
EXEMPTION_ARGUMENTS = ("apply_decay_param_fun", "exclude_from_weight_decay_fn")
_HOOKS = (
    *("_apply_optimize", "_append_optimize_op", "_create_accumulators", "_finish_update", "_create_param_lr"),
    *("_create_regularization_of_grad", "_global_learning_rate"),
)


def class_for(cls: type, *, reads_rows: bool = False, has_ema: bool = False) -> type:
    """A subclass of the same name, with the hooks that `cls` needs. Ours need none but for an average."""
    traits = traits_of(cls)
    reading = ByRow if traits.takes_groups else ExemptingInOp if traits.decays_in_op else Exempting
    mixins: list[type] = [Averaging] if has_ema else []
    if not issubclass(cls, WholeStepOptimizer):
        mixins += [MasterWeights, reading if reads_rows else Guarded]
    if (
        dist.get_world_size() > 1
        and getattr(cls, "_append_optimize_op", None) is paddle.optimizer.Lamb._append_optimize_op
    ):
        mixins.insert(has_ema, SplitLamb)
    return _with_mixins(cls, *mixins) if mixins else cls


@cache
def _with_mixins(cls: type, *mixins: type) -> type:
    # Paddle chooses code paths by the name of the class, and checkpoints store it.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls)(cls.__name__, (*mixins, cls), {**names, "_traits": traits_of(cls), "_plain_class": cls})


def attach(optimizer: Any, table: Table, given_decay: float) -> None:
    """`given_decay` is all that tells the decay of an optimizer that applies it in a way of its own."""
    optimizer._parameter_table, optimizer._given_decay = table, given_decay
    optimizer._decays_by_name = vars(optimizer).get("_apply_decay_param_fun")
    is_sgd = isinstance(optimizer, ByRow) and isinstance(optimizer, paddle.optimizer.SGD)
    if is_sgd and (optimizer.regularization or any(settings.decay for settings in table.settings)):
        optimizer.regularization = RowRegularizer(optimizer, optimizer.regularization)


def set_master_weights(optimizer: Any, are_kept: bool) -> None:
    """RMSProp and others have no argument for it. `paddle.amp.decorate` would also cast the model."""
    optimizer._makes_masters = hasattr(optimizer, "_multi_precision")
    optimizer._multi_precision = are_kept


def missing_hook(cls: type, arguments: dict[str, Any]) -> str | None:
    """What keeps `cls` from reading rows, found by one update of a tensor of our own."""
    if absent := [name for name in _HOOKS if not hasattr(cls, name)]:
        return f"it has no method {absent[0]}"
    if not hasattr(cls, "takes_groups"):  # Then the update is its base's, and a user's constructor need not run twice.
        cls, arguments = next(own for own in cls.__mro__ if own in PADDLES), {}
    updated = []

    class Probe(cls):
        def _create_param_lr(self, param_and_grad: Any) -> paddle.Tensor:
            return paddle.zeros([], "float32")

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
    attributes = (*traits.arguments.values(), *filter(None, [traits.decay_attribute]))
    if absent := [name for name in attributes if name not in vars(probe)]:
        return f"it has no attribute {absent[0]}"
    if not updated or isinstance(updated[0], dict):
        return "its step does not call _append_optimize_op with a parameter and its gradient"
    return "it does not take its learning rate from _create_param_lr" if (weight.numpy() != 1).any() else None


def rate_and_decay(optimizer: Any, parameter: paddle.Tensor, values: Values) -> tuple[float, float]:
    """What the next update applies to `parameter`, whose row has these `values`."""
    rate = rate_for(parameter, values.rate) if traits_of(type(optimizer)).follows_schedule else values.rate
    if ratio := getattr(optimizer, "_lr_ratio", None):
        rate *= ratio(parameter)
    return rate, _decay(optimizer, parameter, values.decay)


def _decay(optimizer: Any, parameter: paddle.Tensor, of_row: float | None) -> float:
    traits, own = traits_of(type(optimizer)), getattr(parameter, "regularizer", None)
    decays, excludes = (vars(optimizer).get(f"_{name}") for name in EXEMPTION_ARGUMENTS)
    is_exempt = optimizer._parameter_table.exempts(parameter)
    if is_exempt or (decays and not decays(parameter.name)) or (excludes and excludes(parameter)):
        return 0.0
    if traits.decay_attribute:
        return float(getattr(optimizer, traits.decay_attribute)) if of_row is None else of_row
    if own is not None or of_row is not None:
        return coefficient_of(own) if own is not None else of_row or 0.0
    if (regularizer := section_regularizer(optimizer)) is not None:
        return coefficient_of(regularizer)
    return optimizer._regularization_coeff if traits.decays_in_op else optimizer._given_decay


def decay_remarks(optimizer: Any, parameter: paddle.Tensor, settings: Settings) -> list[str]:
    """What one number for the decay does not say."""
    own = getattr(parameter, "regularizer", None)
    if settings.is_exempt:
        return []
    if own is not None and traits_of(type(optimizer)).is_decoupled:
        return [f"regularizer {coefficient_of(own):.4g}"]
    if own is None and settings.decay:
        return ["L1"] if settings.decay.is_l1 else []
    return ["L1"] if isinstance(own or section_regularizer(optimizer), paddle.regularizer.L1Decay) else []


def section_regularizer(optimizer: Any) -> Any:
    return plain_regularizer(getattr(optimizer, "regularization", None))
