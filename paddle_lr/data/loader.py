"""`create_dataloader`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place
from ..distributed import ranks
from ..paddle_internals.fleet import data_rank_and_count
from .base import BaseLoader, Position
from .indexed import IndexedLoader, Transformed
from .sampler import ShardedBatchSampler
from .stream_loader import StreamLoader, StreamSampler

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
    weights: Sequence[float] | np.ndarray | None = None,
) -> paddle.io.DataLoader:
    """Batch a list, a map-style dataset or a stream. The dataset is not changed.

    Args:
        dataset: Anything with a length and indices, or anything that can be iterated again and again.
        mode: `"train"` or `"training"` is reshuffled each epoch and sharded over the ranks. Any other, such as
            `"eval"`, gives every sample in order.
        batch_size: The samples in one rank's batch.
        batchify_fn: Makes a batch of a list of samples.
        trans_fn: Is applied to a copy of each sample as it is read.
        seed: The same on all ranks. Without it, the order follows `set_seed` on rank 0, and all must make this call.
        num_workers: Processes that prepare batches ahead.
        shard: Whether to split the data over the ranks, whatever the mode. See `gather_predictions`.
        drop_last: Leave out a last batch that is short.
        lengths: A number for each sample. Similar ones then share a batch.
        weights: A number for each sample. An epoch is then `len(dataset)` draws with replacement.

    Example:
        >>> import paddle_lr
        >>> loader = paddle_lr.create_dataloader([10, 20, 30], batch_size=3, seed=0, weights=[0, 1, 0])
        >>> [batch.tolist() for batch in loader]
        [[20, 20, 20]]
    """
    is_stream = _is_stream(dataset)
    num_workers = values.whole(0)(num_workers, Place(("num_workers",)))
    if not isinstance(mode, str):
        raise TypeError(f"mode must be a string such as 'train' or 'eval', got {mode!r}")
    is_training = mode.lower() in ("train", "training")
    if "train" in mode.lower() and not is_training:
        raise ValueError(
            f"mode {mode!r} could mean training or evaluation; write 'train' to shuffle and shard, or else 'eval'"
        )
    if is_stream and not (lengths is None and weights is None):
        raise ValueError(
            "lengths and weights need a dataset with indices; mix streams with datasets.interleave_datasets"
        )
    is_sharded = is_training if shard is None else shard
    rank, count = data_rank_and_count() if is_sharded else (0, 1)
    has_given_seed = seed is not None
    seed = _shared_seed(seed) if is_training else seed or 0
    seed = values.whole(0)(seed, Place(("seed",)))
    loader: BaseLoader
    if is_stream:
        batch_size = values.whole(1)(batch_size, Place(("batch_size",)))
        drop_last = values.flag(drop_last, Place(("drop_last",)))
        stream_sampler = StreamSampler(batch_size, count, rank, seed, is_training, drop_last, Position())
        loader = StreamLoader(dataset, stream_sampler, trans_fn, batchify_fn, num_workers)
    else:
        samples = Transformed(dataset, trans_fn)
        sampler = ShardedBatchSampler(
            samples, batch_size, count, rank, is_training, drop_last, seed=seed, lengths=lengths, weights=weights
        )
        loader = IndexedLoader(samples, batch_sampler=sampler, collate_fn=batchify_fn, num_workers=num_workers)
        loader.may_be_saved_unshuffled = mode.lower() == "training"
    loader.has_given_seed = has_given_seed
    return loader


def _is_stream(dataset: Any) -> bool:
    name = type(dataset).__name__
    if isinstance(dataset, (paddle.io.Sampler, paddle.io.DataLoader)):
        raise TypeError(f"dataset must be the samples, not a {name}; for weighted sampling, pass weights= beside them")
    if (
        hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, paddle.io.IterableDataset)
    ):
        return False
    if not isinstance(dataset, Iterable) or isinstance(dataset, (Iterator, Set)):
        raise TypeError(
            "dataset must be a list, a map-style dataset, or a stream whose __iter__ gives the same samples in the "
            f"same order each time it is called; got {name}"
        )
    return True


def _shared_seed(seed: int | None) -> int:
    if seed is not None:
        return seed
    if paddle.distributed.get_world_size() > 1 and not ranks.are_connected():
        return 0  # The ranks cannot ask each other yet, and a constant is all that they share.
    return ranks.from_every_rank(int(np.random.randint(_SEEDS, dtype=np.int64)))[0]
