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
    """A reader releases a file's pages at the next read, so that a load holds one tensor at a time."""

    _last: Mapped | None = None

    def turn_to(self, file: Mapped) -> None:
        if self._last:
            self._last.release()
        self._last = file


@dataclass
class Stored:
    """A whole stored tensor, which NumPy and `stage_state` can read."""

    reader: Reader
    pieces: list[tuple[Part, np.ndarray, Mapped]] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pieces[0][0].shape

    @property
    def dtype(self) -> np.dtype:
        return self.pieces[0][1].dtype

    def read(self, part: Part) -> np.ndarray:
        """Return the elements of `part`, flat. If a rank saved just this part, they are a view of the file."""
        for saved_part, elements, file in self.pieces:
            if saved_part == part:
                self.reader.turn_to(file)
                return elements.reshape(-1)
        result = np.empty(part.length, self.dtype)
        found = 0
        for saved_part, elements, file in self.pieces:
            self.reader.turn_to(file)
            found += copy_overlap(saved_part, elements.reshape(-1), part, result)
        assert found == part.length, "a save checks that the parts cover the tensor"
        return result

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.elements().reshape(self.shape)

    def elements(self) -> np.ndarray:
        return self.read(Part.whole(self.shape))

    def __getitem__(self, box: Sequence[slice]) -> np.ndarray:
        corner = [span.start for span in box]
        size = [span.stop - span.start for span in box]
        part = Part.box(self.shape, corner, size)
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
        elements = self.elements()
        if padding:
            elements = np.pad(elements, (0, padding))
        return elements.reshape(self.shape)
