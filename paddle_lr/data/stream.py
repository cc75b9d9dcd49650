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

from ..paddle_internals.generators import cpu_generator, drawing_on_cpu, seed_cpu
from ..paddle_internals.hugging_face import has_shuffle_buffer
from . import global_random
from .base import Position

_NO_CURSOR = "cannot save its position", "give the dataset state_dict() and load_state_dict()"
_BUFFER = (
    "has a shuffle buffer, which its state_dict() does not hold",
    "shuffle the files beforehand, and not the stream,",
)


class Stream:
    """An iterable dataset that every rank reads whole, in its main process.

    So a position is one cursor, which means the same under any number of ranks and workers.
    """

    def __init__(self, dataset: Any, is_training: bool) -> None:
        self._dataset = dataset
        self._is_training = is_training
        self._setter = next((name for name in ("load_state_dict", "set_state_dict") if hasattr(dataset, name)), "")
        # Hugging Face's cursor is where its last iterator stands, and one that was loaded holds for all later ones.
        self._is_hugging_face = isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
        self._has_buffer = self._is_hugging_face and has_shuffle_buffer(dataset)
        self.has_cursor = bool(self._setter) and hasattr(dataset, "state_dict") and not self._has_buffer
        is_rewound = self.has_cursor and not self._is_hugging_face
        self._first_cursor = copy.deepcopy(self._dataset.state_dict()) if is_rewound else None

    def rounds(self, start: Position, seed: int, size: int) -> Iterator[tuple[list[Any], Position]]:
        """Yield lists of `size` samples, each with the position after it. The last is shorter, and may be empty."""
        saved = start.stream if self.has_cursor else None
        generators = _Generators(seed, start.epoch, saved and saved["random"])
        with generators.in_use():
            dataset, samples = self._opened(start.epoch if self._is_training else None, saved)
            if start.samples and not saved:
                self._skip(samples, start.samples)
        # A stream that draws only when it opens, as for a shuffle, must draw the same when it opens again.
        opening_state = None if saved and saved["random"] else _comparable(generators.state)
        position = start
        while True:
            with generators.in_use():
                taken = list(islice(samples, size))
            cursor = None
            if self.has_cursor and position.samples + len(taken) > 1:  # One sample does not show which kind it is.
                state = None if _comparable(generators.state) == opening_state else generators.state
                cursor = {"cursor": copy.deepcopy(dataset.state_dict()), "random": state}
            position = Position(start.epoch, position.samples + len(taken), position.batches + 1, cursor)
            yield taken, position
            if len(taken) < size:
                return

    def _skip(self, samples: Iterator[Any], count: int) -> None:
        if not self.has_cursor:
            cause, remedy = _BUFFER if self._has_buffer else _NO_CURSOR
            warnings.warn(
                f"the stream {cause}, so the loader reads it from its start and skips {count:,} samples; "
                f"{remedy} to continue at once",
                stacklevel=2,
            )
        found = sum(1 for _ in islice(samples, count))
        if found < count:
            raise ValueError(
                f"the stream has {found:,} samples, but the run had read {count:,}; it must give the same data"
            )

    def _opened(self, epoch: int | None, saved: Any) -> tuple[Any, Iterator[Any]]:
        """Open the stream, and return the object that has the cursor, and its samples."""
        dataset = self._dataset
        if self._is_hugging_face:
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


class _Generators:
    """The global generators, as a stream sees them. It may shuffle with them, and all ranks must read one order."""

    def __init__(self, seed: int, epoch: int, saved: Any) -> None:
        numbers = np.random.SeedSequence([seed, epoch]).generate_state(4)
        self.state = saved or (random.Random(numbers.tobytes()).getstate(), np.random.RandomState(numbers).get_state())
        # Not every build can save Paddle's, so it starts as at the epoch's start.
        outer = cpu_generator().get_state()
        seed_cpu(int(numbers[0]))
        self._paddle_state = _swap_paddle_state(outer)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer_state = _swap_state(self.state)
        outer_paddle_state = _swap_paddle_state(self._paddle_state)
        try:
            with drawing_on_cpu():
                yield
        finally:
            self.state = _swap_state(outer_state)
            self._paddle_state = _swap_paddle_state(outer_paddle_state)


def _comparable(state: Any) -> Any:
    python_state, (_, words, *rest) = state
    return python_state, words.tobytes(), rest


def _swap_paddle_state(state: Any) -> Any:
    before = cpu_generator().get_state()
    cpu_generator().set_state(state)
    return before


def _swap_state(state: Any) -> Any:
    before = global_random.get_state()
    global_random.set_state(state)
    return before
