"""The batches of one update, and what this rank knows of them."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

from ..paddle_internals.dtypes import widest_dtype
from ..paddle_internals.gradients import gradient_of, outside_auto_cast, scale_gradient
from ..paddle_internals.ops import filled, joined, scaled
from .wide_sums import WideSums


class Window:
    """The total count is known only at the end. Until then, a gradient is the sum over the batches, over `unit`.

    Attributes:
        batches: How many have come, with those whose count is 0.
        losses: The mean loss and the count of each of the others.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.is_complete = False
        self.unit = 0.0
        self.losses: list[tuple[paddle.Tensor, float]] = []
        self.wide_sums = WideSums()

    @property
    def count(self) -> float:
        return sum(count for _, count in self.losses)

    def change_unit(self, unit: float, parameters: Iterable[paddle.Tensor]) -> None:
        factor = self.unit / unit
        self.unit = unit
        if not self.losses or factor == 1:
            return
        with paddle.no_grad(), outside_auto_cast():
            for gradient in map(gradient_of, parameters):
                if gradient is not None:
                    scale_gradient(gradient, factor)
            self.wide_sums.scale(factor)

    def sums(self, like: paddle.Tensor) -> list[paddle.Tensor]:
        """Return the count and the sum of the losses, on the device of `like`."""
        dtype = widest_dtype(like.place)
        terms = [scaled(joined([loss], dtype), count, False) for loss, count in self.losses]
        loss_sum = paddle.add_n(terms) if terms else filled(like, 0, shape=[1], dtype=dtype)
        return [filled(like, self.count, shape=[1], dtype=dtype), loss_sum]
