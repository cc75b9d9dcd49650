"""The loader of a list or a map-style dataset."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any

import paddle
import xxhash

from .base import BaseLoader, Batch, Position, collated, transformed
from .reading import Job, read_batches
from .sampler import ShardedBatchSampler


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

    def __iter__(self) -> Iterator[Any]:
        sampler = self.batch_sampler
        with sampler._after_left_epoch():
            epoch = sampler.epoch
            while (yield from self._until_a_load()):
                if sampler.epoch > epoch:
                    return
                if sampler.epoch < epoch:
                    warnings.warn(
                        f"the loader went back from epoch {epoch} to epoch {sampler.epoch}, which a `for epoch in "
                        "range(...)` around it does not know; write `while loader.batch_sampler.epoch < epochs`",
                        stacklevel=2,
                    )
                epoch = sampler.epoch

    def _until_a_load(self) -> Generator[Any, None, bool]:
        """Give the rest of the epoch, and say whether a load has cut that short."""
        sampler, loads = self.batch_sampler, self._loads
        with closing(sampler._handing_out(self.batches_from(self.position()))) as handouts:
            for handout in handouts:
                if sampler.shuffle:
                    self.counts.hand_out(is_last=handout.is_last)
                yield handout.data
                if self._loads != loads:
                    return True
        return False

    def position(self) -> Position:
        sampler = self.batch_sampler
        if sampler._left:
            return Position(sampler.epoch + 1)
        samples = sampler.consumed_samples
        return Position(sampler.epoch, samples, len(sampler) - sampler._batch_count(samples))

    def move_to(self, position: Position) -> None:
        self.batch_sampler._move_to(position.epoch, position.samples)
        self.batch_sampler._open = []

    def batches_from(self, start: Position, is_shielded: bool = False) -> Generator[Batch, None, None]:
        sampler = self.batch_sampler
        if not (rest := sampler._batch_count(start.samples)):
            return
        last_size = len(sampler._split(start.samples)[1]) or sampler.batch_size
        batches = self._read(sampler._batches(start.epoch, start.samples), start.epoch, is_shielded)
        for done, batch in zip(count(1), batches):
            if done < rest:
                position = Position(start.epoch, start.samples + done * sampler._round, start.batches + done)
                yield Batch(batch, sampler.batch_size, position)
            else:
                yield Batch(batch, last_size, Position(start.epoch + 1))

    def _read(self, batches: Iterable[list[int]], epoch: int, is_shielded: bool = False) -> Iterator[Any]:
        sampler, seed = self.batch_sampler, self.batch_sampler.seed
        if sampler._cumulative_weights is None:
            jobs = (Job(indices, (seed, epoch, indices[0])) for indices in batches)
        else:  # A sample comes several times in an epoch, and the whole batch tells those apart.
            jobs = (Job(indices, (seed, epoch, *indices)) for indices in batches)
        return read_batches(self, jobs, partial(_batch_of, self.dataset, self.collate_fn), is_shielded)

    def position_state(self, updates: int | None) -> dict[str, Any]:
        epoch, consumed = self.batch_sampler._progress(updates)
        return {"seed": self.batch_sampler.seed, "epoch": epoch, "consumed_samples": consumed, **self._data(epoch)}

    def stage_state(self, saved: Mapping[str, Any], *, reenters: bool) -> Callable[[], None]:
        self._check_saved(saved, is_stream=False)
        consumed, is_finished = saved["consumed_samples"], saved["consumed_samples"] == saved["samples"]
        is_within = bool(consumed) and not is_finished
        stays_unshuffled = is_within and self.may_be_saved_unshuffled and saved["shuffle"] is False
        for key, value in self._data().items():
            if saved.get(key) != value and is_within and not (key == "shuffle" and stays_unshuffled):
                raise ValueError(
                    f"it stopped within an epoch of other data: its `{key}` is {saved.get(key)}, and the loader's is "
                    f"{value}. Leave out loader= to start an epoch anew"
                )
        seed, epoch, consumed = saved["seed"], saved["epoch"], len(self.dataset) if is_finished else consumed

        def restore() -> None:
            self.batch_sampler._restore(seed, epoch, consumed, reenters=reenters)
            self.batch_sampler._unshuffled_epoch = epoch if stays_unshuffled else None
            self._loads += 1

        return restore

    def in_current_data(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        if saved.get("is_stream") or saved["samples"] == len(self.dataset):
            return saved
        consumed = saved["consumed_samples"] * len(self.dataset) // saved["samples"]
        return {**saved, **self._data(), "consumed_samples": consumed}

    def shared_settings(self) -> dict[str, Any]:
        sampler = self.batch_sampler
        return {"seed": sampler.seed, "batch size": sampler.batch_size, **self._data()} if sampler.nranks > 1 else {}

    def _data(self, epoch: int = -1) -> dict[str, Any]:
        """What the order depends on, besides the seed and the epoch."""
        sampler = self.batch_sampler
        arrays = {"lengths": sampler._lengths, "weights": sampler._cumulative_weights}
        checksums = {
            key: None if own is None else xxhash.xxh3_128_hexdigest(own.astype("<f8").data)
            for key, own in arrays.items()
        }
        return {"samples": len(self.dataset), "shuffle": sampler._shuffles(epoch), **checksums}


def _batch_of(dataset: Any, collate: Any, indices: list[int]) -> Any:
    return collated((dataset[index] for index in indices), collate)
