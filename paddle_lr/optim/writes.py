"""Noticing what others write to a weight, so that no master weight or average puts the old values back."""

from __future__ import annotations

import numpy as np
import paddle

from ..paddle_internals.dtypes import as_array
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.layers import has_memory
from ..paddle_internals.listening import WriteListener
from ..paddle_internals.ops import copy_of, overwrite


def master_for(weight: paddle.Tensor, old_master: paddle.Tensor) -> paddle.Tensor:
    """Return a 16-bit weight in float32. An element that is still a rounding of the old master keeps its low bits."""
    with paddle.no_grad(), outside_auto_cast():
        current = weight.astype("float32")
        # Paddle and our kernels may round differently, so a weight that is nearer than Paddle's rounding counts too.
        rounding_error = (old_master - old_master.astype(weight.dtype).astype("float32")).abs()
        return paddle.where((old_master - current).abs() <= rounding_error, old_master, current)


class Edits(WriteListener):
    """Tells whether a weight may differ from what it was at `settle`. Under sharding, `weight` is a slice of it."""

    _stamp: tuple[int, int] | None = None

    def before_write(self, is_load: bool) -> None:
        self._stamp = None

    def after_load(self) -> None:
        self._stamp = None

    def settle(self, weight: paddle.Tensor) -> None:
        self._stamp = weight.inplace_version, weight.data_ptr()

    def has_changed(self, weight: paddle.Tensor) -> bool:
        return self._stamp != (weight.inplace_version, weight.data_ptr())

    def update_master(self, master: paddle.Tensor, weight: paddle.Tensor) -> None:
        if not self.has_changed(weight):
            return
        with paddle.no_grad():
            overwrite(master, master_for(weight, master))
        self.settle(weight)


class Loads(WriteListener):
    """Restarts an average of a weight that has been loaded, or with `follows_edits` set in any way.

    Values that are swapped out and back again, as for an evaluation, are no change. It listens before there is an
    average, to tell whether the weights that go with a restored average have come already.

    It adds itself to `news` whenever it hears something, so that an update need not ask each of many.
    """

    def __init__(self, parameter: paddle.Tensor, follows_edits: bool = False, news: set[Loads] | None = None) -> None:
        super().__init__(parameter)
        self._news = set() if news is None else news
        self._follows_edits = follows_edits
        self._has_average = False
        self._has_seen_load = False
        self._reset()

    def _reset(self) -> None:
        self.is_pending = False
        self._expects_load = False
        self._is_load = False
        self._before: np.ndarray | None = None

    def saw_update(self) -> None:
        """Note that the average now belongs to the current weight."""
        if self.is_pending or self._expects_load:
            self._reset()
        self._has_average = True
        self._has_seen_load = False

    def saw_restore(self) -> None:
        """Note that the average was restored. Unless weights were loaded before it, the next ones belong to it."""
        expects_load = not self._has_seen_load
        self.saw_update()
        self._expects_load = expects_load
        self._news.add(self)

    def before_write(self, is_load: bool) -> None:
        self._news.add(self)
        if self._expects_load:
            self._expects_load = False
            return
        self._has_seen_load |= is_load
        if self._has_average and (is_load or self._follows_edits):
            if not self.is_pending and has_memory(self.parameter) and not self.parameter.is_dist():
                self._before = as_array(self.parameter)
            self.is_pending = True
            self._is_load |= is_load

    def before_load(self) -> None:
        self._has_seen_load = False

    def after_load(self) -> None:
        self._news.add(self)
        self._has_seen_load = not self._expects_load
        self._reset()
        self.is_pending = self._has_seen_load and self._has_average
        self._is_load = self.is_pending

    def restarted(self, average: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        """Return the average, restarted at the weight: wholly after a load, and else where the weight has changed."""
        if not self.is_pending:
            return average
        is_changed = np.array(True) if self._before is None else self._before != as_array(self.parameter)
        if not is_changed.any():
            return average
        with paddle.no_grad(), outside_auto_cast():
            values = copy_of(weight).astype(average.dtype)
            if self._is_load or list(is_changed.shape) != average.shape:
                return values
            return paddle.where(paddle.to_tensor(is_changed, place=average.place), values, average)

    def restart(self, average: paddle.Tensor, weight: paddle.Tensor) -> None:
        values = self.restarted(average, weight)
        if values is not average:
            with paddle.no_grad():
                overwrite(average, values)
        self._reset()
