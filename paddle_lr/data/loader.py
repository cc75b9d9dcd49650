"""`create_dataloader`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle

from .. import ranks
from ..config import values
from ..config.errors import Place
from ..paddle_internals.ops import default_collate_fn
from .sampler import ShardedBatchSampler

_SEEDS = 2**32


def create_dataloader(
    dataset: Any,
    mode: str = "train",
    batch_size: int = 1,
    batchify_fn: Callable[[list[Any]], Any] | None = None,
    trans_fn: Callable[[Any], Any] | None = None,
    *,
    seed: int | None = None,
    num_workers: int = 0,
) -> paddle.io.DataLoader:
    """Batch a list or a map-style dataset. `trans_fn` is applied as samples are read; the dataset is not changed.

    `mode="train"` is reshuffled each epoch and sharded over the ranks; any other mode gives every sample, in order.
    Without `seed`, the order follows `set_seed` on rank 0, and every rank must make this call.
    """
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, paddle.io.IterableDataset):
        raise TypeError(f"dataset must be a list or a map-style dataset, got {type(dataset).__name__}")
    batch_size = values.whole(1)(batch_size, Place(("batch_size",)))
    num_workers = values.whole(0)(num_workers, Place(("num_workers",)))
    samples = _Transformed(dataset, trans_fn)
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string such as 'train' or 'eval', got {mode!r}")
    if mode.lower() != "train":
        if "train" in mode.lower():
            warnings.warn(f"mode {mode!r} is neither shuffled nor sharded; only 'train' is", stacklevel=2)
        return _Loader(samples, batch_size=batch_size, collate_fn=batchify_fn, num_workers=num_workers)
    if len(samples) == 0:
        raise ValueError("the training set is empty")
    sampler = ShardedBatchSampler(samples, batch_size, seed=_shared_seed(seed))
    return _Loader(samples, batch_sampler=sampler, collate_fn=batchify_fn, num_workers=num_workers)


def _shared_seed(seed: int | None) -> int:
    if seed is not None:
        return values.whole(0)(seed, Place(("seed",))) % _SEEDS
    if paddle.distributed.get_world_size() > 1 and not ranks.are_connected():
        return 0  # The ranks cannot ask each other yet, and a constant is all that they share.
    return ranks.from_every_rank(int(np.random.randint(_SEEDS, dtype=np.int64)))[0]


class _Transformed(paddle.io.Dataset):
    def __init__(self, dataset: Any, transform: Callable[[Any], Any] | None) -> None:
        self._dataset = dataset
        self._transform = transform

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        sample = self._dataset[index]
        # Transforms often write into their argument, which is the dataset's own object.
        return sample if self._transform is None else self._transform(copy.deepcopy(sample))


class _Loader(paddle.io.DataLoader):
    """Its epoch advances when the last batch is handed out, so that a peek on one rank leaves the ranks in step."""

    _unfinished_epoch: int | None = None

    def __iter__(self) -> Iterator[Any]:
        sampler = self.batch_sampler
        if not isinstance(sampler, ShardedBatchSampler):
            yield from self._batches()
            return
        epoch = sampler.epoch
        if self._unfinished_epoch == epoch:
            warnings.warn(
                f"epoch {epoch} was left early and starts over in the same order; "
                "call loader.batch_sampler.set_epoch(epoch) at the start of each epoch",
                stacklevel=2,
            )
        for count, batch in enumerate(self._batches(), start=1):
            # The first batch may be a peek even if it is the only one.
            if count > 1:
                self._unfinished_epoch = epoch if count < len(sampler) else None
                if count == len(sampler):
                    sampler.set_epoch(epoch + 1)
            yield batch
        if sampler.epoch == epoch:
            sampler.set_epoch(epoch + 1)

    def _batches(self) -> Iterator[Any]:
        for _, batch in paddle.io.DataLoader.__iter__(self._prefetcher()):
            if isinstance(batch, Exception):
                raise batch
            yield batch

    def _prefetcher(self) -> _Loader:
        prefetcher = copy.copy(self)
        # Paddle reads ahead, and may exhaust the sampler during a peek.
        prefetcher.batch_sampler = copy.copy(self.batch_sampler)
        prefetcher.dataset, prefetcher.collate_fn = range(len(self.dataset)), self._read
        return prefetcher

    def _read(self, indices: list[int]) -> tuple[np.ndarray, Any]:
        try:
            batch = (self.collate_fn or default_collate_fn)([self.dataset[index] for index in indices])
        except Exception as error:
            if self.num_workers:
                raise
            batch = error  # Raised here, in Paddle's reading thread, it would leave the training loop waiting for ever.
        # Paddle takes a batch that holds no array, such as a list of texts, for the end of the data.
        return np.zeros(1, "float32"), batch
