"""`ShardedBatchSampler`: the face that a `Batcher` shows to users and to Paddle."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place, shown
from ..paddle_internals.fleet import data_rank_and_count
from .batcher import Batcher


def _forwarded(name: str) -> Any:
    """Return a property that reads and writes the attribute `name` of a sampler's batcher."""

    def read(sampler: ShardedBatchSampler) -> Any:
        return getattr(batcher_of(sampler), name)

    def write(sampler: ShardedBatchSampler, value: Any) -> None:
        setattr(batcher_of(sampler), name, value)

    return property(read, write)


class ShardedBatchSampler(paddle.io.DistributedBatchSampler):
    """The batches of one rank, in an order that depends only on `seed` and the epoch. `create_dataloader` uses it.

    It is a `paddle.io.DistributedBatchSampler`. The ranks take one batch each in turn, and divide the last samples
    evenly. In Paddle's own `DataLoader`, call `set_epoch` at the start of each epoch.

    Args:
        dataset: Anything with a length.
        batch_size: The samples in one rank's batch.
        num_replicas: The number of ranks that read different data. By default all; under fleet, its data-parallel ones.
        rank: This rank's number among them.
        shuffle: Use a new random order in each epoch.
        drop_last: Leave out a last batch that is short.
        seed: The same on all ranks.
        pad: Repeat up to `num_replicas - 1` samples, so that all ranks get equally many.
        lengths: A number for each sample. Similar ones then share a batch.
        weights: A number for each sample. An epoch is then `len(dataset)` draws with replacement.

    Example:
        >>> import paddle_lr
        >>> list(paddle_lr.ShardedBatchSampler(range(8), batch_size=2, num_replicas=2, rank=1))
        [[2, 3], [6, 7]]
    """

    epoch: int = _forwarded("epoch")
    consumed_samples: int = _forwarded("consumed_samples")
    batch_size: int = _forwarded("batch_size")
    nranks: int = _forwarded("nranks")
    local_rank: int = _forwarded("local_rank")
    shuffle: bool = _forwarded("shuffle")
    drop_last: bool = _forwarded("drop_last")
    seed: int = _forwarded("seed")
    pad: bool = _forwarded("pad")

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        *,
        seed: int = 0,
        pad: bool = True,
        lengths: Sequence[float] | np.ndarray | None = None,
        weights: Sequence[float] | np.ndarray | None = None,
    ) -> None:
        default_rank, default_count = data_rank_and_count()
        count = _whole(default_count if num_replicas is None else num_replicas, "num_replicas", 1)
        rank = _whole(default_rank if rank is None else rank, "rank")
        if rank >= count:
            raise ValueError(f"rank must be below num_replicas, which is {count}; got {rank}")
        shuffle = values.flag(shuffle, Place(("shuffle",)))
        drop_last = values.flag(drop_last, Place(("drop_last",)))
        size = len(dataset)
        # First, as Paddle's constructor writes the forwarded attributes.
        self._batcher = Batcher(
            size=size,
            batch_size=_whole(batch_size, "batch_size", 1),
            nranks=count,
            local_rank=rank,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=_whole(seed, "seed"),
            pad=values.flag(pad, Place(("pad",))),
            lengths=None if lengths is None else _numbers(lengths, "lengths", size),
            cumulative_weights=None if weights is None else _cumulative(weights, size, shuffle),
        )
        super().__init__(dataset, self.batch_size, count, rank, shuffle, drop_last)
        if not size:
            raise ValueError("the dataset is empty; check its path and its filters")
        if drop_last and not len(self):
            raise ValueError(
                f"with drop_last, {size} samples make no batch of {batch_size} on each of {count} ranks; "
                "lower batch_size or turn drop_last off"
            )

    def __len__(self) -> int:
        """The batches of a whole epoch, wherever the position is."""
        return self._batcher.batch_count()

    def __iter__(self) -> Iterator[list[int]]:
        return self._batcher.track(self._batcher.batches(self.epoch, self.consumed_samples))

    def __copy__(self) -> ShardedBatchSampler:
        """A copy has a position of its own."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _batcher=copy.copy(self._batcher))
        return twin

    def set_epoch(self, epoch: int, consumed_samples: int = 0) -> None:
        """Go to a position in the data. It holds until that epoch is finished, also after a later `set_epoch(epoch)`.

        Args:
            epoch: The epoch, from 0.
            consumed_samples: How many of its samples to skip, counted over all ranks together.
        """
        self._batcher.request(_whole(epoch, "epoch"), _whole(consumed_samples, "consumed_samples"))


def batcher_of(sampler: ShardedBatchSampler) -> Batcher:
    return sampler._batcher  # noqa: SLF001 (Users see the sampler, so its batcher cannot be a public attribute.)


def _whole(value: Any, name: str, minimum: int = 0) -> int:
    return values.whole(minimum)(value, Place((name,)))


def _numbers(given: Any, name: str, size: int) -> np.ndarray:
    array = np.array(given)
    if array.shape != (size,):
        raise ValueError(f"{name} must have one number for each of the {size} samples; got {shown(given)}")
    if array.dtype.kind not in "iuf" or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be finite numbers that are not negative; got {shown(given)}")
    return array


def _cumulative(weights: Any, size: int, shuffle: bool) -> np.ndarray:
    array = _numbers(weights, "weights", size).astype("float64")
    if not shuffle:
        raise ValueError("weights draw samples at random, which needs the mode 'train', or shuffle=True")
    if not array.any():
        raise ValueError("weights are all 0, so no sample can be drawn; give some a weight above 0")
    return np.cumsum(array / array.max())
