"""The loader of an iterable dataset."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle

from ..config import values
from ..config.errors import Place
from .base import BaseLoader, Batch, Position, collated, transformed
from .reading import Job, read_batches
from .stream import Stream


@dataclass
class StreamSampler:
    """A stream's counterpart of an indexed loader's sampler, so that one loop serves both."""

    batch_size: int
    nranks: int
    local_rank: int
    seed: int
    shuffle: bool
    drop_last: bool
    position: Position
    is_requested: bool = False

    @property
    def epoch(self) -> int:
        return self.position.epoch

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless the position is in that epoch already."""
        epoch = values.whole(0)(epoch, Place(("epoch",)))
        if epoch != self.epoch:
            self.position = Position(epoch)
            self.is_requested = True

    def share_of(self, samples: list[Any]) -> list[Any]:
        """Return this rank's share of a round. In training, a round that leaves a rank empty is dropped on all."""
        is_short = len(samples) < self.batch_size * self.nranks
        if (is_short and self.drop_last) or (self.shuffle and len(samples) < self.nranks):
            return []
        size, spare = divmod(len(samples), self.nranks)
        first = self.local_rank * size + min(self.local_rank, spare)
        return samples[first : first + size + (self.local_rank < spare)]


class StreamLoader(BaseLoader):
    batch_sampler: StreamSampler

    def __init__(
        self, dataset: Iterable[Any], sampler: StreamSampler, transform: Any, collate: Any, num_workers: int
    ) -> None:
        super().__init__(range(1), batch_size=1, collate_fn=collate, num_workers=num_workers)
        self.dataset = dataset
        self.batch_sampler = sampler
        self._transform = transform
        self._stream = Stream(dataset, sampler.shuffle)

    def __len__(self) -> int:
        raise TypeError("a stream has no length; give the run max_steps, and count in steps")

    def __iter__(self) -> Iterator[Any]:
        if self.batch_sampler.shuffle:
            return self._training_batches()
        return (batch.data for batch in self.batches_from(Position()))

    def _training_batches(self) -> Iterator[Any]:
        """Yield batches and move the position with each, so that the next loop continues where one was left."""
        sampler = self.batch_sampler
        epoch = sampler.epoch
        reached = None
        while sampler.position is not reached and sampler.epoch <= epoch:  # Until no load has moved it.
            start = sampler.position
            for batch in self.batches_from(start):
                self.counts.count_batch(is_last=batch.is_last)
                reached = batch.position
                self.move_to(reached)
                yield batch.data
                if sampler.position is not reached:
                    break
            else:
                reached = Position(start.epoch + 1)
                sampler.position = reached

    def position(self) -> Position:
        return self.batch_sampler.position

    def move_to(self, position: Position) -> None:
        self.batch_sampler.position = position
        self.batch_sampler.is_requested = False

    def requested_position(self) -> Position | None:
        return self.position() if self.batch_sampler.is_requested else None

    def batches_from(self, start: Position, ignores_signals: bool = False) -> Generator[Batch, None, None]:
        make_batch = partial(_batch_of, self._transform, self.collate_fn)
        pack: Callable[[Any], Any] = list
        if self.num_workers:
            # A queue pickles in a thread of its own, where a failure would leave the loop waiting.
            pack = pickle.dumps
            make_batch = partial(_unpickled, make_batch)
        sent: deque[tuple[int, Position]] = deque()
        failures: list[BaseException] = []

        def jobs() -> Iterator[Job]:
            try:
                sampler = self.batch_sampler
                first = start.samples
                for samples, position in self._shares(start):
                    job = Job(pack(samples), (sampler.seed, start.epoch, first, sampler.local_rank))
                    sent.append((len(samples), position))
                    first = position.samples
                    yield job
            except BaseException as error:  # Paddle would lose it, or hang.
                failures.append(error)

        for data in read_batches(self, jobs(), make_batch, ignores_signals):
            yield Batch(data, *sent.popleft())
        if failures:
            raise failures[0]

    def _shares(self, start: Position) -> Iterator[tuple[list[Any], Position]]:
        """Yield this rank's share of each round, and the position after it. Read one round ahead, to know the last."""
        sampler = self.batch_sampler
        rounds = self._stream.rounds(start, sampler.seed, sampler.batch_size * sampler.nranks)
        samples, position = next(rounds)
        share = sampler.share_of(samples)
        if not share and not start.samples and sampler.shuffle:
            raise ValueError(
                f"the stream gave {len(samples)} samples, which make no batch on each of {sampler.nranks} ranks; "
                "give it more data, or lower batch_size"
            )
        while share:
            samples, next_position = next(rounds, ([], position))
            next_share = sampler.share_of(samples)
            yield share, position if next_share else Position(start.epoch + 1)
            share = next_share
            position = next_position

    def position_state(self, updates: int | None) -> dict[str, Any]:
        sampler = self.batch_sampler
        return {"is_stream": True, "seed": sampler.seed, "streams": self._stream_count(), **sampler.position._asdict()}

    def stage_state(self, saved: Mapping[str, Any], *, reenters: bool) -> Callable[[], None]:
        self._check_saved(saved, is_stream=True)
        position = Position(*(saved[key] for key in Position._fields))
        seed = saved["seed"]
        if position.samples and saved["streams"] != self._stream_count():
            raise ValueError(
                f"it stopped within an epoch of {saved['streams']} streams, and now there are {self._stream_count()}. "
                "With shard=False each rank has a stream of its own; resume on as many ranks as before"
            )

        def restore() -> None:
            self.move_to(position)
            self.batch_sampler.seed = seed

        return restore

    def shared_settings(self) -> dict[str, Any]:
        sampler = self.batch_sampler
        return {"seed": sampler.seed, "batch size": sampler.batch_size} if sampler.nranks > 1 else {}

    def _stream_count(self) -> int:
        return paddle.distributed.get_world_size() if self.batch_sampler.nranks == 1 else 1


def _batch_of(transform: Any, collate: Any, samples: list[Any]) -> Any:
    return collated((transformed(sample, transform) for sample in samples), collate)


def _unpickled(make_batch: Callable[[list[Any]], Any], samples: bytes) -> Any:
    return make_batch(pickle.loads(samples))
