"""Which elements of a whole tensor a rank has, and copying between such parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]


class Part(NamedTuple):
    """Tensor parallelism cuts a box of `size` at `corner`. Sharding takes `length` of its elements, from `start` on."""

    shape: Shape
    corner: Shape
    size: Shape
    start: int
    length: int

    @classmethod
    def box(cls, shape: Sequence[int], corner: Sequence[int], size: Sequence[int]) -> Part:
        return cls(tuple(shape), tuple(corner), tuple(size), 0, math.prod(size))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Part:
        return cls.box(shape, [0] * len(shape), shape)

    @classmethod
    def from_label(cls, label: str) -> Part:
        shape, corner, size, span = map(_parse_numbers, label.split(":"))
        start, length = span
        return cls(shape, corner, size, start, length)

    @property
    def label(self) -> str:
        fields = (self.shape, self.corner, self.size, (self.start, self.length))
        return ":".join(",".join(map(str, numbers)) for numbers in fields)

    @property
    def is_whole(self) -> bool:
        return self.length == math.prod(self.shape)

    def sliced(self, start: int, stop: int) -> Part:
        """Return the flat slice of this box from `start` to `stop`. What lies past its end is padding."""
        return self._replace(start=int(start), length=int(max(0, min(stop, self.length) - start)))

    def blocks(self, elements: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield this part's flat `elements` as rectangular views, each after its corner in the whole tensor."""
        position = 0
        for corner, size in _rectangles(self.size, self.start, self.start + self.length):
            end = position + math.prod(size)
            yield np.add(self.corner, corner), elements[position:end].reshape(size)
            position = end


def copy_overlap(source: Part, elements: np.ndarray, target: Part, result: np.ndarray) -> int:
    """Copy what two parts share from the flat `elements` to the flat `result`, and return the number of elements."""
    shared = 0
    for source_corner, source_block in source.blocks(elements):
        for target_corner, target_block in target.blocks(result):
            low = np.maximum(source_corner, target_corner)
            high = np.minimum(source_corner + source_block.shape, target_corner + target_block.shape)
            if (low < high).all():
                overlap = _view(target_block, low - target_corner, high - target_corner)
                overlap[...] = _view(source_block, low - source_corner, high - source_corner)
                shared += overlap.size
    return shared


def _view(block: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    index = (*map(slice, low, high), ...)  # The ellipsis gives a view also of a block with no axes.
    return block[index]


def _parse_numbers(text: str) -> Shape:
    return tuple(int(number) for number in text.split(",") if number)


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Yield the corners and sizes of the few boxes that the elements from `start` to `stop` make, in order."""
    if not shape:
        if start < stop:
            yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, rest = divmod(start, row)
        rows = (stop - start) // row
        if rows and not rest:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            start = min(stop, (index + 1) * row)
            for corner, size in _rectangles(shape[1:], rest, start - index * row):
                yield (index, *corner), (1, *size)
