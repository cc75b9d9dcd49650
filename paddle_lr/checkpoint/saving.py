"""`save_checkpoint`."""

from __future__ import annotations

import math
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import arrays, ranks
from ..optim.settings.names import Model
from ..paddle_internals.dtypes import numbers_of
from ..paddle_internals.fleet import leads_its_stage
from ..paddle_internals.gradients import squared_norm
from ..paddle_internals.sharding import local_tensor
from . import folder
from .assembly import Parts, on_all_ranks, on_first_rank
from .contents import entries_of, require_whole, shared_key
from .protocol import Component, Record, Saved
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
    parts = Parts(model, optimizer, loader, scaler, state, trainable_only)
    location = Path(path).expanduser()

    def components() -> dict[str, Component]:
        if not parts.optimizers:
            raise TypeError(f"optimizer must be a paddle.optimizer.Optimizer, got {shown(optimizer)}")
        return {**parts.components(), "extra": Record(as_json(extra, "extra"))}

    def approve(weights: Weights, replaces_one: bool) -> None:
        if replaces_one:
            require_finite(weights)
            return
        problem = _not_finite(weights)
        if problem:
            warnings.warn(problem, stacklevel=2)

    with _signal_handlers_postponed():
        save_components(location, components, approve)
        problem = parts.disagreement()
        if problem:
            warnings.warn(problem, stacklevel=2)


@contextmanager
def _signal_handlers_postponed() -> Iterator[None]:
    """Run the script's signal handlers only after the block. A plain Ctrl-C still interrupts it.

    A handler that saves must not start in the middle of another save.
    """
    handlers = {}
    if threading.current_thread() is threading.main_thread():  # Handlers run only there.
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                handlers[int(number)] = handler
    received: dict[int, Any] = {}
    for signal_number in handlers:
        signal.signal(signal_number, received.__setitem__)
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        for signal_number, frame in received.items():
            handlers[signal_number](signal_number, frame)


def save_components(
    path: Path, components_of: Callable[[], Mapping[str, Component]], approve: Callable[[Weights, bool], None]
) -> None:
    """Write a checkpoint from rank 0, or in a split run each part from its rank.

    A rank that writes calls `approve` before anything is replaced, and tells it whether there is a checkpoint already.
    """
    rank = paddle.distributed.get_rank()

    def prepare() -> tuple[Mapping[str, Any], dict[str, str]]:
        components: Any = components_of()
        return components, components["model"].untrained_checksums()

    components, checksums = on_all_ranks(prepare, is_first=True)
    weights = components["model"]
    everyone = ranks.from_every_rank((weights.is_split, checksums))
    is_split = any(is_rank_split for is_rank_split, _ in everyone)
    is_writer = is_split or rank == 0
    first_checksums: dict[str, str] = {}
    for _, rank_checksums in reversed(everyone):
        first_checksums |= rank_checksums
    differing = [name for name in checksums if checksums[name] != first_checksums[name]]

    entries, offer = on_all_ranks(lambda: _dump(components, differing, is_writer))
    offers = ranks.from_every_rank(offer)
    equal = _equal_on_all_ranks(offers)
    # The lowest rank that has a tensor writes it.
    writers: dict[str, int] = {}
    for offering_rank in reversed(range(len(offers))):
        writers |= {_stored_key(key, equal): offering_rank for key in offers[offering_rank].keys}
    require_whole(writers)
    entries = {_stored_key(key, equal): entry for key, entry in entries.items()}
    entries = {key: entry for key, entry in entries.items() if writers[key] == rank}
    if not is_split and any(writers.values()):
        entries |= _sent_to_first_rank({} if is_writer else entries)
    state = {
        "shared": reduce(_joined, (offer.shared for offer in offers)),
        "ranks": [offer.per_rank for offer in offers],
    }
    _write(path, state, entries if is_writer else None, is_split, partial(approve, weights))


class _Offer(NamedTuple):
    """A rank's states, and the keys of its tensors. `checksums` are of those that may be equal on all ranks."""

    shared: dict[str, Any]
    per_rank: dict[str, Any]
    keys: list[str]
    checksums: dict[str, str]


