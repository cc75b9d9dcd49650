"""The base of the rules whose weight decay is added to the gradient, as in Paddle's SGD, Momentum and Adam."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import paddle

from ...config.settings import DECAY
from ...paddle_internals.optimizers import coefficient_of
from ..members import penalties
from ..members.penalties import Penalty
from ..members.rule import Overrides, RuleMember
from ..settings.arguments import L1Strength, read_l1_or_l2


class CoupledMember(RuleMember):
    special_checks: ClassVar = {DECAY: read_l1_or_l2}
    drops_gradients = False

    def overrides(self, parameter: paddle.Tensor) -> Overrides:
        """A parameter's own regularizer replaces the weight decay."""
        regularizer = self.regularizer_of(parameter)
        if regularizer is None:
            return ()
        return ((DECAY, 0.0 if penalties.is_custom(regularizer) else coefficient_of(regularizer)),)

    def penalty_of(self, parameter: paddle.Tensor, arguments: Mapping[str, Any]) -> Penalty:
        regularizer = self.regularizer_of(parameter)
        decay = arguments[DECAY] or None
        if regularizer is not None:
            l1, l2 = penalties.penalty_of(regularizer)
        else:
            l1, l2 = (decay, None) if isinstance(decay, L1Strength) else (None, decay)
        if l2 is None:  # With a term of 0, a kernel serves the tensors with and without decay in one launch.
            return Penalty(l1, 0.0 if self.is_fused else None)
        return Penalty(l1, l2 / arguments.get("rescale_grad", 1.0))  # Paddle adds L2 after it has rescaled.
