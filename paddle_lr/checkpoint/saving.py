"""`save_checkpoint`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim.names import Model
from ..optim.table import trained_by
from ..paddle_internals.dtypes import numbers_of
from ..paddle_internals.gradients import gradient_of, squared_norm
from ..paddle_internals.ops import on_host
from ..paddle_internals.optimizers import unwrapped
from . import folder
from .assembly import Parts, on_all_ranks
from .contents import laid_out
from .protocol import Component, Record, Saved
from .signals import handlers_postponed
from .trees import as_json
from .weights import Weights


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Model,
    optimizer: Any,
    loader: Any = None,
    scaler: paddle.amp.GradScaler | None = None,
    extra: Any = None,
    state: Mapping[str, Any] | None = None,
    trainable_only: bool = False,
) -> None:
    """Replace the checkpoint in the folder `path`, atomically. Call it on every rank, after the scheduler's step.

    Args:
        path: A folder of its own.
        model: A layer, or a list or mapping of layers.
        optimizer: An optimizer, or a list or mapping of them. Each one's scheduler is saved with it.
        loader: A loader from `create_dataloader`, or a list or mapping of them.
        scaler: A `GradScaler`.
        extra: Anything that JSON holds. Rank 0's is kept, and `load_checkpoint` returns it.
        state: Maps names to objects with `state_dict` and `set_state_dict`. Each rank's are kept.
        trainable_only: Leave out the parameters that do not train. A load checks that they are the same.

    Example:
        >>> import tempfile, paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> optimizer, _ = paddle_lr.from_config({"OPTIMIZER": {"name": "AdamW", "learning_rate": 0.1}}, model)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paddle_lr.save_checkpoint(folder, model=model, optimizer=optimizer, extra={"epoch": 3})
        ...     paddle_lr.load_checkpoint(folder, model=model, optimizer=optimizer)
        {'epoch': 3}
    """
    parts, location = Parts(model, optimizer, loader, scaler, state, trainable_only), Path(path).expanduser()

    def components() -> dict[str, Component]:
        if not parts.optimizers:
            raise TypeError(f"optimizer must be a paddle.optimizer.Optimizer, got {shown(optimizer)}")
        return {**parts.components(), "extra": Record(as_json(extra, "extra"))}

    def approve(weights: Weights) -> None:
        if (location / folder.MANIFEST).exists():
            require_finite(weights)
        elif problem := _not_finite(weights):
            warnings.warn(problem, stacklevel=2)
        _warn_of_pending_gradients(parts)

    with handlers_postponed():
        save_components(location, components, approve)
        if problem := parts.disagreement():
            warnings.warn(problem, stacklevel=2)


def save_components(
    path: Path, components_of: Callable[[], Mapping[str, Component]], approve: Callable[[Weights], None]
) -> None:
    """Rank 0 writes. It calls `approve` before it replaces anything."""

    def dump() -> tuple[Any, dict[str, Saved], dict[str, Saved], dict[str, str]]:
        components, is_writer = components_of(), paddle.distributed.get_rank() == 0
        own = {name: part.dump() for name, part in components.items() if part.is_per_rank}
        shared = {name: part.dump() for name, part in components.items() if is_writer and not part.is_per_rank}
        weights: Any = components["model"]
        return weights, shared, own, weights.untrained_checksums()

    weights, shared, own, checksums = on_all_ranks(dump)
    first = ranks.from_every_rank(checksums)[0]
    own["model"] = Saved(
        None, {name: on_host(weights.tensors[name]) for name in checksums if checksums[name] != first.get(name)}
    )
    by_rank = ranks.from_every_rank({name: Saved(saved.state, dict(saved.arrays)) for name, saved in own.items()})

    def write() -> None:
        if paddle.distributed.get_rank() == 0:
            state, tensors = laid_out(shared, by_rank)
            folder.write(
                path, state, {key: on_host(value) for key, value in tensors.items()}, partial(approve, weights)
            )

    on_all_ranks(write)


def require_finite(weights: Weights) -> None:
    if problem := _not_finite(weights):
        raise ValueError(f"{problem}, so the last checkpoint is kept; go back to it, with a lower learning rate")


def _not_finite(weights: Weights) -> str | None:
    with paddle.no_grad():
        real = [tensor for tensor in weights.trained.values() if not tensor.is_complex()]
        if math.isfinite(squared_norm(real)):
            return None
    names = [name for name, tensor in weights.trained.items() if not np.isfinite(numbers_of(tensor)).all()]
    return f"the weights {shown(names)} have NaN or infinity" if names else None


def _warn_of_pending_gradients(parts: Parts) -> None:
    optimizers = [own for own in map(unwrapped, parts.optimizers.values()) if not getattr(own, "_is_uncleared", False)]
    gradients = (gradient_of(parameter) for own in optimizers for parameter in trained_by(own))
    with paddle.no_grad():
        if squared_norm(own for own in gradients if own is not None and not own.is_complex()):
            warnings.warn(
                "there are gradients that the checkpoint does not hold, so a resumed run loses their batches; "
                "save after the update has cleared the gradients",
                stacklevel=2,
            )
