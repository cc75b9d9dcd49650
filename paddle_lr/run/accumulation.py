"""From the losses of several batches, on several ranks, to the gradients of one update."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress
from typing import Any

import paddle

from ..distributed import ranks
from ..optim.apply_update import clear_gradients
from ..optim.history import history_of
from ..optim.settings.table import trained_by
from ..paddle_internals.gradients import (
    gradient_of,
    outside_auto_cast,
    scale_gradient,
)
from ..paddle_internals.optimizers import replaced
from ..paddle_internals.reducers import disarm
from ..paddle_internals.scalers import is_scaling
from .reducers import DataParallel
from .running_statistics import RunningStatistics
from .update import Outcome, update_weights
from .wide_sums import WideSums

# No batch weighs more than this in a backward pass, as a large factor could overflow float16.
_HEAVIEST = 4
# A 16-bit sum of more batches would lose too much of each.
_MOST_IN_16_BITS = 8


class Accumulator:
    """Adds up the gradients of the batches of one update, each weighted by its count.

    The total count is known only at the end. Until then, the gradients are in units of one batch's count.
    """

    batches: int
    _unit: float
    _wide_sums: WideSums
    _is_updating: bool
    _losses: list[tuple[paddle.Tensor, float]]

    def __init__(self, layers: Sequence[paddle.nn.Layer], reducer: DataParallel, scaler: Any, size: int) -> None:
        sublayers = [sublayer for layer in layers for sublayer in layer.sublayers(include_self=True)]
        self.statistics = RunningStatistics(sublayers)
        self.size = size
        self._wrappers = [sublayer for sublayer in sublayers if isinstance(sublayer, paddle.DataParallel)]
        self._reducer = reducer
        self._optimizer = reducer.optimizer
        self._scaler = scaler
        self._reset()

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
            stack.callback(self._drop_window)
            clear_gradients(self._optimizer)  # Those of a trial pass before the loop.
            self.statistics.keep_finite()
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
            if not self._is_updating and (method == "step" or self._losses):
                raise RuntimeError(f"run.backward() does optimizer.{method}() itself; remove that call from the loop")
            return original(*args, **kwargs)

        with replaced(self._optimizer, {method: checked}):
            yield

    def add(self, loss: paddle.Tensor, count: float) -> None:
        if count:
            if count > _HEAVIEST * self._unit * self.size:
                if self._losses:
                    self._scale(self._unit / count)
                self._unit = count
            weight = count / (self._unit * self.size)
            weighted = loss if weight == 1 else loss * weight
            if self.has_scaler:
                weighted = self._scaler.scale(weighted)
            weighted.backward()
            self._losses.append((loss.detach(), count))
            if self.size > _MOST_IN_16_BITS:
                self._wide_sums.take(trained_by(self._optimizer))
        self.batches += 1

    def update(self) -> Outcome:
        self._is_updating = True
        with paddle.no_grad(), outside_auto_cast():
            self.statistics.keep_finite()
            self._wide_sums.put_back()
            outcome = self._update(trained_by(self._optimizer))
        self._reset()
        return outcome

    def _update(self, parameters: list[paddle.Tensor]) -> Outcome:
        count = sum(count for _, count in self._losses)
        loss_sum = sum(loss.item() * count for loss, count in self._losses)
        is_used: Sequence[float] = [gradient_of(parameter) is not None for parameter in parameters]
        if ranks.are_connected():
            count, loss_sum, *is_used = ranks.summed([count, loss_sum, *is_used])
        if not count:
            return Outcome(False)
        used = list(compress(parameters, is_used))
        if not used:
            raise ValueError("the loss depends on no parameter that this Run trains; compute it with the Run's model")
        factor = self._unit * self.size * paddle.distributed.get_world_size() / count
        if self._losses and factor != 1:
            self._scale(factor)
        return update_weights(self._reducer, self._scaler, parameters, used, loss_sum / count)

    def _scale(self, factor: float) -> None:
        with paddle.no_grad(), outside_auto_cast():
            for gradient in map(gradient_of, trained_by(self._optimizer)):
                if gradient is not None:
                    scale_gradient(gradient, factor)
            self._wide_sums.scale(factor)

    def _drop_window(self) -> None:
        if self.batches:
            clear_gradients(self._optimizer)
        self._reset()

    def _reset(self) -> None:
        self.batches = 0
        self._unit = 0.0
        self._losses = []
        self._is_updating = False
        self._wide_sums = WideSums()
