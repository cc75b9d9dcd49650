"""Clearing gradients without a pass over their memory, or a launch for each."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

from ..paddle_internals.gradients import gradients_of, zero_gradient


class OwedZeros:
    """Knows the parameters whose gradients were dropped, where Paddle's way to clear would have left zeros.

    Zeros matter only if the next backward pass does not reach a parameter: weight decay and momentum still move it. So
    they are made only then.
    """

    def __init__(self) -> None:
        self.parameters: dict[int, paddle.Tensor] = {}

    def drop(self, parameters: Sequence[paddle.Tensor]) -> None:
        new = [parameter for parameter in parameters if id(parameter) not in self.parameters]
        for parameter, gradient in zip(new, gradients_of(new)):
            if gradient is not None and gradient.is_dense():
                self.parameters[id(parameter)] = parameter
        for parameter in parameters:
            parameter.clear_gradient(False)

    def pay(self, parameters: Sequence[paddle.Tensor]) -> bool:
        """Give zeros to those of the parameters that have no gradient and are owed one. Say whether there were any."""
        pairs = zip(parameters, gradients_of(parameters))
        idle = [parameter for parameter, gradient in pairs if gradient is None and id(parameter) in self.parameters]
        for parameter in idle:
            zero_gradient(parameter)
        return bool(idle)
