"""`ShardedBatchSampler`: one rank's batches of an epoch's order, and how far they have been handed out."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place, shown
from ..paddle_internals.fleet import data_rank_and_count
from .order import Order

_Batch = TypeVar("_Batch")
_POSITIONS_AT_ONCE = 2**16
_MOST_LOOKS = 8


@dataclass(eq=False)
class _Pass:
    """One iteration. It began at the sample `first` of `epoch`."""

    epoch: int
    first: int
    batches: int = 0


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

    epoch: int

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
        own_rank, rank_count = data_rank_and_count()
        count = _whole(rank_count if num_replicas is None else num_replicas, "num_replicas", 1)
        if (rank := _whole(own_rank if rank is None else rank, "rank")) >= count:
            raise ValueError(f"rank must be below num_replicas, which is {count}; got {rank}")
        shuffle, drop_last = values.flag(shuffle, Place(("shuffle",))), values.flag(drop_last, Place(("drop_last",)))
        super().__init__(dataset, _whole(batch_size, "batch_size", 1), count, rank, shuffle, drop_last)
        self.seed, self.pad = _whole(seed, "seed"), values.flag(pad, Place(("pad",)))
        self.consumed_samples = 0
        self._size = len(dataset)
        self._lengths = None if lengths is None else _numbers(lengths, "lengths", self._size)
        self._cumulative_weights = None if weights is None else _cumulative(weights, self._size, shuffle)
        self._open: list[_Pass] = []
        self._left: _Pass | None = None
        self._peeked: _Pass | None = None
        self._restored: tuple[int, int] | None = None
        self._is_requested = False
        self._looks = 0
        # A loaded position may be within an epoch that the saved run did not shuffle.
        self._unshuffled_epoch: int | None = None
        if not self._size:
            raise ValueError("the dataset is empty; check its path and its filters")
        if drop_last and not len(self):
            raise ValueError(
                f"with drop_last, {self._size} samples make no batch of {batch_size} on each of {count} ranks; "
                "lower batch_size or turn drop_last off"
            )

    def __len__(self) -> int:
        """The batches of a whole epoch, wherever the position is."""
        return self._batch_count(0)

    def __iter__(self) -> Iterator[list[int]]:
        return self._handing_out(self._batches(self.epoch, self.consumed_samples))

    def set_epoch(self, epoch: int, consumed_samples: int = 0) -> None:
        """Go to a position in the data. It holds until that epoch is finished, also after a later `set_epoch(epoch)`.

        Args:
            epoch: The epoch, from 0.
            consumed_samples: How many of its samples to skip, counted over all ranks together.
        """
        epoch, consumed = _whole(epoch, "epoch"), _whole(consumed_samples, "consumed_samples")
        if consumed > -(-self._size // self._round) * self._round:
            raise ValueError(f"consumed_samples counts within one epoch of {self._size} samples; got {consumed}")
        if consumed:
            self._move_to(epoch, consumed)
        elif self._restored == (epoch, self._size):  # Saved after the last batch, and the loop comes back to its epoch.
            self._move_to(*self._restored)
        elif epoch != self.epoch:
            if self._restored:
                warnings.warn(
                    f"set_epoch({epoch}) drops the restored position in epoch {self.epoch}; "
                    "start the loop at loader.batch_sampler.epoch",
                    stacklevel=2,
                )
            self._move_to(epoch, 0)
        else:
            self._left = None
        self._is_requested = True

    def _move_to(self, epoch: int, consumed: int) -> None:
        self.epoch, self.consumed_samples = epoch, min(consumed, self._size)
        self._left = self._peeked = self._restored = None
        self._is_requested, self._looks = False, 0

    @contextmanager
    def _after_left_epoch(self) -> Iterator[None]:
        """For a loop of our loader, which first ends an epoch that was left early. A look at one batch does not."""
        left, consumed, looks = self._left, self.consumed_samples, self._looks
        if left:
            self._move_to(left.epoch + 1, 0)
            self._looks = looks
        try:
            yield
        finally:
            if self._looks > looks:
                if left:
                    self.epoch, self.consumed_samples, self._left, self._peeked = left.epoch, consumed, left, None
                if self._looks == _MOST_LOOKS and self.shuffle and len(self) > 1:
                    warnings.warn(
                        f"{_MOST_LOOKS} loops in a row have taken only the loader's first batch, which is the same "
                        "each time, as with next(iter(loader)); to train, write `for batch in loader`",
                        stacklevel=2,
                    )

    def _restore(self, seed: int, epoch: int, consumed: int, *, reenters: bool) -> None:
        """With `reenters`, a finished epoch comes once more, empty, for the sake of the code after its loop."""
        self._move_to(*((epoch, consumed) if consumed < self._size or reenters else (epoch + 1, 0)))
        self.seed, self._restored, self._open = seed, (epoch, consumed), []

    def _progress(self, updates: int | None) -> tuple[int, int]:
        """The epoch, and its samples that training has had. The scheduler's `updates` tell training from a peek."""

        def is_counted(own: _Pass) -> bool:
            return updates == own.epoch * len(self) + own.first // self._round + own.batches

        def is_present(own: _Pass) -> bool:
            has_just_ended = self._reached(own) == (self.epoch - 1, self._size) and not self.consumed_samples
            return has_just_ended or (own.epoch, own.first) == (self.epoch, self.consumed_samples)

        def is_a_peek(own: _Pass) -> bool:
            return own.batches == 1 and not is_counted(own) and (own is self._peeked or updates == 0)

        latest_first = filter(None, (*reversed(self._open), self._left, self._peeked))
        passes = [own for own in latest_first if is_present(own) and not is_a_peek(own)]
        return self._reached(max(passes, key=is_counted)) if passes else (self.epoch, self.consumed_samples)

    def _reached(self, own: _Pass) -> tuple[int, int]:
        is_whole = own.batches == self._batch_count(own.first)
        return own.epoch, self._size if is_whole else own.first + own.batches * self._round

    def _handing_out(self, batches: Iterable[_Batch]) -> Generator[_Batch, None, None]:
        """Count `batches` as they leave. One alone may be a peek, so it ends an epoch only with its loop."""
        own, count = _Pass(self.epoch, self.consumed_samples), self._batch_count(self.consumed_samples)
        open_passes = self._open
        open_passes.append(own)
        try:
            for batch in batches:
                own.batches += 1
                open_passes.sort(key=lambda other: other is own)  # The last to advance is last.
                if own.batches == 2:
                    self._begin()
                if own.batches == count > 1:
                    self._finish(own)
                yield batch
            if count <= 1:
                self._finish(own)
        finally:
            open_passes.remove(own)
            if open_passes is self._open and own.epoch == self.epoch:
                if own.batches == 1:
                    self._peeked = own
                    self._looks += 1
                elif 1 < own.batches < count:
                    self._left = own

    def _begin(self) -> None:
        # Only under Paddle's own loader, where a look at one batch cannot be told from training.
        if self._left and self.shuffle:
            warnings.warn(
                f"epoch {self.epoch} was left early and starts over in the same order; "
                "call loader.batch_sampler.set_epoch(epoch) at the start of each epoch",
                stacklevel=3,
            )
        self._left = self._peeked = self._restored = None
        self._is_requested, self._looks = False, 0

    def _finish(self, own: _Pass) -> None:
        if own.epoch == self.epoch:
            self._move_to(own.epoch + 1, 0)

    @property
    def _round(self) -> int:
        return self.batch_size * self.nranks

    def _split(self, first: int) -> tuple[int, range]:
        """From the position `first` on: the number of whole rounds, and this rank's positions in a last short one."""
        rounds, rest = divmod(self._size - first + self._padding(first), self._round)
        share, spare = divmod(0 if self.drop_last else rest, self.nranks)
        start = first + rounds * self._round + self.local_rank * share + min(self.local_rank, spare)
        return rounds, range(start, start + share + (self.local_rank < spare))

    def _padding(self, first: int) -> int:
        return (first - self._size) % self.nranks if self.pad else 0

    def _batch_count(self, first: int) -> int:
        rounds, last = self._split(first)
        return rounds + bool(last)

    def _positions(self, first: int) -> Iterator[np.ndarray]:
        """This rank's positions, a few batches at a time and a row for each. Those past the end are padding."""
        rounds, last = self._split(first)
        own = first + self.local_rank * self.batch_size + np.arange(self.batch_size if rounds else 0)
        at_once = max(1, _POSITIONS_AT_ONCE // self._round)
        for start in range(0, rounds, at_once):
            yield np.arange(start, min(start + at_once, rounds))[:, None] * self._round + own
        if last:
            yield np.array([last])

    def _shuffles(self, epoch: int) -> bool:
        return self.shuffle and epoch != self._unshuffled_epoch

    def _order(self, epoch: int) -> Order:
        return Order(
            self._size, self.seed if self._shuffles(epoch) else None, epoch, self._lengths, self._cumulative_weights
        )

    def _batches(self, epoch: int, first: int) -> Iterator[list[int]]:
        """Changes nothing, so it may be read ahead."""
        order, padding = self._order(epoch), self._padding(first)
        repeats = (epoch * padding + np.arange(padding)) % self._size
        repeated = replace(order, lengths=None).take(repeats)  # They may wrap around, and need no sorting.
        for positions in self._positions(first):
            is_padding, samples = positions >= self._size, np.empty_like(positions)
            samples[~is_padding] = order.take(positions[~is_padding])
            samples[is_padding] = repeated[positions[is_padding] - self._size]
            yield from samples.tolist()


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
