"""One parameter's state in LARS."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import paddle

from ...paddle_internals.ops import filled
from ..kernels.arguments import DTYPES, Layout, Settings


@dataclass(frozen=True)
class Group:
    """A parameter group's settings. Without a `grad_clip` of its own, it shares the optimizer's."""

    rate_multiplier: float
    momentum: float
    weight_decay: float
    adapt: bool
    grad_clip: Any = None


class Slot:
    """`velocity` is None until the parameter has had a gradient, or a state was loaded for it."""

    def __init__(self, parameter: paddle.Tensor, group: Group, *, is_plain: bool) -> None:
        self.parameter = parameter
        self.group = group
        self.is_plain = is_plain
        self.velocity: paddle.Tensor | None = None
        self.master: paddle.Tensor | None = None
        self.previous_rate = 0.0
        self.own_decay: tuple[Any, float] = (None, 0.0)  # The last regularizer that was read, and its strength.
        self.kind: tuple[str, Layout] = ("", Layout("", "", False))
        self.row: tuple[int, ...] = ()
        self._checked: tuple[Any, ...] = ()

    def restore(self, velocity: paddle.Tensor | None, master: paddle.Tensor | None, previous_rate: float) -> None:
        self.velocity, self.master, self.previous_rate, self._checked = velocity, master, previous_rate, ()

    def follow(self, gradient: paddle.Tensor, multi_precision: bool) -> None:
        """Bring `kind`, `row` and the state in line with the tensors, which Paddle may have moved or cast."""
        if self._checked != self._fingerprint(gradient, multi_precision):
            self._prepare(gradient, multi_precision)
            self._checked = self._fingerprint(gradient, multi_precision)

    def _fingerprint(self, gradient: paddle.Tensor, multi_precision: bool) -> tuple[Any, ...]:
        # Dtypes and places are slow to compare, and new ones come with new memory.
        parameter, velocity, master = self.parameter, self.velocity, self.master
        return (
            parameter.data_ptr(),
            gradient.data_ptr(),
            0 if velocity is None else velocity.data_ptr(),
            0 if master is None else master.data_ptr(),
            parameter.element_size(),
            gradient.element_size(),
            multi_precision,
        )

    def _prepare(self, gradient: paddle.Tensor, multi_precision: bool) -> None:
        parameter, device = self.parameter, str(self.parameter.place)
        if getattr(parameter, "is_distributed", False) or parameter.is_dist():
            raise self.refusal("is tensor-parallel, and LARS needs the norm of the whole tensor")
        if not parameter.is_contiguous():
            raise self.refusal("is a strided view of another tensor")
        if gradient.shape != parameter.shape or str(gradient.place) != device:
            raise self.refusal("has a gradient of another shape, or on another device")
        dtype, gradient_dtype = self._dtype_of(parameter), self._dtype_of(gradient)
        layout = Layout(dtype, gradient_dtype, multi_precision and dtype in ("float16", "bfloat16"))
        if self.velocity is None:
            self.velocity = filled(parameter, 0, dtype=getattr(paddle, layout.real))
        self.velocity = self._beside_parameter(self.velocity, layout.real)
        if not layout.has_master:
            self.master = None
        else:
            self.master = self._beside_parameter(
                parameter.detach() if self.master is None else self.master, layout.real
            )
        self.kind = (device, layout)
        self.row = (*self._fingerprint(gradient, multi_precision)[:4], math.prod(parameter.shape))

    def _beside_parameter(self, state: paddle.Tensor, dtype: str) -> paddle.Tensor:
        if state.shape != self.parameter.shape:
            raise self.refusal("has changed its shape since the last step")
        if str(state.place) != str(self.parameter.place):
            state = paddle.to_tensor(state, place=self.parameter.place)
        return state if self._dtype_of(state) == dtype else state.astype(dtype)

    def _dtype_of(self, tensor: paddle.Tensor) -> str:
        if (name := str(tensor.dtype).removeprefix("paddle.")) not in DTYPES:
            raise self.refusal(f"has the dtype {name}; LARS takes {', '.join(DTYPES)}")
        return name

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"the parameter {self.parameter.name} {problem}")


Update = tuple[Slot, paddle.Tensor, Settings]
