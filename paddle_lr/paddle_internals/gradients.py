"""Gradients between the backward pass and the update."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse, repeat
from operator import attrgetter
from typing import Any

import paddle
from paddle import _C_ops
from paddle.amp.auto_cast import amp_global_state

from .dtypes import dtype_of
from .ops import alias_of, cast, filled, overwrite, scale_in_place, scaled, sum_of_squares

_WIDE = (paddle.float32, paddle.float64)
# The square of a larger norm overflows float32. After this factor, that of any finite tensor fits.
LARGEST_NORM = 1.8e19
SHRINKING = 2.0**-84


def gradient_of(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Return the gradient, which is `main_grad` under `MixPrecisionLayer`."""
    gradient = parameter._grad_ivar()  # `grad` is several times slower.
    return getattr(parameter, "main_grad", None) if gradient is None else gradient


def gradients_of(parameters: Sequence[paddle.Tensor]) -> list[paddle.Tensor | None]:
    """Return each `gradient_of`, in a third of the time."""
    if any(map(hasattr, parameters, repeat("main_grad"))):
        return list(map(gradient_of, parameters))
    return list(map(paddle.Tensor._grad_ivar, parameters))


def trainable(parameters: Iterable[paddle.Tensor]) -> list[paddle.Tensor]:
    return list(filterfalse(attrgetter("stop_gradient"), parameters))


def inplace_versions(tensors: Iterable[paddle.Tensor]) -> list[int]:
    """The property `inplace_version` takes three times as long."""
    return list(map(paddle.Tensor._inplace_version, tensors))


def is_eager() -> bool:
    """Say whether ops run at once, and no graph is being built or traced."""
    return paddle.in_dynamic_mode() and not paddle.base.dygraph.base.in_to_static_mode()


def has_main_gradient(parameter: paddle.Tensor) -> bool:
    return hasattr(parameter, "main_grad")


def set_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor | None) -> None:
    if has_main_gradient(parameter):
        parameter.main_grad = gradient
        return
    parameter.clear_gradient(False)
    if gradient is not None:
        parameter.grad = gradient
        parameter._unset_fake_empty()  # Or the next backward pass would replace it, and not add to it.


def take_gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    """Return the gradient, and leave the parameter without one. No listener takes that for a clearing."""
    gradient = gradient_of(parameter)
    if gradient is None:
        return None
    if has_main_gradient(parameter):
        parameter.main_grad = None
        return gradient
    taken = alias_of(gradient) if gradient.is_dense() else None  # Clearing empties the tensor itself.
    paddle.Tensor.clear_gradient(parameter, False)
    return taken


def give_gradient(parameter: paddle.Tensor, gradient: paddle.Tensor) -> None:
    """Make this very memory the gradient. Setting `grad` would copy it, and wait for the device."""
    if has_main_gradient(parameter):
        parameter.main_grad = gradient
        return
    if gradient.dtype == parameter.dtype:
        parameter._copy_gradient_from(gradient)
    else:  # That method takes only the parameter's dtype.
        parameter._copy_gradient_from(filled(parameter, 0, shape=[1]))
        parameter._grad_ivar().get_tensor()._share_data_with(gradient.get_tensor())
    parameter._unset_fake_empty()


def gradient_dtype(parameter: paddle.Tensor) -> str:
    """Return the dtype that the gradient has after a backward pass. `amp.decorate(master_grad=True)` widens it."""
    is_widened = has_main_gradient(parameter) or (parameter.element_size() == 2 and amp_global_state().use_master_grad)
    return "float32" if is_widened else dtype_of(parameter)


def zero_gradient(parameter: paddle.Tensor) -> None:
    give_gradient(parameter, filled(parameter, 0, dtype=gradient_dtype(parameter)))


def squared_norm(tensors: Iterable[paddle.Tensor]) -> float:
    """Return the squared norm of all tensors together, with one wait for the device.

    It is finite whenever their float32 elements are.
    """
    tensors = list(tensors)
    total = sum((part.item() for part in squares_of(tensors)), 0.0)
    if total == math.inf:
        total = sum(part.item() for part in squares_of(tensors, are_shrunk=True)) / SHRINKING**2
    return total


def squares_of(tensors: Iterable[paddle.Tensor], are_shrunk: bool = False) -> list[paddle.Tensor]:
    """Return a sum of squares for each dtype, without a wait. If the tensors `are_shrunk`, that is by `SHRINKING`."""
    squares = defaultdict(list)
    for tensor in map(_summable, tensors):
        square = sum_of_squares(scaled(tensor, SHRINKING, False) if are_shrunk else tensor)
        squares[square.dtype].append(square)
    return list(map(_C_ops.add_n, squares.values()))


def _summable(tensor: paddle.Tensor) -> paddle.Tensor:
    if tensor.is_selected_rows():  # It may list a row several times.
        tensor = _C_ops.merge_selected_rows(tensor)._get_tensor_from_selected_rows()
    return tensor if tensor.dtype in _WIDE else tensor.astype("float32")


def widened_on_cpu(pairs: Sequence[tuple[paddle.Tensor, Any]]) -> list[tuple[paddle.Tensor, Any]]:
    """Give 16-bit gradients as float32 where Paddle has few ops for them."""
    return [
        (parameter, gradient.astype("float32") if _is_half_on_cpu(gradient) else gradient)
        for parameter, gradient in pairs
    ]


def _is_half_on_cpu(gradient: paddle.Tensor | None) -> bool:
    return (
        gradient is not None and gradient.is_dense() and gradient.element_size() == 2 and gradient.place.is_cpu_place()
    )


def scale_gradient(gradient: paddle.Tensor, factor: float) -> None:
    """Scale in place. The op takes no sparse gradient, but the tensor of its rows shares their memory."""
    scale_in_place(gradient._get_tensor_from_selected_rows() if gradient.is_selected_rows() else gradient, factor)


def multiply_gradient(gradient: paddle.Tensor, factor: paddle.Tensor) -> None:
    """Scale a dense gradient in place by a number on the device, which is not rounded to 16 bits."""
    if gradient.element_size() > 2:
        _C_ops.multiply_(gradient, cast(factor, dtype_of(gradient)))
    else:
        overwrite(gradient, (gradient.astype("float32") * cast(factor, "float32")).astype(gradient.dtype))


@contextmanager
def outside_auto_cast() -> Iterator[None]:
    """Turn `auto_cast` off only if it is on: entering `auto_cast(enable=False)` takes as long as a small update."""
    if paddle.base.framework._dygraph_tracer()._amp_level == paddle.base.core.AmpLevel.O0:
        yield
    else:
        with paddle.amp.auto_cast(enable=False):
            yield
