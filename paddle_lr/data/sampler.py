"""Batches of indices, shuffled and sharded over the ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sized

import numpy as np
import paddle


class ShardedBatchSampler(paddle.io.DistributedBatchSampler):
    """This rank's share of an order that depends on `seed` and the epoch alone.

    Paddle's `Model.fit` and PaddleNLP's `Trainer` call `set_epoch` only on subclasses of this parent.
    """

    def __init__(self, dataset: Sized, batch_size: int, *, seed: int) -> None:
        ranks, rank = paddle.distributed.get_world_size(), paddle.distributed.get_rank()
        super().__init__(dataset, batch_size, ranks, rank, shuffle=True)
        self.seed = seed

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.epoch
        order = np.random.RandomState([self.seed, epoch]).permutation(len(self.dataset))
        # A rank with fewer batches would leave the others waiting, so the order wraps around to fill the last round.
        shard = order.take(np.arange(self.local_rank, self.total_size, self.nranks), mode="wrap")
        for first in range(0, len(shard), self.batch_size):
            if first + self.batch_size >= len(shard):
                self.set_epoch(epoch + 1)
            yield shard[first : first + self.batch_size].tolist()
