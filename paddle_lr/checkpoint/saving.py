"""`save_checkpoint`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim.settings.names import Model
from ..paddle_internals.dtypes import numbers_of
from ..paddle_internals.fleet import leads_its_stage
from ..paddle_internals.gradients import squared_norm
from ..paddle_internals.sharding import resident
from . import folder
from .assembly import Parts, on_all_ranks
from .contents import entries_of, require_whole
from .protocol import Component, Record, Saved
from .signals import handlers_postponed
from .tensor_files import Entry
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
        optimizer: An optimizer, or a list or mapping of them. Each one's scheduler is saved with it. Under sharding,
            pass the wrapper; each rank then writes its own part.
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

    with handlers_postponed():
        save_components(location, components, approve)
        if problem := parts.disagreement():
            warnings.warn(problem, stacklevel=2)


def save_components(
    path: Path, components_of: Callable[[], Mapping[str, Component]], approve: Callable[[Weights], None]
) -> None:
    """Rank 0 writes, or in a split run each rank its part. A writer calls `approve` before anything is replaced."""
    rank = paddle.distributed.get_rank()

    def prepare() -> tuple[Mapping[str, Any], dict[str, str]]:
        components: Any = components_of()
        return components, components["model"].untrained_checksums()

    components, checksums = on_all_ranks(prepare, is_first=True)
    weights = components["model"]
    everyone = ranks.from_every_rank((weights.is_split, checksums))
    is_split = any(own for own, _ in everyone)
    first = {name: checksum for _, own in reversed(everyone) for name, checksum in own.items()}
    differing = {name: weights.tensors[name] for name in checksums if checksums[name] != first[name]}

    def dump() -> tuple[dict[str, Entry], _Offer]:
        own = {name: part.dump() for name, part in components.items() if part.is_per_rank}
        own |= {name: Saved(None, arrays) for name, part in components.items() if (arrays := part.rank_arrays())}
        own["model"] = Saved(None, {name: resident(tensor) for name, tensor in differing.items()})
        shared = {
            name: part.dump() for name, part in components.items() if not part.is_per_rank and (is_split or not rank)
        }
        entries = entries_of(shared, own, rank)
        leads = weights.is_stage and leads_its_stage()
        told = {name: it.state for name, it in shared.items() if not rank or (leads and components[name].is_per_stage)}
        sent = {key: None if is_split or not rank else np.array(entry.fetch()) for key, entry in entries.items()}
        return entries, _Offer(told, {name: saved.state for name, saved in own.items()}, sent)

    entries, offer = on_all_ranks(dump)
    offers = ranks.from_every_rank(offer)
    writers = {key: index for index, own in reversed(list(enumerate(offers))) for key in own.tensors}
    require_whole(writers)
    if is_split:
        entries = {key: entry for key, entry in entries.items() if writers[key] == rank}
    else:
        sent = {key: array for own in offers[1:] for key, array in own.tensors.items()}
        entries |= {key: Entry(str(own.dtype), list(own.shape), own.view) for key, own in sent.items()}
    state = {"shared": reduce(_joined, (own.shared for own in offers)), "ranks": [own.own for own in offers]}
    _write(path, state, entries if is_split or not rank else None, is_split, partial(approve, weights))


class _Offer(NamedTuple):
    """A rank's states, and the keys of its tensors. One that writes no file sends their values along."""

    shared: dict[str, Any]
    own: dict[str, Any]
    tensors: dict[str, Any]


def _joined(first: Any, second: Any) -> Any:
    """Two stages' states have names as keys, or in lists."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first | {key: _joined(first[key], own) if key in first else own for key, own in second.items()}
    are_names = isinstance(first, list) and first != second and all(isinstance(own, str) for own in (*first, *second))
    return list(dict.fromkeys((*first, *second))) if are_names else first


def _write(
    path: Path, state: Any, entries: Mapping[str, Entry] | None, is_split: bool, approve: Callable[[], None]
) -> None:
    rank = paddle.distributed.get_rank()
    name = folder.tensor_file_name(rank if is_split else None)
    with ExitStack() as stack:
        own = on_all_ranks(lambda: None if rank else stack.enter_context(folder.new_subfolder(path)).name)
        subfolder = path / str(ranks.from_every_rank(own)[0])
        written = on_all_ranks(
            lambda: {} if entries is None else {name: folder.write_tensors(subfolder / name, entries, approve)}
        )
        files = {name: entry for own in ranks.from_every_rank(written) for name, entry in own.items()}
        on_all_ranks(lambda: None if rank else folder.commit(subfolder, state, files))


def require_finite(weights: Weights) -> None:
    if problem := _not_finite(weights):
        raise ValueError(f"{problem}, so the last checkpoint is kept; go back to it, with a lower learning rate")


def _not_finite(weights: Weights) -> str | None:
    with paddle.no_grad():
        real = [resident(tensor) for tensor in weights.trained.values() if not tensor.is_complex()]
        if math.isfinite(squared_norm(real)):
            return None
    names = [name for name, tensor in weights.trained.items() if not np.isfinite(numbers_of(resident(tensor))).all()]
    return f"the weights {shown(names)} have NaN or infinity" if names else None
