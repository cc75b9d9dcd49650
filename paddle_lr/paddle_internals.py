"""Every use of Paddle's private API, each with its reason."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle
from paddle import _C_ops

# Our loader wraps the collate function, and `paddle.io` does not export its default one.
from paddle.io.dataloader.collate import default_collate_fn as default_collate_fn

Gradients = list[tuple[paddle.Tensor, paddle.Tensor]]


def override_regularizers(
    optimizer: paddle.optimizer.Optimizer, parameters: Sequence[paddle.Tensor], regularizer: Any
) -> None:
    """Give `parameters` this regularizer during this optimizer's updates, and only then.

    Paddle's public ways both go wrong: parameter groups are clipped one by one, and a regularizer left on a parameter
    reaches every other optimizer of the model. `_apply_optimize` is where `step`, `minimize` and fleet all arrive.
    """
    optimizer._apply_optimize = partial(_apply_with_regularizer, optimizer, parameters, regularizer)


def _apply_with_regularizer(
    optimizer: Any, parameters: Sequence[paddle.Tensor], regularizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    originals = [parameter.regularizer for parameter in parameters]
    for parameter in parameters:
        parameter.regularizer = regularizer
    try:
        return type(optimizer)._apply_optimize(optimizer, *args, **kwargs)
    finally:
        for parameter, original in zip(parameters, originals):
            parameter.regularizer = original


def keep_master_weights(optimizer: paddle.optimizer.Optimizer) -> bool:
    """Turn master weights on, and say whether the optimizer has them.

    RMSProp and others have no argument for it. `paddle.amp.decorate` sets this attribute, but also casts the model.
    """
    if hasattr(optimizer, "_multi_precision"):
        optimizer._multi_precision = True
    return hasattr(optimizer, "_multi_precision")


def l2_coefficient(regularizer: paddle.regularizer.L2Decay) -> float:
    """The class has no accessor."""
    return regularizer._coeff


class WholeStepOptimizer(paddle.optimizer.Optimizer):
    """An optimizer that sees all gradients at once. Paddle's hooks for subclasses see one at a time.

    Fleet and `paddle.amp.decorate` replace `_grad_clip` and `_multi_precision` later, so both are read at each step.
    """

    def __init__(
        self, learning_rate: Any, parameters: list[paddle.Tensor], grad_clip: Any, multi_precision: bool, name: Any
    ) -> None:
        super().__init__(learning_rate, parameters, grad_clip=grad_clip, name=name)
        self._multi_precision = multi_precision

    @property
    def _scheduler(self) -> paddle.optimizer.lr.LRScheduler | None:
        return None if isinstance(self._learning_rate, float) else self._learning_rate

    def _update(self, gradients: Gradients, grad_clip: Any, multi_precision: bool) -> None:
        raise NotImplementedError

    @paddle.no_grad()
    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Gradients, param_group_idx: int = 0
    ) -> None:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(f"{type(self).__name__} works in dynamic graphs only")
        # GradScaler leaves a tensor here, and reads back whether the update was skipped.
        if (found_inf := self._get_auxiliary_var("found_inf")) is not None:
            self._set_auxiliary_var("found_inf", skips := bool(found_inf))
            if skips:
                return
        self._update(params_grads, self._grad_clip, self._multi_precision)


def filled(like: paddle.Tensor, value: float, *, shape: Any = None, dtype: Any = None) -> paddle.Tensor:
    """`paddle.full` and `full_like` use the current device, and not the tensor's."""
    return _C_ops.full(shape or like.shape, float(value), like.dtype if dtype is None else dtype, like.place)


# `linalg.norm`, `p_norm` and `dot` are several percent off on tens of millions of float32 elements.
sum_of_squares = _C_ops.squared_l2_norm


def scale_in_place(tensor: paddle.Tensor, factor: float) -> None:
    """`Tensor.scale_` takes longer to check its arguments than a small tensor takes to scale."""
    _C_ops.scale_(tensor, factor, 0.0, True)


def subtract_multiple(tensor: paddle.Tensor, factor: paddle.Tensor, other: paddle.Tensor) -> None:
    """`tensor -= factor * other`. Only SGD's op does it in one pass, with no temporary and `factor` on the device."""
    _C_ops.sgd_(tensor, factor, other, None, False)


def overwrite(tensor: paddle.Tensor, source: paddle.Tensor) -> None:
    """`set_value` goes through the host."""
    _C_ops.assign_out_(source, tensor)


def rows_of(tensor: paddle.Tensor, first: int, stop: int) -> paddle.Tensor:
    """A view. Whether `tensor[first:stop]` is one depends on a flag."""
    return tensor._slice(first, stop)
