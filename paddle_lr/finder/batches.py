"""Batches from a loader, without moving it."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import paddle

from ..data.base import BaseLoader, Position
from ..data.indexed import IndexedLoader, read_indices
from ..data.sampler import batcher_of
from ..paddle_internals.loaders import copy_with_sampler


@dataclass
class _Tap:
    """A batch sampler that can be turned off."""

    indices: Any
    is_open: bool = True

    def __iter__(self) -> Iterator[list[int]]:
        return takewhile(lambda _: self.is_open, self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def endless_batches(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Return batches for epoch after epoch, without moving `loader`. Close it before the random state is restored."""
    if isinstance(loader, Iterator):
        raise TypeError("loader must be a DataLoader or a list of batches; an iterator would be used up")
    return _endless_batches(loader)


def _endless_batches(loader: Any) -> Generator[Any, None, None]:
    sampler: Any = getattr(loader, "batch_sampler", None)
    if isinstance(loader, paddle.io.DataLoader) and not isinstance(loader, BaseLoader):
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})  # It may have an epoch or a generator.
    for turn in count():
        tap = _Tap(sampler)
        if isinstance(loader, IndexedLoader):
            epoch = sampler.epoch + turn
            tap.indices = batcher_of(sampler).batches(epoch, 0)
            batches = read_indices(loader, tap, epoch)
        elif isinstance(loader, BaseLoader):
            tap.is_open = False
            batches = (batch.data for batch in loader.batches_from(Position(sampler.epoch + turn)))
        elif isinstance(loader, paddle.io.DataLoader) and sampler is not None:
            batches = iter(copy_with_sampler(loader, tap))
        else:
            tap.is_open = False
            batches = iter(loader)
        is_empty = True
        try:
            for batch in batches:
                is_empty = False
                yield batch
        finally:
            # Paddle's reading thread would keep drawing random numbers, so it is led to its end.
            if tap.is_open:
                tap.is_open = False
                with suppress(Exception):
                    for _ in batches:
                        pass
        if is_empty:
            raise ValueError("the loader gives no batch; check its dataset")