def _equal_on_all_ranks(offers: list[_Offer]) -> set[str]:
    first, *others = (offer.checksums for offer in offers)
    return {key for key in first if all(other.get(key) == first[key] for other in others)}


def _stored_key(key: str, equal: set[str]) -> str:
    """A load gives a rank the shared tensor wherever it has none of its own."""
    return shared_key(key) if shared_key(key) in equal else key


def _sent_to_first_rank(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Then the ranks need no shared folder."""
    fetched = ranks.all_or_none(lambda: {key: entry.fetch() for key, entry in entries.items()})
    return {
        key: Entry(str(array.dtype), list(array.shape), array.view)
        for sent in arrays.gathered(fetched, to_first_rank=True)
        for key, array in sent.items()
    }


def _dump(components: Mapping[str, Any], differing: list[str], is_writer: bool) -> tuple[dict[str, Entry], _Offer]:
    """Return this rank's tensors, and what it tells the others. `differing` names the buffers that it keeps apart."""
    rank = paddle.distributed.get_rank()
    weights = components["model"]
    per_rank = {name: component.dump() for name, component in components.items() if component.is_per_rank}
    comparable = entries_of({}, per_rank, rank) if ranks.are_connected() else {}
    checksums = {shared_key(key): entry.checksum() for key, entry in comparable.items()}
    for name, component in components.items():
        own_arrays = component.rank_arrays()
        if own_arrays:
            per_rank[name] = Saved(None, own_arrays)
    per_rank["model"] = Saved(None, {name: local_tensor(weights.tensors[name]) for name in differing})
    shared = {}
    if is_writer:
        shared = {name: component.dump() for name, component in components.items() if not component.is_per_rank}
    entries = entries_of(shared, per_rank, rank)

    leads_stage = weights.is_stage and leads_its_stage()
    shared_states = {}
    for name, saved in shared.items():
        if rank == 0 or (leads_stage and components[name].is_per_stage):
            shared_states[name] = saved.state
    rank_states = {name: saved.state for name, saved in per_rank.items()}
    return entries, _Offer(shared_states, rank_states, list(entries), checksums)


def _joined(first: Any, second: Any) -> Any:
    """Join the states of two stages, which have the names of tensors as keys or in lists."""
    if isinstance(first, dict) and isinstance(second, dict):
        joined = dict(first)
        for key, value in second.items():
            joined[key] = _joined(first[key], value) if key in first else value
        return joined
    if isinstance(first, list) and first != second:
        items = [*first, *second]
        if all(isinstance(item, str) for item in items):
            return list(dict.fromkeys(items))
    return first


def _write(
    path: Path, state: Any, entries: Mapping[str, Entry] | None, is_split: bool, approve: Callable[[bool], None]
) -> None:
    rank = paddle.distributed.get_rank()
    file_name = folder.tensor_file_name(rank if is_split else None)
    with ExitStack() as stack:

        def create() -> tuple[str, bool]:
            return stack.enter_context(folder.new_subfolder(path)).name, (path / folder.MANIFEST).exists()

        name, replaces_one = on_first_rank(create)
        subfolder = path / name

        def write_file() -> dict[str, Any]:
            if entries is None:
                return {}
            return {file_name: folder.write_tensors(subfolder / file_name, entries, partial(approve, replaces_one))}

        files: dict[str, Any] = {}
        for written in ranks.from_every_rank(on_all_ranks(write_file)):
            files |= written
        on_first_rank(lambda: folder.commit(subfolder, state, files))


def require_finite(weights: Weights) -> None:
    problem = _not_finite(weights)
    if problem:
        raise ValueError(f"{problem}, so the last checkpoint is kept; go back to it, with a lower learning rate")


def _not_finite(weights: Weights) -> str | None:
    with paddle.no_grad():
        real = [local_tensor(tensor) for tensor in weights.trained.values() if not tensor.is_complex()]
        if math.isfinite(squared_norm(real)):
            return None
    names = [
        name for name, tensor in weights.trained.items() if not np.isfinite(numbers_of(local_tensor(tensor))).all()
    ]
    return f"the weights {shown(names)} have NaN or infinity" if names else None
