"""One parameter's state, and the parameters that get the same update."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import paddle

from ...paddle_internals.dtypes import dtype_of, is_half
from ...paddle_internals.fleet import is_tensor_parallel
from ...paddle_internals.ops import copy_of, filled
from ..kernels.arguments import DTYPES, Layout
from ..kernels.formula import Formula
from ..writes import Edits, Loads
from .rule import Numbers, Rule

_address = paddle.Tensor.data_ptr


@dataclass(frozen=True, eq=False)
class Kind:
    """What the tensors of one launch share. Equal kinds are one object, which is quick to hash."""

    device: str
    formula: Formula
    layout: Layout


kind_of = cache(Kind)


def layout_of(parameter: paddle.Tensor, gradient: paddle.Tensor, multi_precision: bool) -> Layout:
    return Layout(dtype_of(parameter), dtype_of(gradient), multi_precision and is_half(parameter))


class ParameterState:
    """What a rule keeps for one parameter.

    `numbers` and `slots` are empty until the parameter's first update, or until a state is loaded for it.

    `whole` is the model's parameter. Under sharding, `parameter` becomes this rank's slice of it.
    """

    kind: Kind
    size: int
    shape: list[int]

    def __init__(self, parameter: paddle.Tensor, rule: Rule) -> None:
        self.whole = parameter
        self.parameter = parameter
        self.rule = rule
        self._loads = Loads(parameter, follows_edits=True) if rule.copies else None
        self.restore([], None, ())

    def restore(self, slots: list[paddle.Tensor], master: paddle.Tensor | None, numbers: Numbers) -> None:
        self.slots = slots
        self.master = master
        self.numbers = numbers
        self.has_moved = bool(slots)
        self._checked: tuple[Any, ...] = ()
        self._addresses: tuple[int, ...] = ()
        self._edits: Edits | None = None
        if self._loads and slots:
            self._loads.saw_restore()

    def follow(self, gradient: paddle.Tensor, multi_precision: bool) -> None:
        """Bring `kind` and the state in line with the tensors, which Paddle may have moved or cast."""
        # Places are slow to compare, and a new one comes with new memory.
        parameter = self.parameter
        seen = (
            _address(parameter),
            parameter.dtype,
            parameter.is_contiguous(),
            gradient.dtype,
            gradient.shape,
            multi_precision,
        )
        if seen != self._checked:
            self._prepare(gradient, multi_precision)
            self._checked = seen
        if self.master is not None or self._loads:
            self.take_up_writes()

    def take_up_writes(self) -> None:
        """Bring the master and the rule's copies of the weight in line with what others have written to it."""
        parameter = self.parameter
        if self.master is not None:
            self._edits = self._edits or Edits(self.whole)
            if self._edits.has_changed(parameter) and _are_alike(self.master, parameter):
                self._edits.update_master(self.master, parameter)
        if self._loads and self._loads.is_pending:
            for name, slot in zip(self.rule.formula.states, self.slots):
                if name in self.rule.copies and _are_alike(slot, parameter):
                    self._loads.restart(slot, self.weight())

    def finish_update(self, numbers: Numbers) -> None:
        self.numbers = numbers
        self.has_moved = True
        if self._edits:
            self._edits.settle(self.parameter)
        if self._loads:
            self._loads.saw_update()

    def addresses(self) -> tuple[int, ...]:
        """Return the addresses of the parameter, the master weight and the slots.

        Whoever holds a `state_dict` may have moved those.
        """
        if self._current_addresses() != self._addresses:
            self._prepare_state()
            self._addresses = self._current_addresses()
        return self._addresses

    def _current_addresses(self) -> tuple[int, ...]:
        master_address = 0 if self.master is None else _address(self.master)
        return self._checked[0], master_address, *map(_address, self.slots)

    def _prepare(self, gradient: paddle.Tensor, multi_precision: bool) -> None:
        parameter = self.parameter
        device = str(parameter.place)
        if parameter.is_dist():
            raise self.refusal(
                "is a distributed tensor, which only Paddle's own optimizers take; use AdamW without `fused`, or SGD"
            )
        if (
            self.rule.formula.trust
            and getattr(self.whole, "is_distributed", False)
            and not is_tensor_parallel(self.whole)
        ):
            raise self.refusal(
                "is tensor-parallel outside of fleet, so the norm of the whole tensor cannot be found; "
                "call fleet.init first"
            )
        if not parameter.is_contiguous():
            raise self.refusal("is a strided view of another tensor; make it contiguous")
        if gradient.shape != parameter.shape or str(gradient.place) != device:
            raise self.refusal(
                "has a gradient of another shape, or on another device; "
                "clear the gradients after you move or reshape it"
            )
        layout = layout_of(parameter, gradient, multi_precision)
        for dtype in (layout.parameter, layout.gradient):
            if dtype not in DTYPES:
                raise self.refusal(f"has the dtype {dtype}; this optimizer takes {', '.join(DTYPES)}")
        self._edits = None
        self.kind = kind_of(device, self.rule.formula, layout)
        self.shape = parameter.shape
        self.size = math.prod(self.shape)
        self._prepare_state()

    def _prepare_state(self) -> None:
        if self.kind.layout.has_master:
            self.master = self._beside_parameter(self.parameter.detach() if self.master is None else self.master)
        else:
            self.master = None
        if self.slots:
            self.slots = [self._beside_parameter(slot) for slot in self.slots]
        else:
            self.slots = [self._new_slot(name) for name in self.rule.formula.states]

    def _new_slot(self, name: str) -> paddle.Tensor:
        if name in self.rule.copies:
            return copy_of(self.weight())
        return filled(self.parameter, 0, dtype=self.kind.layout.real)

    def _beside_parameter(self, slot: paddle.Tensor) -> paddle.Tensor:
        """Return the slot on the parameter's device, and in the dtype that the rule computes in."""
        if slot.shape != self.parameter.shape:
            raise self.refusal("has changed its shape since the last step; build a new optimizer")
        if str(slot.place) != str(self.parameter.place):
            slot = paddle.to_tensor(slot, place=self.parameter.place)
        return slot if dtype_of(slot) == self.kind.layout.real else slot.astype(self.kind.layout.real)

    def weight(self) -> paddle.Tensor:
        """Return the weight in float32 or float64. For a 16-bit parameter without a master, it is a temporary."""
        if self.master is not None:
            return self.master
        return self.parameter if self.parameter.element_size() > 2 else self.parameter.astype("float32")

    def refusal(self, problem: str) -> ValueError:
        return ValueError(f"the parameter {self.whole.name} {problem}")


def _are_alike(slot: paddle.Tensor, weight: paddle.Tensor) -> bool:
    """Say whether the two have the same shape and device.

    Until the next update, a loaded slot may be that of a slice, and a moved model's lies on the old device.
    """
    return slot.shape == weight.shape and str(slot.place) == str(weight.place)


class Bucket(NamedTuple):
    """The states of parameters of one kind that have the same coefficients. None of those parameters is empty."""

    coefficients: Any
    states: list[ParameterState]
    gradients: list[paddle.Tensor]

    def part(self, indices: list[int]) -> Bucket:
        return Bucket(self.coefficients, [self.states[i] for i in indices], [self.gradients[i] for i in indices])

    @property
    def kind(self) -> Kind:
        return self.states[0].kind

    @property
    def adapts(self) -> bool:
        return self.kind.formula.trust is not None and bool(self.coefficients.adapts)
