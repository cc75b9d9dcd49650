"""`averaged_weights`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import numpy as np
import paddle

from ..paddle_internals.listening import loading
from ..paddle_internals.ops import checksum_of, fill_from, overwrite
from ..paddle_internals.optimizers import innermost
from ..paddle_internals.sharding import Sharding, resident, sharding_of
from .average import Average
from .combined import members_of
from .swapping import SWAPPED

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
    memory. Under sharding, call this on every rank, with the optimizer's wrapper.

    Args:
        optimizer_or_ema: An `EMA`, an optimizer whose section has `ema`, or a `ScheduleFreeAdamW`. With any other
            optimizer, nothing changes.

    Example:
        >>> import paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> config = {"OPTIMIZER": {"name": "SGD", "learning_rate": 1, "ema": {"decay": 0.75, "warmup": False}}}
        >>> optimizer, _ = paddle_lr.from_config(config, model)
        >>> model.bias.sum().backward()
        >>> optimizer.step()
        >>> with paddle_lr.averaged_weights(optimizer):
        ...     model.bias.tolist()
        [-0.25, -0.25]
    """
    tensors = _covered_by(holder := innermost(optimizer_or_ema))
    sharding = sharding_of(optimizer_or_ema) if tensors and not isinstance(holder, Average) else Sharding()
    if not SWAPPED.isdisjoint(tensors):
        if holder not in _ACTIVE:
            raise RuntimeError(
                "the model already holds the averaged weights of another optimizer or EMA; "
                "leave that `with` block first"
            )
        yield
        return
    before: dict[paddle.Tensor, np.ndarray] = {}
    SWAPPED.update(tensors)
    _ACTIVE.append(holder)
    for watcher in _WATCHERS:
        watcher.seen = [*(own for own in watcher.seen if own is not optimizer_or_ema), optimizer_or_ema]
    try:
        with paddle.no_grad():
            # Other ranks will send their parts too.
            before |= {own: resident(own).numpy() for own in tensors if sharding.is_sharded}
            for tensor, target, average in _averages_of(holder, sharding):
                if tensor not in before:
                    before[tensor] = resident(tensor).numpy()
                overwrite(target, average.astype(target.dtype))
            sharding.spread(set(tensors))
        # Paddle's own optimizers and `set_state_dict` do not ask us before they write.
        watched = {own: (resident(own).shape, checksum_of(resident(own))) for own in tensors if not own.stop_gradient}
        yield
        # Another shape means that stage 3 has gathered the tensor, for an export.
        if any(
            resident(own).shape == shape and checksum_of(resident(own)) != old for own, (shape, old) in watched.items()
        ):
            raise RuntimeError(
                "the weights were changed inside averaged_weights(), and that change is lost; "
                "make it after the `with` block"
            )
    finally:
        SWAPPED.difference_update(tensors)
        _ACTIVE.remove(holder)
        for tensor, array in before.items():
            sharding.put_back(tensor, array)


def averaged_tensors(holder: Any) -> list[paddle.Tensor]:
    """The tensors that `averaged_weights` may change. There are none if the optimizer keeps no average."""
    return _covered_by(innermost(holder))


def is_averaged(holder: Any) -> bool:
    """Whether the model holds its averaged weights at the moment."""
    return innermost(holder) in _ACTIVE


def adopt_average(optimizer: Any) -> None:
    """Make the averaged weights the model's own. All ranks must call this."""
    tensors = averaged_tensors(optimizer)
    with averaged_weights(optimizer):
        averages = [resident(tensor).numpy() for tensor in tensors]
    with loading(tensors):
        for tensor, average in zip(tensors, averages):
            fill_from(resident(tensor), average)


def averages_any(holder: Any, tensors: Iterable[paddle.Tensor]) -> bool:
    return not set(averaged_tensors(holder)).isdisjoint(tensors)


def _keepers(holder: Any) -> list[Any]:
    """An `ema` is used in place of the optimizer's own average."""
    if not isinstance(holder, (Average, paddle.optimizer.Optimizer)):
        raise TypeError(f"averaged_weights takes an optimizer or an EMA; got {type(holder).__name__}")
    if isinstance(average := vars(holder).get("_average", holder), Average):
        return [average]
    return [own for own in members_of(holder).values() or [holder] if getattr(own, "_keeps_average", False)]


def _covered_by(holder: Any) -> list[paddle.Tensor]:
    return [tensor for own in _keepers(holder) for tensor in (own.tensors if isinstance(own, Average) else own._groups)]


def _averages_of(holder: Any, sharding: Sharding) -> Iterator[tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]]:
    """Each parameter that has an average so far, this rank's part of it, and that part's average."""

    def own_part(parameter: paddle.Tensor) -> paddle.Tensor | None:
        if not sharding.is_sharded:
            return resident(parameter)
        return held.tensor if (held := sharding.local_weight(parameter)) else None

    for keeper in _keepers(holder):
        for parameter, average in keeper.averages() if isinstance(keeper, Average) else keeper._averages(own_part):
            target = resident(parameter) if parameter in getattr(keeper, "statistics", ()) else own_part(parameter)
            if target is not None:
                if target.shape != average.shape:
                    raise RuntimeError(
                        "the averages are of slices; they cannot be used after get_all_parameters(). "
                        "Call averaged_weights first"
                    )
                yield parameter, target, average
