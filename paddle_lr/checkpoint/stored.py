"""A tensor in a checkpoint. It may lie in parts in many files, and nothing is read until it is asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..distributed.parts import Part, copy_overlap
from .tensor_files import Mapped


class Reader:
    """Lets go of a file's pages at the next read, so that a load holds one tensor at a time."""

    _last: Mapped | None = None

    def turn_to(self, file: Mapped) -> None:
        if self._last:
            self._last.release()
        self._last = file


@dataclass
class Stored:
    """The whole tensor, for NumPy and for `named_state.staged`."""

    reader: Reader
    pieces: list[tuple[Part, np.ndarray, Mapped]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pieces[0][0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.pieces[0][1].dtype

    def read(self, part: Part) -> np.ndarray:
        """Its elements, flat. If a rank saved just this part, they are a view of the file."""
        for own, elements, file in self.pieces:
            if own == part:
                self.reader.turn_to(file)
                return elements.reshape(-1)
        result, found = np.empty(part.length, self.dtype), 0
        for own, elements, file in self.pieces:
            self.reader.turn_to(file)
            found += copy_overlap(own, elements.reshape(-1), part, result)
        assert found == part.length, "a save checks that the parts cover the tensor"
        return result

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.elements().reshape(self.shape)

    def elements(self) -> np.ndarray:
        return self.read(Part.whole(self.shape))

    def __getitem__(self, box: Sequence[slice]) -> np.ndarray:
        part = Part.box(self.shape, [own.start for own in box], [own.stop - own.start for own in box])
        return self.read(part).reshape(part.size)


@dataclass
class Portion:
    """A part of a stored tensor, in the shape of the tensor that will hold it. Padding is 0."""

    stored: Stored
    part: Part
    shape: Sequence[int]

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def elements(self) -> np.ndarray:
        return self.stored.read(self.part)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        padding = math.prod(self.shape) - self.part.length
        return (np.pad(self.elements(), (0, padding)) if padding else self.elements()).reshape(self.shape)
