"""`create_dataloader`."""

from __future__ import annotations

import copy
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place
from ..distributed import ranks
from ..paddle_internals.generators import seed_cpu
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
    shard: bool | None = None,
    drop_last: bool = False,
    lengths: Sequence[float] | np.ndarray | None = None,
) -> paddle.io.DataLoader:
    """Batch a list or a map-style dataset. `trans_fn` is applied as samples are read; the dataset is not changed.

    `mode="train"` is reshuffled each epoch and sharded over the ranks. Any other mode gives every sample in order,
    unless `shard` is true or there are `lengths`; `gather_predictions` then puts the results back.
    Without `seed`, the order follows `set_seed` on rank 0, and every rank must make this call.
    """
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, paddle.io.IterableDataset):
        raise TypeError(f"dataset must be a list or a map-style dataset, got {type(dataset).__name__}")
    num_workers = values.whole(0)(num_workers, Place(("num_workers",)))
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string such as 'train' or 'eval', got {mode!r}")
    is_training = mode.lower() == "train"
    if "train" in mode.lower() and not is_training:
        warnings.warn(f"mode {mode!r} is neither shuffled nor sharded; only 'train' is", stacklevel=2)
    count, rank = (None, None) if (is_training if shard is None else shard) else (1, 0)
    samples, own_seed = _Transformed(dataset, trans_fn), _shared_seed(seed) if is_training else seed or 0
    sampler = ShardedBatchSampler(
        samples, batch_size, count, rank, is_training, drop_last, seed=own_seed, lengths=lengths
    )
    loader = Loader(samples, batch_sampler=sampler, collate_fn=batchify_fn, num_workers=num_workers)
    loader.has_own_seed = seed is not None
    return loader


def _shared_seed(seed: int | None) -> int:
    if seed is not None:
        return seed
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


class Loader(paddle.io.DataLoader):
    """Paddle reads ahead. Here that does not move the sampler, which counts only what the loop has been given."""

    has_own_seed = False

    def __iter__(self) -> Iterator[Any]:
        return self.batch_sampler._handing_out(self._batches())

    def _batches(self) -> Iterator[Any]:
        sampler = self.batch_sampler
        if sampler._batch_count(sampler.consumed_samples):
            yield from self._read_ahead(RestOfEpoch(sampler, sampler.epoch, sampler.consumed_samples), sampler.epoch)

    def _read_ahead(self, indices: Iterable[list[int]], epoch: int) -> Iterator[Any]:
        prefetcher, worker_key = copy.copy(self), (self.batch_sampler.seed, epoch) if self.num_workers else None
        prefetcher.batch_sampler, prefetcher.dataset = indices, range(len(self.dataset))
        prefetcher.collate_fn = partial(_read, self.dataset, self.collate_fn, worker_key)
        # Starting workers draws from NumPy, and a resumed run starts them at another moment.
        state = np.random.get_state() if self.num_workers else None
        batches = paddle.io.DataLoader.__iter__(prefetcher)
        if state is not None:
            np.random.set_state(state)
        for _, batch in batches:
            if isinstance(batch, Exception):
                raise batch
            yield batch


@dataclass(frozen=True)
class RestOfEpoch:
    """What is left of an epoch."""

    sampler: ShardedBatchSampler
    epoch: int
    first: int

    def __iter__(self) -> Iterator[list[int]]:
        return self.sampler._batches(self.epoch, self.first)

    def __len__(self) -> int:
        return self.sampler._batch_count(self.first)


def _read(dataset: Any, collate: Any, worker_key: tuple[int, int] | None, indices: list[int]) -> tuple[np.ndarray, Any]:
    if worker_key:  # Which worker reads a batch depends on where the run began, so each batch has its own seed.
        numbers = np.random.SeedSequence([*worker_key, indices[0]]).generate_state(4)
        np.random.seed(numbers)
        random.seed(numbers.tobytes())
        seed_cpu(int(numbers[0]))
    try:
        batch = (collate or default_collate_fn)([dataset[index] for index in indices])
    except Exception as error:
        if worker_key:
            raise
        batch = error  # Raised here, in Paddle's reading thread, it would leave the training loop waiting for ever.
    # Paddle takes a batch that holds no array, such as a list of texts, for the end of the data.
    return np.zeros(1, "float32"), batch
