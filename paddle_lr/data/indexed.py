"""The loader of a list or a map-style dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import paddle
import xxhash

from .base import BaseLoader, Batch, Position, collated, transformed
from .batcher import Batcher
from .reading import Job, read_batches
from .sampler import ShardedBatchSampler, batcher_of


class Transformed(paddle.io.Dataset):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        self._dataset = dataset
        self._transform = transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return transformed(self._dataset[index], self._transform)


class IndexedLoader(BaseLoader):
    batch_sampler: ShardedBatchSampler
    _loads = 0
    # Earlier releases did not shuffle in the mode "training".
    may_be_saved_unshuffled = False

    @property
    def _batcher(self) -> Batcher:
        return batcher_of(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        batcher = self._batcher
        with batcher.after_abandoned_epoch():
            epoch = batcher.epoch
            while True:
                was_loaded = yield from self._until_a_load()
                if not was_loaded or batcher.epoch > epoch:
                    return
                if batcher.epoch < epoch:
                    warnings.warn(
                        f"the loader went back from epoch {epoch} to epoch {batcher.epoch}, which a `for epoch in "
                        "range(...)` around it does not know; write `while loader.batch_sampler.epoch < epochs`",
                        stacklevel=2,
                    )
                epoch = batcher.epoch

    def _until_a_load(self) -> Generator[Any, None, bool]:
        """Yield the rest of the epoch, and return whether a load has interrupted it."""
        batcher = self._batcher
        loads = self._loads
        with closing(batcher.track(self.batches_from(self.position()))) as batches:
            for batch in batches:
                if batcher.shuffle:
                    self.counts.count_batch(is_last=batch.is_last)
                yield batch.data
                if self._loads != loads:
                    return True
        return False

    def position(self) -> Position:
        batcher = self._batcher
        if batcher.abandoned_loop:
            return Position(batcher.epoch + 1)
        samples = batcher.consumed_samples
        return Position(batcher.epoch, samples, batcher.batch_count() - batcher.batch_count(samples))

    def move_to(self, position: Position) -> None:
        batcher = self._batcher
        batcher.move_to(position.epoch, position.samples)
        batcher.open_loops = []

    def requested_position(self) -> Position | None:
        return self.position() if self._batcher.is_requested else None

    def batches_from(self, start: Position, ignores_signals: bool = False) -> Generator[Batch, None, None]:
        batcher = self._batcher
        remaining = batcher.batch_count(start.samples)
        if not remaining:
            return
        _, short_batch = batcher.split(start.samples)
        last_size = len(short_batch) or batcher.batch_size
        indices = batcher.batches(start.epoch, start.samples)
        for done, data in enumerate(read_indices(self, indices, start.epoch, ignores_signals), start=1):
            if done < remaining:
                position = Position(start.epoch, start.samples + done * batcher.round_size, start.batches + done)
                yield Batch(data, batcher.batch_size, position)
            else:
                yield Batch(data, last_size, Position(start.epoch + 1))

    def position_state(self, updates: int | None) -> dict[str, Any]:
        epoch, consumed = self._batcher.progress(updates)
        return {"seed": self._batcher.seed, "epoch": epoch, "consumed_samples": consumed, **self._fingerprint(epoch)}

    def stage_state(self, saved: Mapping[str, Any], *, reenters: bool) -> Callable[[], None]:
        self._check_saved(saved, is_stream=False)
        consumed = saved["consumed_samples"]
        is_finished = consumed == saved["samples"]
        is_within = bool(consumed) and not is_finished
        stays_unshuffled = is_within and self.may_be_saved_unshuffled and saved["shuffle"] is False
        for key, value in self._fingerprint().items():
            if saved.get(key) != value and is_within and not (key == "shuffle" and stays_unshuffled):
                raise ValueError(
                    f"it stopped within an epoch of other data: its `{key}` is {saved.get(key)}, and the loader's is "
                    f"{value}. Leave out loader= to start an epoch anew"
                )
        seed = saved["seed"]
        epoch = saved["epoch"]
        if is_finished:
            consumed = len(self.dataset)

        def restore() -> None:
            self._batcher.restore(seed, epoch, consumed, reenters=reenters)
            self._batcher.unshuffled_epoch = epoch if stays_unshuffled else None
            self._loads += 1

        return restore

    def in_current_data(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        if saved.get("is_stream") or saved["samples"] == len(self.dataset):
            return saved
        consumed = saved["consumed_samples"] * len(self.dataset) // saved["samples"]
        return {**saved, **self._fingerprint(), "consumed_samples": consumed}

    def shared_settings(self) -> dict[str, Any]:
        batcher = self._batcher
        if batcher.nranks == 1:
            return {}
        return {"seed": batcher.seed, "batch size": batcher.batch_size, **self._fingerprint()}

    def _fingerprint(self, epoch: int = -1) -> dict[str, Any]:
        """Return what the order depends on, besides the seed and the epoch."""
        batcher = self._batcher
        return {
            "samples": len(self.dataset),
            "shuffle": batcher.shuffles(epoch),
            "lengths": _checksum(batcher.lengths),
            "weights": _checksum(batcher.cumulative_weights),
        }


def read_indices(
    loader: IndexedLoader, index_lists: Iterable[list[int]], epoch: int, ignores_signals: bool = False
) -> Iterator[Any]:
    """Return an iterator that makes a batch of each list of indices, without moving the loader."""
    batcher = batcher_of(loader.batch_sampler)
    seed = batcher.seed
    if batcher.cumulative_weights is None:
        jobs = (Job(indices, (seed, epoch, indices[0])) for indices in index_lists)
    else:  # A sample comes several times in an epoch, and the whole batch tells those apart.
        jobs = (Job(indices, (seed, epoch, *indices)) for indices in index_lists)
    return read_batches(loader, jobs, partial(_batch_of, loader.dataset, loader.collate_fn), ignores_signals)


def _checksum(array: np.ndarray | None) -> str | None:
    return None if array is None else xxhash.xxh3_128_hexdigest(array.astype("<f8").data)


def _batch_of(dataset: Any, collate: Any, indices: list[int]) -> Any:
    return collated((dataset[index] for index in indices), collate)
