"""One rank's batches of an epoch's order, and how far they have been handed out."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from .order import Order

_Item = TypeVar("_Item")
_POSITIONS_AT_ONCE = 2**16
_MOST_PEEKS = 8


@dataclass(eq=False)
class Loop:
    """One iteration over the batches. It began at the sample `first` of `epoch`."""

    epoch: int
    first: int
    batches: int = 0


@dataclass(eq=False)
class Batcher:
    """The order of the batches and the position in it, which a `ShardedBatchSampler` shares with its loader.

    A round is one batch on each rank. A peek is a loop that takes only one batch, such as `next(iter(loader))`.
    """

    size: int
    batch_size: int
    nranks: int
    local_rank: int
    shuffle: bool
    drop_last: bool
    seed: int
    pad: bool
    lengths: np.ndarray | None
    cumulative_weights: np.ndarray | None

    epoch: int = 0
    consumed_samples: int = 0
    # Whether `set_epoch` was the last to set the position.
    is_requested: bool = False
    # The epoch and the consumed samples of a load, until training continues from there.
    restored: tuple[int, int] | None = None
    # A loaded position may be within an epoch that the saved run did not shuffle.
    unshuffled_epoch: int | None = None
    open_loops: list[Loop] = field(default_factory=list)
    abandoned_loop: Loop | None = None
    last_peek: Loop | None = None
    peek_count: int = 0

    @property
    def round_size(self) -> int:
        return self.batch_size * self.nranks

    def batch_count(self, first: int = 0) -> int:
        """Return the number of this rank's batches from the position `first` to the end of an epoch."""
        rounds, last = self.split(first)
        return rounds + bool(last)

    def split(self, first: int) -> tuple[int, range]:
        """Return the number of whole rounds from `first` on, and this rank's positions in a last short one."""
        rounds, rest = divmod(self.size - first + self._padding(first), self.round_size)
        share, spare = divmod(0 if self.drop_last else rest, self.nranks)
        start = first + rounds * self.round_size + self.local_rank * share + min(self.local_rank, spare)
        return rounds, range(start, start + share + (self.local_rank < spare))

    def positions(self, first: int) -> Iterator[np.ndarray]:
        """Yield this rank's positions, a few batches at a time and a row for each. Those past the end are padding."""
        rounds, last = self.split(first)
        first_batch = first + self.local_rank * self.batch_size + np.arange(self.batch_size if rounds else 0)
        at_once = max(1, _POSITIONS_AT_ONCE // self.round_size)
        for start in range(0, rounds, at_once):
            yield np.arange(start, min(start + at_once, rounds))[:, None] * self.round_size + first_batch
        if last:
            yield np.array([last])

    def shuffles(self, epoch: int) -> bool:
        return self.shuffle and epoch != self.unshuffled_epoch

    def order(self, epoch: int) -> Order:
        seed = self.seed if self.shuffles(epoch) else None
        return Order(self.size, seed, epoch, self.lengths, self.cumulative_weights)

    def batches(self, epoch: int, first: int) -> Iterator[list[int]]:
        """Yield the indices of each batch from `first` on. This changes nothing, so it may be read ahead."""
        order = self.order(epoch)
        padding = self._padding(first)
        repeats = (epoch * padding + np.arange(padding)) % self.size
        repeated = replace(order, lengths=None).take(repeats)  # They may wrap around, and need no sorting.
        for positions in self.positions(first):
            is_padding = positions >= self.size
            samples = np.empty_like(positions)
            samples[~is_padding] = order.take(positions[~is_padding])
            samples[is_padding] = repeated[positions[is_padding] - self.size]
            yield from samples.tolist()

    def _padding(self, first: int) -> int:
        return (first - self.size) % self.nranks if self.pad else 0

    def move_to(self, epoch: int, consumed: int) -> None:
        self.epoch = epoch
        self.consumed_samples = min(consumed, self.size)
        self._forget_history()

    def request(self, epoch: int, consumed: int) -> None:
        """Go to the position that the user gave to `set_epoch`."""
        rounds = -(-self.size // self.round_size)
        if consumed > rounds * self.round_size:
            raise ValueError(f"consumed_samples counts within one epoch of {self.size} samples; got {consumed}")
        if consumed:
            self.move_to(epoch, consumed)
        elif self.restored == (epoch, self.size):  # Saved after the last batch, and the loop comes back to its epoch.
            self.move_to(epoch, self.size)
        elif epoch != self.epoch:
            if self.restored:
                warnings.warn(
                    f"set_epoch({epoch}) drops the restored position in epoch {self.epoch}; "
                    "start the loop at loader.batch_sampler.epoch",
                    stacklevel=3,
                )
            self.move_to(epoch, 0)
        else:
            self.abandoned_loop = None
        self.is_requested = True

    def restore(self, seed: int, epoch: int, consumed: int, *, reenters: bool) -> None:
        """Go to a saved position. With `reenters`, a finished epoch comes again, empty, for the code after its loop."""
        if consumed < self.size or reenters:
            self.move_to(epoch, consumed)
        else:
            self.move_to(epoch + 1, 0)
        self.seed = seed
        self.restored = (epoch, consumed)
        self.open_loops = []

    def progress(self, updates: int | None) -> tuple[int, int]:
        """Return the epoch, and its samples that training has had. The scheduler's `updates` tell that from a peek."""

        def is_counted(loop: Loop) -> bool:
            return updates == loop.epoch * self.batch_count() + loop.first // self.round_size + loop.batches

        def is_current(loop: Loop) -> bool:
            has_just_ended = self._reached(loop) == (self.epoch - 1, self.size) and not self.consumed_samples
            return has_just_ended or (loop.epoch, loop.first) == (self.epoch, self.consumed_samples)

        def is_peek(loop: Loop) -> bool:
            return loop.batches == 1 and not is_counted(loop) and (loop is self.last_peek or updates == 0)

        latest_first = (*reversed(self.open_loops), self.abandoned_loop, self.last_peek)
        loops = [loop for loop in latest_first if loop and is_current(loop) and not is_peek(loop)]
        if not loops:
            return self.epoch, self.consumed_samples
        return self._reached(max(loops, key=is_counted))

    @contextmanager
    def after_abandoned_epoch(self) -> Iterator[None]:
        """End an epoch that was left early, before a new loop of our loader. Undo that if the loop is only a peek."""
        abandoned = self.abandoned_loop
        consumed = self.consumed_samples
        peek_count = self.peek_count
        if abandoned:
            self.move_to(abandoned.epoch + 1, 0)
            self.peek_count = peek_count
        try:
            yield
        finally:
            if self.peek_count > peek_count:
                if abandoned:
                    self.epoch = abandoned.epoch
                    self.consumed_samples = consumed
                    self.abandoned_loop = abandoned
                    self.last_peek = None
                if self.peek_count == _MOST_PEEKS and self.shuffle and self.batch_count() > 1:
                    warnings.warn(
                        f"{_MOST_PEEKS} loops in a row have taken only the loader's first batch, which is the same "
                        "each time, as with next(iter(loader)); to train, write `for batch in loader`",
                        stacklevel=2,
                    )

    def track(self, batches: Iterable[_Item]) -> Generator[_Item, None, None]:
        """Yield `batches` and count them. One alone may be a peek, so it ends an epoch only when its loop ends."""
        loop = Loop(self.epoch, self.consumed_samples)
        count = self.batch_count(self.consumed_samples)
        open_loops = self.open_loops
        open_loops.append(loop)
        try:
            for batch in batches:
                loop.batches += 1
                open_loops.sort(key=lambda other: other is loop)  # The last to advance is last.
                if loop.batches == 2:
                    self._begin_training()
                if count > 1 and loop.batches == count:
                    self._finish_epoch(loop)
                yield batch
            if count <= 1:
                self._finish_epoch(loop)
        finally:
            open_loops.remove(loop)
            if open_loops is self.open_loops and loop.epoch == self.epoch:
                if loop.batches == 1:
                    self.last_peek = loop
                    self.peek_count += 1
                elif 1 < loop.batches < count:
                    self.abandoned_loop = loop

    def _reached(self, loop: Loop) -> tuple[int, int]:
        if loop.batches == self.batch_count(loop.first):
            return loop.epoch, self.size
        return loop.epoch, loop.first + loop.batches * self.round_size

    def _begin_training(self) -> None:
        # Only under Paddle's own loader, where a peek cannot be told from training.
        if self.abandoned_loop and self.shuffle:
            warnings.warn(
                f"epoch {self.epoch} was left early and starts over in the same order; "
                "call loader.batch_sampler.set_epoch(epoch) at the start of each epoch",
                stacklevel=3,
            )
        self._forget_history()

    def _finish_epoch(self, loop: Loop) -> None:
        if loop.epoch == self.epoch:
            self.move_to(loop.epoch + 1, 0)

    def _forget_history(self) -> None:
        self.is_requested = False
        self.restored = None
        self.abandoned_loop = None
        self.last_peek = None
        self.peek_count = 0
