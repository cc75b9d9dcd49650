"""The parameters that get the same update, and the plan that remembers which those are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..kernels.adjustments import Adjustment, adjusted
from ..kernels.arguments import Layout
from ..kernels.formula import Formula
from .parameter_state import ParameterState, share_progress
from .survey import Survey

Tensors = Sequence[paddle.Tensor]


class Bucket(NamedTuple):
    """The states of parameters on one device that get the same update. None of those parameters is empty."""

    formula: Formula
    layout: Layout
    coefficients: Any
    states: list[ParameterState]
    gradients: Tensors

    @classmethod
    def of(cls, coefficients: Any, states: list[ParameterState], gradients: Tensors) -> Bucket:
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


class Plan:
    """Sorts parameters into buckets, once for many updates. Its owner makes a new one if the fingerprints change.

    States with the same device, layout, rule, progress and `key_of` share a bucket. `states` are those that are not
    empty, and `indices` their places in a survey.
    """

    def __init__(
        self,
        states: Sequence[ParameterState],
        survey: Survey,
        multi_precision: bool,
        key_of: Callable[[ParameterState], Hashable] = lambda _: None,
    ) -> None:
        members: dict[Hashable, list[int]] = defaultdict(list)
        for index, (state, seen) in enumerate(zip(states, survey.fingerprint_of_each())):
            if state.fingerprint != (multi_precision, *seen):
                state.follow(survey.gradients[index], multi_precision)
                state.fingerprint = (multi_precision, *seen)
            if state.size:
                members[state.device, state.layout, state.rule, state.numbers, state.has_moved, key_of(state)].append(
                    index
                )
        self._members = [([states[index] for index in indices], _picker(indices)) for indices in members.values()]
        for bucket_states, _ in self._members:
            share_progress(bucket_states)
        self.states = [state for bucket_states, _ in self._members for state in bucket_states]
        self.indices = np.array([index for indices in members.values() for index in indices], np.intp)
        self.states_with_copies = [state for state in self.states if state.has_copies]

    def shares(self, survey: Survey) -> Iterator[tuple[list[ParameterState], Tensors]]:
        """Yield the states and the gradients of each bucket."""
        for states, pick in self._members:
            yield states, pick(survey.gradients)


def _picker(indices: list[int]) -> Callable[[Tensors], Tensors]:
    """`itemgetter` is quicker than a loop, but gives no sequence for one index."""
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(indices[0], indices[0] + 1))
