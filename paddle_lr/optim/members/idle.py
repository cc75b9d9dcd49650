"""Idle layers: those that no backward pass has reached since the gradients were cleared."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from ...paddle_internals import fleet
from ...paddle_internals.gradients import has_main_gradient, inplace_versions, squared_norm
from ...paddle_internals.listening import ClearListener
from ...paddle_internals.optimizers import Gradients
from ..engine.survey import Survey


class IdleLayers(ClearListener):
    """Keeps idle layers out of the update of an optimizer that a gradient of zeros would move.

    Paddle's ways to clear then leave no gradient at all.
    """

    def __init__(self, parameters: Iterable[paddle.Tensor]) -> None:
        super().__init__(parameters)
        # Under sharding, the gradients are parts of buffers, which must stay.
        self.drops = fleet.axis("sharding").size == 1
        self._versions: dict[int, int] = {}
        self._last_given: Gradients = []

    def without_idle(self, pairs: Gradients) -> Gradients:
        """Leave out the gradients that were set to zeros in place, as `main_grad` is, and have stayed so."""
        self._last_given = pairs
        if self.has_cleared or not self.drops or _versions_of(pairs) == self._versions:
            return pairs
        zeroed = [pair for pair in pairs if self._may_be_zeroed(*pair)]
        idle = {id(parameter) for parameter, gradient in zeroed if not squared_norm([gradient])}
        return [pair for pair in pairs if id(pair[0]) not in idle] if idle else pairs

    def _may_be_zeroed(self, parameter: paddle.Tensor, gradient: paddle.Tensor) -> bool:
        if not gradient.is_dense() or id(parameter) not in self._versions:
            return False
        writes = gradient.inplace_version - self._versions[id(parameter)]
        # A backward pass counts as a write only in `main_grad`. Elsewhere a second one is a clip's.
        return writes == 1 if has_main_gradient(parameter) else writes > 0

    def saw_update(self) -> None:
        pairs = self._last_given
        self._last_given = []
        self._versions = _versions_of(pairs)
        self.has_cleared = False


def _versions_of(pairs: Gradients) -> dict[int, int]:
    """Return each dense gradient's count of writes, by the id of its parameter."""
    survey = Survey.of_pairs(pairs)
    if not survey.are_dense:
        survey = Survey.of_pairs([pair for pair in pairs if pair[1].is_dense()])
    return dict(zip(map(id, survey.tensors), inplace_versions(survey.gradients)))
