"""What optimizers and scalers know, and do not tell."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import paddle

from .wrappers import optimizer_wrappers

Gradients = list[tuple[paddle.Tensor, paddle.Tensor]]
# The base of a class that is mixed into optimizers.
Mixin: Any = paddle.optimizer.Optimizer if TYPE_CHECKING else object


def scheduler_of(optimizer: Any) -> Any:
    """The scheduler that an optimizer, or fleet's wrapper of one, follows; else None."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


def innermost(optimizer: Any) -> Any:
    """The optimizer inside all wrappers. Those pass reads on to it, if anything, but keep writes."""
    *_, inner = optimizer_wrappers(optimizer)
    return inner


@contextmanager
def on_trial(optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Make the optimizer follow `scheduler`, and give it back its attributes afterwards. Tensors are not copied."""
    before = dict(vars(optimizer))
    vars(optimizer).update(
        {name: copy.copy(value) for name, value in before.items() if isinstance(value, (dict, list))}
    )
    optimizer._learning_rate, optimizer._learning_rate_map, optimizer._is_on_trial = scheduler, {}, True
    try:
        # State that is made meanwhile would use up the names under which Paddle saves the real state.
        with paddle.utils.unique_name.guard():
            yield
    finally:
        vars(optimizer).clear()
        vars(optimizer).update(before)


@contextmanager
def replaced(holder: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """For a while, and for this one object."""
    own = vars(holder)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def without_clip(optimizer: Any) -> AbstractContextManager[None]:
    return replaced(optimizer, {"_grad_clip": None})


def global_norm_limit(optimizer: Any) -> float | None:
    """Of its `ClipGradByGlobalNorm`, if it has one."""
    return optimizer._grad_clip.clip_norm if isinstance(optimizer._grad_clip, paddle.nn.ClipGradByGlobalNorm) else None


def has_clip(optimizer: Any) -> bool:
    return optimizer._grad_clip is not None


def has_fleets_global_clip(optimizer: Any) -> bool:
    """Fleet puts a clip of its own around the optimizer's."""
    return isinstance(getattr(optimizer._grad_clip, "_clip", None), paddle.nn.ClipGradByGlobalNorm)


def has_stepped(optimizer: Any) -> bool:
    """Of one of Paddle's, which makes the tensor of its rate for the first update."""
    return bool(optimizer._learning_rate_map)


def has_amsgrad(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_amsgrad", False))


def has_ema(optimizer: Any) -> bool:
    return vars(optimizer).get("_average") is not None


def is_plain_adamw(optimizer: Any) -> bool:
    """Whether its state is just AdamW's two moments and their powers."""
    return isinstance(optimizer, paddle.optimizer.AdamW) and not (has_amsgrad(optimizer) or has_ema(optimizer))


def prepared_with(model: paddle.Model) -> tuple[Any, Any]:
    """The optimizer and the scaler of a `paddle.Model`."""
    return model._optimizer, getattr(model, "_scaler", None)


def coefficient_of(regularizer: Any) -> float:
    """`L1Decay` and `L2Decay` have no accessor. A user's regularizer may have no coefficient."""
    return float(getattr(regularizer, "_coeff", math.nan))


def rate_attribute_of(parameter: paddle.Tensor) -> float | paddle.Tensor:
    """What `ParamAttr` left. To Paddle, a number there multiplies the rate, and a tensor is the rate itself."""
    attributes = getattr(parameter, "optimize_attr", None)
    return attributes.get("learning_rate", 1.0) if attributes else 1.0


def rate_for(parameter: paddle.Tensor, rate: float) -> float:
    own = rate_attribute_of(parameter)
    return own.item() if isinstance(own, paddle.Tensor) else rate * float(own)


def hold_momentum(optimizer: Any) -> None:
    """Undo any write to `_momentum` before each update. PaddleYOLO's trainer makes one, whatever the config says."""
    if (momentum := vars(optimizer).get("_momentum")) is not None:
        update = optimizer._apply_optimize

        def update_with_own_momentum(*args: Any, **kwargs: Any) -> Any:
            optimizer._momentum = momentum
            return update(*args, **kwargs)

        optimizer._apply_optimize = update_with_own_momentum


def before_first_update(optimizer: Any, call: Callable[[], None]) -> None:
    """Have `call` run before the optimizer's first update, which it may refuse by raising."""
    update, pending = optimizer._apply_optimize, [call]

    def checked_update(*args: Any, **kwargs: Any) -> Any:
        if pending:
            call()
            pending.clear()
        return update(*args, **kwargs)

    optimizer._apply_optimize = checked_update


class WholeStepOptimizer(paddle.optimizer.Optimizer):
    """An optimizer that sees all gradients at once. Paddle's hooks for subclasses see one at a time.

    Fleet and `paddle.amp.decorate` replace `_grad_clip` and `_multi_precision` later, so both are read at each step.
    """

    def __init__(
        self, learning_rate: Any, parameters: list[paddle.Tensor], grad_clip: Any, multi_precision: bool, name: Any
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip=grad_clip, name=name)
        self._multi_precision = multi_precision

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        raise NotImplementedError

    def _staged(self, state: dict[paddle.Tensor, dict[str, Any]]) -> Callable[[], None]:
        """See `named_state.staged`."""
        raise NotImplementedError

    @paddle.no_grad()
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Gradients, param_group_idx: int = 0
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(f"{type(self).__name__} works in dynamic graphs only; remove paddle.enable_static()")
        # GradScaler leaves a tensor here, and reads back whether the update was skipped.
        if (found_inf := self._get_auxiliary_var("found_inf")) is not None:
            self._set_auxiliary_var("found_inf", skips := bool(found_inf))
            if skips:
                return
        # Paddle 2.6's sharding also passes parameters without a gradient.
        self._update([pair for pair in params_grads if pair[1] is not None], self._grad_clip, self._multi_precision)
