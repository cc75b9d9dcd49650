"""`save_checkpoint`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import xxhash

from ..distributed import ranks
from ..optim.description import group_lrs
from ..paddle_internals.optimizers import unwrapped
from . import components, folder, weights


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    loader: paddle.io.DataLoader | None = None,
    scaler: paddle.amp.GradScaler | None = None,
    extra: Any = None,
) -> None:
    """Replace the checkpoint in the folder `path`, atomically. Call it on every rank, after the scheduler's step.

    The scheduler is the optimizer's. `extra` is anything that JSON holds, and rank 0's is kept.
    """

    def describe() -> tuple[dict[str, paddle.Tensor], dict[str, Any], dict[str, Any], dict[str, str]]:
        if optimizer is None:
            raise TypeError("optimizer must be a paddle.optimizer.Optimizer, got None")
        tensors = weights.whole_tensors(model, optimizer)
        state = {
            "model": {name: weights.description_of(tensor) for name, tensor in tensors.items()},
            "zeroed_gradients": [name for name, tensor in tensors.items() if _has_dense_gradient(tensor)],
            "optimizer": type(unwrapped(optimizer)).__name__,
            "scheduler": components.dump_scheduler(optimizer),
            "rates": group_lrs(optimizer),
            "loader": components.dump_loader(loader, optimizer),
            "extra": components.as_json(extra, "extra"),
        }
        return (
            tensors,
            state,
            {"random": components.dump_random(), "scaler": components.dump_scaler(scaler)},
            _digests(tensors),
        )

    tensors, state, own, digests = ranks.all_or_none(describe)
    first_digests = ranks.from_every_rank(digests)[0]
    differing = {name: weights.on_host(tensors[name]) for name in digests if digests[name] != first_digests.get(name)}
    everyone = ranks.from_every_rank((own, differing))

    def write() -> None:
        if paddle.distributed.get_rank() == 0:
            arrays = _arrays(tensors, optimizer, [arrays for _, arrays in everyone])
            folder.write(Path(path), {**state, "ranks": [own for own, _ in everyone]}, arrays)

    ranks.all_or_none(write)


def _has_dense_gradient(tensor: paddle.Tensor) -> bool:
    return not tensor.stop_gradient and tensor.grad is not None and tensor.grad.is_dense()


def _digests(tensors: Mapping[str, paddle.Tensor]) -> dict[str, str]:
    """Of what no gradient keeps alike on all ranks, such as the statistics of a BatchNorm."""
    untrained = {name: tensor for name, tensor in tensors.items() if tensor.stop_gradient and ranks.are_connected()}
    return {name: xxhash.xxh3_128_hexdigest(weights.on_host(tensor).tobytes()) for name, tensor in untrained.items()}


def _arrays(
    tensors: Mapping[str, paddle.Tensor], optimizer: Any, own_arrays: list[dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    named = {f"model/{name}": tensor for name, tensor in tensors.items()}
    for name, slots in weights.state_of(optimizer, tensors).items():
        named.update({f"optimizer/{slot}/{name}": value for slot, value in slots.items()})
    for rank, arrays in enumerate(own_arrays):
        named.update({f"rank/{rank}/{name}": array for name, array in arrays.items()})
    return {key: weights.on_host(value) for key, value in named.items()}
