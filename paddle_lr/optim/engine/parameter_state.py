"""What a rule keeps for one parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import paddle

from ...paddle_internals.dtypes import dtype_of, is_half
from ...paddle_internals.fleet import is_tensor_parallel
from ...paddle_internals.ops import cast, copy_of, filled
from ..kernels.arguments import DTYPES, Layout
from ..writes import Edits, Loads
from .rule import Numbers, Rule


def layout_of(
    parameter: paddle.Tensor, gradient: paddle.Tensor, multi_precision: bool, is_compact: bool = False
) -> Layout:
    is_rounded_stochastically = is_compact and dtype_of(parameter) == "bfloat16"
    has_master = multi_precision and is_half(parameter) and not is_rounded_stochastically
    return Layout(dtype_of(parameter), dtype_of(gradient), has_master, is_compact=is_compact)


@dataclass
class Progress:
    """What changes with each update of a parameter. The states of a bucket share one, which saves a loop over them."""

    numbers: Numbers
    has_moved: bool


def share_progress(states: list[ParameterState]) -> None:
    """Give states of equal progress a new object for it, which no other state has."""
    progress = replace(states[0].progress)
    for state in states:
        state.progress = progress


class ParameterState:
    """What a rule keeps for one parameter.

    `numbers` and `slots` are empty until the parameter's first update, or until a state is loaded for it.

    `whole` is the model's parameter. Under sharding, `parameter` becomes this rank's slice of it. `fingerprint` is what
    a plan saw of the parameter and its gradient when it last called `follow`. `stacks` are the matrices that its
    slots are the first rows of, if the default update has stacked them.
    """

    device: str
    layout: Layout
    size: int
    shape: list[int]

    def __init__(self, parameter: paddle.Tensor, rule: Rule, is_compact: bool = False) -> None:
        self.whole = parameter
        self.parameter = parameter
        self.rule = rule
        self.is_compact = is_compact
        self._loads = Loads(parameter, follows_edits=True) if rule.formula.copies else None
        self.restore([], None, ())

    def restore(self, slots: list[paddle.Tensor], master: paddle.Tensor | None, numbers: Numbers) -> None:
        self.slots = slots
        self.stacks: list[paddle.Tensor] = []
        self.master = master
        self.progress = Progress(numbers, has_moved=bool(slots) or master is not None)
        self.fingerprint: tuple[Any, ...] = ()
        self._addresses: tuple[int, ...] = ()
        self._edits: Edits | None = None
        if self._loads and slots:
            self._loads.saw_restore()

    @property
    def numbers(self) -> Numbers:
        return self.progress.numbers

    @property
    def has_moved(self) -> bool:
        return self.progress.has_moved

    def follow(self, gradient: paddle.Tensor, multi_precision: bool) -> None:
        """Bring `layout` and the state in line with the tensors, which Paddle may have moved or cast."""
        parameter = self.parameter
        device = str(parameter.place)
        if parameter.is_dist():
            raise self.refusal(
                "is a distributed tensor, which only Paddle's own optimizers take; use AdamW or SGD without `fused`"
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
        layout = layout_of(parameter, gradient, multi_precision, self.is_compact)
        for dtype in (layout.parameter, layout.gradient):
            if dtype not in DTYPES:
                raise self.refusal(f"has the dtype {dtype}; this optimizer takes {', '.join(DTYPES)}")
        self._edits = None
        self.device = device
        self.layout = layout
        self.shape = parameter.shape
        self.size = math.prod(self.shape)
        self._prepare_state()

    @property
    def has_copies(self) -> bool:
        """Whether a master or a slot would undo what others write to the weight."""
        return self.master is not None or self._loads is not None

    def take_up_writes(self) -> None:
        """Bring the master and the rule's copies of the weight in line with what others have written to it."""
        parameter = self.parameter
        if self.master is not None:
            self._edits = self._edits or Edits(self.whole)
            if self._edits.has_changed(parameter) and _are_alike(self.master, parameter):
                self._edits.update_master(self.master, parameter)
        if self._loads and self._loads.is_pending:
            for name, slot in zip(self.rule.formula.states, self.slots):
                if name in self.rule.formula.copies and _are_alike(slot, parameter):
                    self._loads.restart(slot, self.weight())

    def settle_writes(self) -> None:
        """Note that the update's own write to the weight is not one of another's."""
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
        master_address = 0 if self.master is None else self.master.data_ptr()
        return self.parameter.data_ptr(), master_address, *map(paddle.Tensor.data_ptr, self.slots)

    def _prepare_state(self) -> None:
        formula = self.rule.formula
        if self.layout.has_master:
            master = self.parameter.detach() if self.master is None else self.master
            self.master = self._beside_parameter(master, self.layout.real)
        else:
            self.master = None
        dtypes = self.layout.state_dtypes(formula)
        if self.slots:
            self.slots = list(map(self._beside_parameter, self.slots, dtypes))
        else:
            self.slots = list(map(self._new_slot, formula.states, dtypes))

    def _new_slot(self, name: str, dtype: str) -> paddle.Tensor:
        if name in self.rule.formula.copies:
            return copy_of(self.weight())
        return filled(self.parameter, 0, dtype=dtype)

    def _beside_parameter(self, slot: paddle.Tensor, dtype: str) -> paddle.Tensor:
        """Return the slot on the parameter's device, and in this dtype."""
        if slot.shape != self.parameter.shape:
            raise self.refusal("has changed its shape since the last step; build a new optimizer")
        if str(slot.place) != str(self.parameter.place):
            slot = paddle.to_tensor(slot, place=self.parameter.place)
        return cast(slot, dtype)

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
