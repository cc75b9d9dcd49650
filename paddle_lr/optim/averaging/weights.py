"""`averaged_weights`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any
from weakref import WeakSet

import numpy as np
import paddle

from ...paddle_internals.accumulators import parameters_of
from ...paddle_internals.ops import checksum_of, overwrite
from ...paddle_internals.optimizers import innermost
from ..combined import members_of
from .ema import Average
from .swapped import SWAPPED

_ACTIVE: list[Any] = []
_WATCHERS: WeakSet[Watcher] = WeakSet()


class Watcher:
    """`seen` gets each optimizer or EMA whose averages are put into a model."""

    def __init__(self) -> None:
        self.seen: list[Any] = []
        _WATCHERS.add(self)


@contextmanager
def averaged_weights(optimizer_or_ema: Any) -> Iterator[None]:
    """Put the averaged weights into the model, for a `with` block. Afterwards it has its own again, bit for bit.

    An update or a checkpoint inside the block is a `RuntimeError`. Meanwhile the model's own weights wait in the host's
    memory.

    Args:
        optimizer_or_ema: An `EMA`, an optimizer whose section has `ema`, or a `ScheduleFreeAdamW`. With any other
            optimizer, nothing changes.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> config = {"OPTIMIZER": {"name": "SGD", "learning_rate": 1, "ema": {"decay": 0.75}}}
        >>> optimizer, _ = paddle_lr.from_config(config, model)
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> with paddle_lr.averaged_weights(optimizer):
        ...     model.bias.tolist()
        [-0.25, -0.25]
    """
    tensors, averages = _averages_of(holder := innermost(optimizer_or_ema))
    if not SWAPPED.isdisjoint(tensors):
        if holder not in _ACTIVE:
            raise RuntimeError("the model already holds the averaged weights of another optimizer or EMA")
        yield
        return
    before: dict[paddle.Tensor, np.ndarray] = {}
    SWAPPED.update(tensors)
    _ACTIVE.append(holder)
    for watcher in _WATCHERS:
        watcher.seen = [*(own for own in watcher.seen if own is not optimizer_or_ema), optimizer_or_ema]
    try:
        with paddle.no_grad():
            for tensor, average in averages:
                before[tensor] = tensor.numpy()
                overwrite(tensor, average.astype(tensor.dtype))
        # Paddle's own optimizers and `set_state_dict` do not ask us before they write.
        watched = [own for own in tensors if not own.stop_gradient]
        checksums = list(map(checksum_of, watched))
        yield
        if checksums != list(map(checksum_of, watched)):
            raise RuntimeError("the weights were changed inside averaged_weights(), and that change is lost")
    finally:
        for tensor, array in before.items():
            tensor.set_value(array)
        SWAPPED.difference_update(tensors)
        _ACTIVE.remove(holder)


def averages_any(holder: Any, tensors: Iterable[paddle.Tensor]) -> bool:
    return not set(_averages_of(innermost(holder))[0]).isdisjoint(tensors)


def _averages_of(holder: Any) -> tuple[list[paddle.Tensor], Iterator[tuple[paddle.Tensor, paddle.Tensor]]]:
    """The tensors that may have an average, and the averages so far. An `ema` outranks the optimizer's own average."""
    if not isinstance(holder, (Average, paddle.optimizer.Optimizer)):
        raise TypeError(f"averaged_weights takes an optimizer or an EMA; got {type(holder).__name__}")
    if isinstance(average := vars(holder).get("_average", holder), Average):
        return average.tensors, average.averages()
    keepers: list[Any] = [
        own for own in members_of(holder).values() or [holder] if getattr(own, "_keeps_average", False)
    ]
    return [p for own in keepers for p in parameters_of(own)], chain.from_iterable(own._averages() for own in keepers)
