"""A BatchNorm changes in the forward pass, so skipping an update does not keep a bad batch out of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import paddle

from ..paddle_internals.layers import running_statistics_of
from ..paddle_internals.ops import overwrite


class RunningStatistics:
    """The running means and variances of a model. They are copied together, with one op for each dtype."""

    def __init__(self, layers: Iterable[paddle.nn.Layer]) -> None:
        self._tensors: dict[paddle.dtype, list[paddle.Tensor]] = defaultdict(list)
        self._last_finite: dict[paddle.dtype, paddle.Tensor] = {}
        self._before_window: dict[paddle.dtype, paddle.Tensor] = {}
        for layer in layers:
            for tensor in running_statistics_of(layer):
                self._tensors[tensor.dtype].append(tensor)

    def check(self) -> tuple[list[paddle.Tensor], Callable[[Sequence[float]], None]]:
        """Return flags that say whether the statistics are finite, and a function for the flags once they are read.

        That function remembers finite statistics, and otherwise restores the last finite ones.
        """
        current = {dtype: paddle.concat(tensors) for dtype, tensors in self._tensors.items()}

        def keep_finite(flags: Sequence[float]) -> None:
            self._before_window = dict(self._last_finite)
            for (dtype, joined), is_finite in zip(current.items(), flags):
                if is_finite:
                    self._last_finite[dtype] = joined
                elif dtype in self._last_finite:
                    _fill(self._tensors[dtype], self._last_finite[dtype])

        return [paddle.isfinite(joined).all() for joined in current.values()], keep_finite

    def undo_window(self) -> None:
        """Go back to the statistics of the check before the last one."""
        self._last_finite = self._before_window
        for dtype, joined in self._last_finite.items():
            _fill(self._tensors[dtype], joined)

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
