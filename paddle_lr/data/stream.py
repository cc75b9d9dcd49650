"""Reading an iterable dataset in rounds of one batch for each rank, from any position."""

from __future__ import annotations

import copy
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np

from .base import Position


class Stream:
    """Every rank reads all of it, in its main process.

    So a position is one cursor, which means the same under any number of ranks and workers.
    """

    def __init__(self, dataset: Any, is_training: bool) -> None:
        self._dataset = dataset
        self._is_training = is_training
        self._setter = next((name for name in ("load_state_dict", "set_state_dict") if hasattr(dataset, name)), "")
        self.has_cursor = bool(self._setter) and hasattr(dataset, "state_dict")
        # Hugging Face's cursor is where its last iterator stands, and one that was loaded holds for all later ones.
        self._is_hugging_faces = isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
        is_rewound = self.has_cursor and not self._is_hugging_faces
        self._first_cursor = copy.deepcopy(self._dataset.state_dict()) if is_rewound else None

    def rounds(self, start: Position, seed: int, size: int) -> Iterator[tuple[list[Any], Position]]:
        """Lists of `size` samples, each with the position after it. The last one is shorter, and may be empty."""
        saved = start.stream if self.has_cursor else None
        generators = _Generators(saved["random"] if saved else _seeded(seed, start.epoch))
        with generators.in_use():
            dataset, samples = self._opened(start.epoch if self._is_training else None, saved)
            if start.samples and not saved:
                _skip(samples, start.samples)
        position = start
        while True:
            with generators.in_use():
                taken = list(islice(samples, size))
            cursor = (
                {"cursor": copy.deepcopy(dataset.state_dict()), "random": generators.state} if self.has_cursor else None
            )
            position = Position(start.epoch, position.samples + len(taken), position.batches + 1, cursor)
            yield taken, position
            if len(taken) < size:
                return

    def _opened(self, epoch: int | None, saved: Any) -> tuple[Any, Iterator[Any]]:
        """The object that has the cursor, and its samples."""
        dataset = self._dataset
        if self._is_hugging_faces:
            dataset = copy.copy(dataset)
            dataset.__dict__ = dict(vars(dataset))  # Its copies share that.
        if self._first_cursor is not None and not saved:
            getattr(dataset, self._setter)(copy.deepcopy(self._first_cursor))
        if epoch is not None and hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if saved:
            getattr(dataset, self._setter)(copy.deepcopy(saved["cursor"]))
        # After `take` or `skip`, Hugging Face refuses to read its files in the order of a later epoch.
        refusal = getattr(sys.modules.get("datasets.iterable_dataset"), "DataSourcesShufflingDisallowed", ())
        try:
            samples = iter(dataset)
            return dataset, chain(list(islice(samples, 1)), samples)
        except refusal:
            if not epoch:
                raise
            return self._opened(0, saved)


def _skip(samples: Iterator[Any], count: int) -> None:
    warnings.warn(
        f"the stream has no cursor, so the loader reads it from its start and skips {count:,} samples; "
        "give the dataset state_dict() and load_state_dict() to go on at once",
        stacklevel=2,
    )
    if (found := sum(1 for _ in islice(samples, count))) < count:
        raise ValueError(
            f"the stream has {found:,} samples, but the run had read {count:,}; it must give the same data"
        )


class _Generators:
    """The global generators, as a stream sees them. It may shuffle with them, and all ranks must read one order."""

    def __init__(self, state: Any) -> None:
        self.state = state

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _swapped(self.state)
        try:
            yield
        finally:
            self.state = _swapped(outer)


def _seeded(seed: int, epoch: int) -> Any:
    numbers = np.random.SeedSequence([seed, epoch]).generate_state(4)
    return random.Random(numbers.tobytes()).getstate(), np.random.RandomState(numbers).get_state()


def _swapped(state: Any) -> Any:
    before = random.getstate(), np.random.get_state()
    (version, words, gaussian), numpys = state
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(numpys))
    return before
