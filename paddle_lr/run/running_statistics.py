"""A BatchNorm changes in the forward pass, so skipping an update does not keep a bad batch out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

import paddle

from ..paddle_internals.layers import running_statistics_of
from ..paddle_internals.ops import overwrite


class RunningStatistics:
    """The running means and variances of a model. They are copied together, with one op for each dtype."""

    def __init__(self, layers: Iterable[paddle.nn.Layer]) -> None:
        self._tensors: dict[paddle.dtype, list[paddle.Tensor]] = defaultdict(list)
        self._last_finite: dict[paddle.dtype, paddle.Tensor] = {}
        for layer in layers:
            for tensor in running_statistics_of(layer):
                self._tensors[tensor.dtype].append(tensor)

    def keep_finite(self) -> None:
        """Remember the statistics if they are finite, and otherwise restore the last finite ones."""
        for dtype, tensors in self._tensors.items():
            joined = paddle.concat(tensors)
            if paddle.isfinite(joined).all().item():
                self._last_finite[dtype] = joined
            elif dtype in self._last_finite:
                _fill(tensors, self._last_finite[dtype])

    def snapshot(self) -> Callable[[], None]:
        """Return a function that puts the statistics back as they are now."""
        copies = [(tensors, paddle.concat(tensors)) for tensors in self._tensors.values()]

        def restore() -> None:
            for tensors, joined in copies:
                _fill(tensors, joined)

        return restore


def _fill(tensors: list[paddle.Tensor], joined: paddle.Tensor) -> None:
    for tensor, values in zip(tensors, joined.split([len(tensor) for tensor in tensors])):
        overwrite(tensor, values)
