"""The parameters that get the same update, and the plan that remembers which those are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import paddle

from ..kernels.adjustments import Adjustment, adjusted
from ..kernels.arguments import Layout
from ..kernels.formula import Formula
from .parameter_state import ParameterState

Tensors = Sequence[paddle.Tensor]
_dtype = attrgetter("dtype")
_shape = attrgetter("shape")


class Bucket(NamedTuple):
    """The states of parameters on one device that get the same update. None of those parameters is empty."""

    formula: Formula
    layout: Layout
    coefficients: Any
    states: list[ParameterState]
    gradients: list[paddle.Tensor]

    @classmethod
    def of(cls, coefficients: Any, states: list[ParameterState], gradients: list[paddle.Tensor]) -> Bucket:
        """Return a bucket with the formula and the layout of the states."""
        return cls(states[0].rule.formula, states[0].layout, coefficients, states, gradients)

    def part(self, indices: Sequence[int]) -> Bucket:
        return self._replace(states=[self.states[i] for i in indices], gradients=[self.gradients[i] for i in indices])

    def adjusted(self, adjustment: Adjustment, *coefficients: float) -> Bucket:
        """Return the bucket with an adjustment of the gradients that comes before all that it has so far."""
        formula = adjusted(self.formula, adjustment)
        all_coefficients = formula.coefficients(*self.coefficients, *coefficients)
        return Bucket(formula, self.layout, all_coefficients, self.states, self.gradients)

    @property
    def adapts(self) -> bool:
        return self.formula.trust is not None and bool(self.coefficients.adapts)


def fingerprints(tensors: Tensors, gradients: Tensors) -> list[list[Any]]:
    """Return lists that stay equal for as long as the state and the kernels' tables fit these tensors.

    Each is one `map` of a built-in, as this runs in every update.
    """
    of_tensors = [list(map(paddle.Tensor.is_contiguous, tensors)), list(map(_dtype, tensors))]
    return of_tensors + gradient_fingerprints(tensors, gradients)


def gradient_fingerprints(tensors: Tensors, gradients: Tensors) -> list[list[Any]]:
    """Places are slow to compare, but a model that goes to another one gets new memory."""
    return [list(map(paddle.Tensor.data_ptr, tensors)), list(map(_dtype, gradients)), list(map(_shape, gradients))]


def contiguous(tensors: Tensors) -> Tensors:
    if all(map(paddle.Tensor.is_contiguous, tensors)):
        return tensors
    return [tensor if tensor.is_contiguous() else tensor.detach().contiguous() for tensor in tensors]


class Plan:
    """Sorts parameters into buckets, once for many updates. Its owner makes a new one when `fingerprints` change.

    States with the same device, layout, rule and `key_of` share a bucket. `states` are those that are not empty.
    """

    def __init__(
        self,
        states: Sequence[ParameterState],
        gradients: Tensors,
        multi_precision: bool,
        key_of: Callable[[ParameterState], Hashable] = lambda _: None,
    ) -> None:
        tensors = [state.parameter for state in states]
        members: dict[Hashable, list[int]] = defaultdict(list)
        for index, (state, *seen) in enumerate(zip(states, *fingerprints(tensors, gradients))):
            if state.fingerprint != (multi_precision, *seen):
                state.follow(gradients[index], multi_precision)
                state.fingerprint = (multi_precision, *seen)
            if state.size:
                members[state.device, state.layout, state.rule, key_of(state)].append(index)
        self._members = [([states[index] for index in indices], indices) for indices in members.values()]
        self.states = [state for bucket_states, _ in self._members for state in bucket_states]
        self.states_with_copies = [state for state in self.states if state.has_copies]

    def shares(self, gradients: Tensors) -> Iterator[tuple[list[ParameterState], list[paddle.Tensor]]]:
        """Yield the states and the gradients of each bucket. `gradients` are in the order of the plan's tensors."""
        for states, indices in self._members:
            yield states, [gradients[index] for index in indices]
