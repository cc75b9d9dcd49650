"""What optimizers and scalers know, and do not tell."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import paddle

from .accumulators import with_state_for
from .wrappers import INNER_OPTIMIZER_NAMES, optimizer_wrappers

Pair = tuple[paddle.Tensor, paddle.Tensor]
Gradients = Sequence[Pair]
# The base of a class that is mixed into optimizers.
Mixin: Any = paddle.optimizer.Optimizer if TYPE_CHECKING else object


def scheduler_of(optimizer: Any) -> Any:
    """Return the scheduler that an optimizer, or fleet's wrapper of one, follows; else None."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside all wrappers. Those pass reads on to it, if anything, but keep writes."""
    if getattr(optimizer, "__dict__", {}).keys().isdisjoint(INNER_OPTIMIZER_NAMES):  # An update asks this often.
        return optimizer
    *_, inner = optimizer_wrappers(optimizer)
    return inner


@contextmanager
def on_trial(optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Make the optimizer follow `scheduler`, and give it back its attributes afterwards. Tensors are not copied."""
    before = dict(vars(optimizer))
    for name, value in before.items():
        if isinstance(value, (dict, list)):
            vars(optimizer)[name] = copy.copy(value)
    optimizer._learning_rate = scheduler
    optimizer._learning_rate_map = {}
    vars(optimizer).pop("update_history", None)
    vars(optimizer).update(vars(with_state_for(optimizer, [])))
    try:
        # State that is made meanwhile would use up the names under which Paddle saves the real state.
        with paddle.utils.unique_name.guard():
            yield
    finally:
        vars(optimizer).clear()
        vars(optimizer).update(before)


@contextmanager
def replaced(holder: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes of one object, and restore them on exit."""
    current = vars(holder)
    before = {name: current[name] for name in attributes if name in current}
    current.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            current.pop(name, None)
        current.update(before)


def clip_of(optimizer: Any) -> Any:
    return optimizer._grad_clip


def global_norm_limit(optimizer: Any) -> float | None:
    """Return the limit of its `ClipGradByGlobalNorm`, if it has one."""
    clip = optimizer._grad_clip
    return clip.clip_norm if isinstance(clip, paddle.nn.ClipGradByGlobalNorm) else None


def is_fleets_global_clip(clip: Any) -> bool:
    """Say whether this is the clip that fleet puts around an optimizer's `ClipGradByGlobalNorm`."""
    return isinstance(getattr(clip, "_clip", None), paddle.nn.ClipGradByGlobalNorm)


def take_overflow(optimizer: Any) -> bool:
    """Say whether a `GradScaler` has reported an overflow. It leaves a tensor, and reads back our answer."""
    found_inf = optimizer._get_auxiliary_var("found_inf")
    if found_inf is None:
        return False
    has_overflowed = bool(found_inf)
    optimizer._set_auxiliary_var("found_inf", has_overflowed)
    return has_overflowed


def copy_rate(source: Any, target: Any) -> None:
    """Give `target` the learning rate or the scheduler of `source`."""
    target._learning_rate = source._learning_rate


def keeps_masters(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_multi_precision", False))


def knows_masters(optimizer: Any) -> bool:
    """Say whether its class makes master weights, and keeps its state under their names. RMSProp's does not."""
    return hasattr(optimizer, "_multi_precision")


def keep_masters(optimizer: Any, are_kept: bool) -> None:
    """Turn master weights on or off. `paddle.amp.decorate` would also cast the model."""
    optimizer._multi_precision = are_kept


def masters_of(optimizer: Any) -> dict[str, paddle.Tensor]:
    """Return the master weights by generated name. Sharding makes some even for an optimizer that uses none."""
    return optimizer._master_weights if optimizer._multi_precision else {}


def state_of_master(optimizer: Any, master: paddle.Tensor) -> AbstractContextManager[None]:
    """Make an op find the state under the name of `master`, although its parameter is float32 for the moment."""
    find_state = optimizer._get_accumulator_master
    return replaced(optimizer, {"_get_accumulator_master": lambda slot, _: find_state(slot, master)})


def run_paddles_update(optimizer: Any, plain_class: Any, gradients: Gradients, clip: Any, uses_masters: bool) -> None:
    """Run the update of `plain_class`, with this clip. Without master weights, Paddle's code is faster."""
    with replaced(optimizer, {"_grad_clip": clip, "_multi_precision": uses_masters}):
        plain_class._apply_optimize(optimizer, loss=None, startup_program=None, params_grads=gradients)


def regularized(optimizer: Any, parameter: paddle.Tensor, gradient: paddle.Tensor) -> paddle.Tensor:
    """Return the gradient with the parameter's own regularizer added."""
    return optimizer._create_regularization_of_grad(parameter, gradient)


@cache
def momentum_rescales_on_cpu() -> bool:
    """Say whether Momentum's op for the CPU obeys `rescale_grad`. Up to Paddle 3.3, it does not."""
    weight, one, velocity = (paddle.to_tensor([value], "float32", paddle.CPUPlace()) for value in (0, 1, 0))
    paddle._C_ops.momentum_(weight, one, velocity, one, None, 0.0, False, "", 0.0, False, 0.5)
    return weight.item() == -0.5


def option_of(optimizer: Any, argument: str) -> Any:
    """Return what one of Paddle's optimizers keeps of a constructor's argument, or None if it takes no such one."""
    return vars(optimizer).get(f"_{argument}")


def with_option(optimizer: Any, argument: str, value: Any) -> AbstractContextManager[None]:
    return replaced(optimizer, {f"_{argument}": value})


def has_stepped(optimizer: Any) -> bool:
    """Say whether one of Paddle's optimizers has made an update. It makes the tensor of its rate for the first one."""
    return bool(optimizer._learning_rate_map)


def has_amsgrad(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_amsgrad", False))


def prepared_with(model: paddle.Model) -> tuple[Any, Any]:
    """Return the optimizer and the scaler of a `paddle.Model`."""
    return model._optimizer, getattr(model, "_scaler", None)


def coefficient_of(regularizer: Any) -> float:
    """Return the coefficient, for which `L1Decay` and `L2Decay` have no accessor. It is NaN if a user's has none."""
    return float(getattr(regularizer, "_coeff", math.nan))


def coefficients_of(regularizers: Iterable[Any]) -> list[float | None]:
    return list(map(getattr, regularizers, repeat("_coeff"), repeat(None)))


def rate_attribute_of(parameter: paddle.Tensor) -> float | paddle.Tensor:
    """Return what `ParamAttr` left. To Paddle, a number there multiplies the rate, and a tensor is the rate itself."""
    attributes = getattr(parameter, "optimize_attr", None)
    return attributes.get("learning_rate", 1.0) if attributes else 1.0


def rate_attributes_of(parameters: Sequence[paddle.Tensor]) -> list[Any]:
    """Return each `rate_attribute_of`, usually in a fifth of the time."""
    try:
        return [parameter.optimize_attr["learning_rate"] for parameter in parameters]
    except (AttributeError, KeyError, TypeError):
        return list(map(rate_attribute_of, parameters))


def rate_for(parameter: paddle.Tensor, rate: float) -> float:
    attribute = rate_attribute_of(parameter)
    return attribute.item() if isinstance(attribute, paddle.Tensor) else rate * float(attribute)


def snapshot_momentum(optimizer: Any) -> Callable[[], None]:
    """Return a function that undoes any write to `_momentum`. PaddleYOLO's trainer makes them, whatever the config."""
    saved = {name: value for name, value in vars(optimizer).items() if name == "_momentum"}
    return partial(vars(optimizer).update, saved)


def around_updates(optimizer: Any, call: Callable[[Callable[[Gradients], Any], Gradients], None]) -> None:
    """Give `call` the function that makes an update, and its gradients. A scaler has unscaled them by then."""
    apply = optimizer._apply_optimize

    def passed_on(loss: Any, startup_program: Any, params_grads: Any, **options: Any) -> list[Any]:
        call(partial(apply, loss, startup_program, **options), params_grads)
        return []

    optimizer._apply_optimize = passed_on


@contextmanager
def reported_overflow(optimizer: Any) -> Iterator[None]:
    """Make the optimizer skip its update. Afterwards the scaler reads back what it has reported itself."""
    found_inf = optimizer._get_auxiliary_var("found_inf")
    optimizer._set_auxiliary_var("found_inf", True)
    try:
        yield
    finally:
        optimizer._set_auxiliary_var("found_inf", found_inf)
