"""Adding up 16-bit gradients in float32."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from ..paddle_internals.gradients import gradient_of, outside_auto_cast
from ..paddle_internals.ops import elementwise, filled, overwrite, scale_in_place


class WideSums:
    """Keeps a float32 sum for each 16-bit gradient.

    The gradients stay in their own memory, which under sharding is a part of a buffer.
    """

    def __init__(self) -> None:
        self._sums: dict[paddle.Tensor, paddle.Tensor] = {}

    def take(self, parameters: Iterable[paddle.Tensor]) -> None:
        """Move the 16-bit gradients of the last backward pass into the sums, and leave zeros."""
        with paddle.no_grad(), outside_auto_cast():
            for parameter in parameters:
                gradient = gradient_of(parameter)
                if gradient is None or not gradient.is_dense() or gradient.element_size() != 2:
                    continue
                wide = gradient.astype("float32")
                total = self._sums.get(parameter)
                if total is None:
                    self._sums[parameter] = wide
                else:
                    elementwise("add", is_in_place=True)(total, wide)
                overwrite(gradient, filled(gradient, 0))

    def scale(self, factor: float) -> None:
        for total in self._sums.values():
            scale_in_place(total, factor)

    def put_back(self, parameters: Iterable[paddle.Tensor]) -> None:
        """Add each sum to its gradient of the last backward pass, and round once."""
        if not self._sums:
            return
        for parameter in parameters:
            total = self._sums.pop(parameter, None)
            gradient = gradient_of(parameter)
            if total is not None and gradient is not None:
                overwrite(gradient, (total + gradient.astype("float32")).astype(gradient.dtype))
