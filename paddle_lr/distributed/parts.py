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
        shape, corner, size, (start, length) = (
            tuple(map(int, filter(None, own.split(",")))) for own in label.split(":")
        )
        return cls(shape, corner, size, start, length)

    @property
    def label(self) -> str:
        return ":".join(",".join(map(str, own)) for own in (*self[:3], self[3:]))

    @property
    def is_whole(self) -> bool:
        return self.length == math.prod(self.shape)

    def sliced(self, start: int, stop: int) -> Part:
        """Of a box. What lies past its end is padding."""
        return self._replace(start=int(start), length=int(max(0, min(stop, self.length) - start)))

    def blocks(self, elements: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Its flat `elements` as rectangular views, each after its corner in the whole tensor."""
        position = 0
        for corner, size in _rectangles(self.size, self.start, self.start + self.length):
            yield (
                np.add(self.corner, corner),
                elements[position : (position := position + math.prod(size))].reshape(size),
            )


def copy_overlap(source: Part, elements: np.ndarray, target: Part, result: np.ndarray) -> int:
    """From the flat `elements` of one part to those of another. Gives the number that the two share."""
    shared = 0
    for corner, block in source.blocks(elements):
        for own_corner, own_block in target.blocks(result):
            low, high = np.maximum(corner, own_corner), np.minimum(corner + block.shape, own_corner + own_block.shape)
            if (low < high).all():
                theirs, ours = ((*map(slice, low - own, high - own), ...) for own in (corner, own_corner))
                own_block[ours] = block[theirs]
                shared += own_block[ours].size
    return shared


def _rectangles(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The corners and sizes of the few boxes that the elements from `start` to `stop` make, in order."""
    row = math.prod(shape[1:])
    if not shape and start < stop:
        yield (), ()
    while shape and start < stop:
        index, rest = divmod(start, row)
        if not rest and (rows := (stop - start) // row):
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            start = min(stop, (index + 1) * row)
            for corner, size in _rectangles(shape[1:], rest, start - index * row):
                yield (index, *corner), (1, *size)
