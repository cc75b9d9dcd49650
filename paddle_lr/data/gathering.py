"""`gather_predictions`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import arrays, ranks
from ..paddle_internals.dtypes import numbers_of
from .sampler import ShardedBatchSampler, batcher_of


def gather_predictions(values: Any, loader: paddle.io.DataLoader) -> Any:
    """Collect the results of an evaluation from all ranks: one for each sample, in the dataset's order.

    Call it on every rank. All get the same result, without the samples that were repeated to fill the last batches.

    Args:
        values: One result for each sample that this rank got in a pass over `loader`, in that order. It is a list, an
            array or a tensor, or a mapping of such, and the same kind comes back. Tensors inside a list come back as
            arrays, and bfloat16 as float32.
        loader: An evaluation loader from `create_dataloader`.

    Example:
        >>> import paddle_lr
        >>> loader = paddle_lr.create_dataloader([1, 2, 3], "eval", batch_size=2, shard=True)
        >>> paddle_lr.gather_predictions([10 * number for batch in loader for number in batch.tolist()], loader)
        [10, 20, 30]
    """
    if isinstance(values, Mapping):
        keys, *others = ranks.from_every_rank(list(values))
        if any(set(other) != set(keys) for other in others):
            raise ValueError(
                f"the ranks' results have different keys: {shown([keys, *others])}; pass the same keys on every rank"
            )
        return {key: gather_predictions(values[key], loader) for key in keys}
    shares = arrays.gathered(ranks.all_or_none(partial(_share, values, loader)))
    samples, firsts = np.unique(np.concatenate([indices for indices, _ in shares]), return_index=True)
    if len(samples) != len(loader.dataset):
        raise ValueError(
            f"the ranks have results for {len(samples)} of {len(loader.dataset)} samples; "
            "call init_parallel_env() first, and do not use drop_last"
        )
    parts = [results for indices, results in shares if len(indices)]
    if not all(isinstance(part, np.ndarray) for part in parts):
        joined = [result for part in parts for result in part]
        return [joined[index] for index in firsts]
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"the ranks' results have the shapes {sorted(shapes)}; pad them, or pass a list")
    ordered = np.concatenate(parts)[firsts]
    return paddle.to_tensor(ordered, place=values.place) if paddle.is_tensor(values) else ordered


def _share(values: Any, loader: paddle.io.DataLoader) -> tuple[np.ndarray, Any]:
    """Return this rank's samples and their results, without the padding."""
    samples = _samples(loader)
    if len(values) != len(samples):
        raise ValueError(
            f"there are {len(values)} results for the {len(samples)} samples of this rank; "
            "pass one for each sample, with the batches joined"
        )
    count = int((samples >= 0).sum())
    if paddle.is_tensor(values) or isinstance(values, np.ndarray):
        return samples[:count], _on_host(values)[:count]
    return samples[:count], [_on_host(value) for value in values][:count]


def _on_host(value: Any) -> Any:
    return numbers_of(value) if paddle.is_tensor(value) else value


def _samples(loader: paddle.io.DataLoader) -> np.ndarray:
    """Return this rank's sample indices for one pass. The padding, which comes last, is -1."""
    sampler = loader.batch_sampler
    if not isinstance(sampler, ShardedBatchSampler) or sampler.shuffle:
        raise ValueError('gather_predictions needs a dataset with indices, in create_dataloader(mode="eval")')
    batcher = batcher_of(sampler)
    chunks = [rows.ravel() for rows in batcher.positions(0)]
    positions = np.concatenate([np.zeros(0, np.int64), *chunks])
    is_real = positions < len(loader.dataset)
    samples = np.full(len(positions), -1)
    samples[is_real] = batcher.order(0).take(positions[is_real])
    return samples
