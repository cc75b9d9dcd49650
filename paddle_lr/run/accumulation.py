"""From the losses of several batches, on several ranks, to the gradients of one update."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ..optim.apply_update import clear_gradients
from ..optim.history import history_of, owing_zeros
from ..optim.members.rule_optimizer import leaves_zeros
from ..optim.settings.table import updated_by
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.optimizers import replaced
from ..paddle_internals.reducers import disarm
from ..paddle_internals.scalers import is_scaling
from .readout import read_together
from .reducers import Reducer
from .running_statistics import RunningStatistics
from .update import Outcome, update_weights
from .window import Window

# No batch weighs more than this in a backward pass, as a large factor could overflow float16.
_HEAVIEST = 4
# A 16-bit sum of more batches would lose too much of each.
_MOST_IN_16_BITS = 8


class Accumulator:
    """Adds up the gradients of the `size` batches of one update, each weighted by its count."""

    def __init__(self, layers: Sequence[paddle.nn.Layer], reducer: Reducer, scaler: Any, size: int) -> None:
        sublayers = [sublayer for layer in layers for sublayer in layer.sublayers(include_self=True)]
        self.statistics = RunningStatistics(sublayers)
        self.size = size
        self._wrappers = [sublayer for sublayer in sublayers if isinstance(sublayer, paddle.DataParallel)]
        self._reducer = reducer
        self._optimizer = reducer.optimizer
        self._scaler = scaler
        self._reset()

    @property
    def batches(self) -> int:
        return self._window.batches

    @property
    def is_complete(self) -> bool:
        """Whether it is time to call `update`."""
        return self._window.is_complete

    @property
    def has_scaler(self) -> bool:
        return is_scaling(self._scaler)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Take over the averaging, the step and the clearing of gradients, for a `with` block.

        The wrappers would average after every batch, and before the counts are known.
        """
        with ExitStack() as stack:
            for wrapper in self._wrappers:
                disarm(wrapper)
                stack.enter_context(wrapper.no_sync())
            stack.enter_context(replaced(history_of(self._optimizer), {"is_in_run": True}))
            clear_gradients(self._optimizer)  # Those of a trial pass before the loop.
            if self._reducer.is_plain and leaves_zeros(self._optimizer):
                stack.enter_context(owing_zeros(self._optimizer))
            stack.callback(self._drop_window)
            flags, keep_finite = self.statistics.check()
            keep_finite(*read_together(flags))
            for method in ("step", "clear_grad"):
                stack.enter_context(self._reserved(method))
            yield

    @contextmanager
    def _reserved(self, method: str) -> Iterator[None]:
        """Refuse the user's calls of this method of the optimizer.

        A line that is left from a hand-written loop would update twice, or lose a window's first batches.
        """
        original = getattr(self._optimizer, method)

        def checked(*args: Any, **kwargs: Any) -> Any:
            if not self._is_updating and (method == "step" or self._window.losses):
                raise RuntimeError(f"run.backward() does optimizer.{method}() itself; remove that call from the loop")
            return original(*args, **kwargs)

        # A user's wrapper may change the gradients after the update has read them.
        vars(checked)["hides_no_wrapper"] = method not in vars(self._optimizer)
        with replaced(self._optimizer, {method: checked}):
            yield

    def add(self, loss: paddle.Tensor, count: float, ends_window: bool = False) -> None:
        """Run the backward pass of one batch. With `ends_window` it is the last, even of fewer than `size`."""
        window = self._window
        window.batches += 1
        window.is_complete = ends_window or window.batches == self.size
        if count > _HEAVIEST * window.unit:
            window.change_unit(count * self.size, updated_by(self._optimizer) if window.losses else ())
        if count:
            window.losses.append((loss.detach(), count))
        with self._reducer.during_backward(window):
            if count:
                self._backward(loss, count / window.unit)
        if count and self.size > _MOST_IN_16_BITS and not window.is_complete:
            window.wide_sums.take(updated_by(self._optimizer))

    def _backward(self, loss: paddle.Tensor, weight: float) -> None:
        weighted = loss if weight == 1 else loss * weight
        if self.has_scaler:
            weighted = self._scaler.scale(weighted)
        weighted.backward()

    def update(self, is_spike: Callable[[float], bool] | None = None) -> Outcome:
        self._is_updating = True
        with paddle.no_grad(), outside_auto_cast():
            outcome = update_weights(self._reducer, self._window, self._scaler, self.statistics, is_spike)
        self._reset()
        return outcome

    def _drop_window(self) -> None:
        if self.batches:
            clear_gradients(self._optimizer)
        self._reset()

    def _reset(self) -> None:
        self._window = Window()
        self._is_updating = False
