"""`averaged_weights`: putting an average into the model, and taking it out again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle

from ..paddle_internals.dtypes import as_array
from ..paddle_internals.listening import loading
from ..paddle_internals.ops import checksum_of, fill_from, overwrite
from ..paddle_internals.optimizers import innermost, replaced
from ..paddle_internals.sharding import Sharding, local_tensor, sharding_of
from .average import Average
from .settings.table import updater_of
from .swapping import any_holds_average, marked_as_averaged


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
    tensors = averaged_tensors(optimizer_or_ema)
    if not tensors or is_averaged(optimizer_or_ema):
        yield
        return
    if any_holds_average(tensors):
        raise RuntimeError(
            "the model already holds the averaged weights of another optimizer or EMA; leave that `with` block first"
        )
    sharding = Sharding() if isinstance(optimizer_or_ema, Average) else sharding_of(optimizer_or_ema)
    training_weights: dict[paddle.Tensor, np.ndarray] = {}
    with ExitStack() as stack:
        stack.callback(_put_back, training_weights, sharding)
        stack.enter_context(marked_as_averaged(tensors, optimizer_or_ema))
        for source in _sources(optimizer_or_ema):
            stack.enter_context(replaced(source, {"is_in_model": True}))
        with paddle.no_grad():
            if sharding.is_sharded:  # Other ranks will send their parts too.
                training_weights |= {tensor: as_array(local_tensor(tensor)) for tensor in tensors}
            for tensor, target, average in _averages_of(optimizer_or_ema, sharding):
                if tensor not in training_weights:
                    training_weights[tensor] = as_array(local_tensor(tensor))
                overwrite(target, average.astype(target.dtype))
            sharding.broadcast(set(tensors))
        with _refusing_changes(tensors):
            yield


def _put_back(arrays: dict[paddle.Tensor, np.ndarray], sharding: Sharding) -> None:
    for tensor, array in arrays.items():
        sharding.put_back(tensor, array)


@contextmanager
def _refusing_changes(tensors: list[paddle.Tensor]) -> Iterator[None]:
    """Raise afterwards if a weight has changed. Paddle's own optimizers and `set_state_dict` do not ask us first."""
    trainable = [tensor for tensor in tensors if not tensor.stop_gradient]
    shapes = [local_tensor(tensor).shape for tensor in trainable]
    checksums = [checksum_of(local_tensor(tensor)) for tensor in trainable]
    yield
    for tensor, shape, checksum in zip(trainable, shapes, checksums):
        # Another shape means that stage 3 has gathered the tensor, for an export.
        if local_tensor(tensor).shape == shape and checksum_of(local_tensor(tensor)) != checksum:
            raise RuntimeError(
                "the weights were changed inside averaged_weights(), and that change is lost; "
                "make it after the `with` block"
            )


def averaged_tensors(holder: Any) -> list[paddle.Tensor]:
    """Return the tensors that `averaged_weights` may change. There are none if the optimizer keeps no average."""
    return [tensor for source in _sources(holder) for tensor in source.tensors]


def is_averaged(holder: Any) -> bool:
    """Say whether the model holds the averaged weights of this optimizer or EMA at the moment."""
    return any(source.is_in_model for source in _sources(holder))


def adopt_average(optimizer: Any) -> None:
    """Make the averaged weights the model's own. All ranks must call this."""
    tensors = averaged_tensors(optimizer)
    with averaged_weights(optimizer):
        averages = [as_array(local_tensor(tensor)) for tensor in tensors]
    with loading(tensors):
        for tensor, average in zip(tensors, averages):
            fill_from(local_tensor(tensor), average)


def averages_any(holder: Any, tensors: Iterable[paddle.Tensor]) -> bool:
    return not set(averaged_tensors(holder)).isdisjoint(tensors)


def _sources(holder: Any) -> list[Any]:
    """Return the objects that keep the averages. An `ema` is used in place of an optimizer's own average."""
    if isinstance(holder, Average):
        return [holder]
    if not isinstance(innermost(holder), paddle.optimizer.Optimizer):
        raise TypeError(f"averaged_weights takes an optimizer or an EMA; got {type(holder).__name__}")
    updater = updater_of(holder)
    if updater is None:
        return []
    if updater.average is not None:
        return [updater.average]
    return [member for member in updater.members.values() if member.keeps_average]


def _averages_of(holder: Any, sharding: Sharding) -> Iterator[tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]]:
    """Give each parameter that has an average so far, this rank's part of it, and that part's average."""

    def local_part(parameter: paddle.Tensor) -> paddle.Tensor | None:
        if not sharding.is_sharded:
            return local_tensor(parameter)
        shard = sharding.local_weight(parameter)
        return shard.tensor if shard else None

    for source in _sources(holder):
        is_ema = isinstance(source, Average)
        for parameter, average in source.averages() if is_ema else source.averages(local_part):
            target = local_tensor(parameter) if is_ema and parameter in source.statistics else local_part(parameter)
            if target is None:
                continue
            if target.shape != average.shape:
                raise RuntimeError(
                    "the averages are of slices; they cannot be used after get_all_parameters(). "
                    "Call averaged_weights first"
                )
            yield parameter, target, average
