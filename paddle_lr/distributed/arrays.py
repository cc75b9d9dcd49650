"""Gathering values that hold large arrays. These travel in pieces, so a device never has to hold them."""

from __future__ import annotations

import pickle
from itertools import accumulate
from typing import TypeVar

import numpy as np
import paddle.distributed as dist

from . import ranks

_Value = TypeVar("_Value")
_BYTES_IN_A_ROUND = 2**22  # Of all ranks together.
_ALIGNMENT = 16


def gathered(value: _Value, *, to_first_rank: bool = False) -> list[_Value]:
    """Return each rank's `value` in rank order. With `to_first_rank`, the other ranks get an empty list."""
    if not ranks.are_connected():
        return [value]
    buffers: list[pickle.PickleBuffer] = []
    outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    parts = [memoryview(outline), *(buffer.raw() for buffer in buffers)]
    all_sizes = ranks.from_every_rank([part.nbytes for part in parts])
    is_receiver = not to_first_rank or dist.get_rank() == 0
    received = _exchanged(_joined(parts), [_starts(sizes)[-1] for sizes in all_sizes], is_receiver)
    return [_restored(data, sizes) for data, sizes in zip(received, all_sizes)]


def _starts(sizes: list[int]) -> list[int]:
    """Return where each part starts, and then the end."""
    return [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]


def _joined(parts: list[memoryview]) -> np.ndarray:
    starts = _starts([part.nbytes for part in parts])
    data = np.zeros(starts[-1], np.uint8)
    for start, part in zip(starts, parts):
        data.data[start : start + part.nbytes] = part
    return data


def _restored(data: np.ndarray, sizes: list[int]) -> _Value:  # type: ignore[type-var]
    outline, *buffers = (data.data[start : start + size] for start, size in zip(_starts(sizes), sizes))
    return pickle.loads(outline, buffers=buffers)


def _exchanged(data: np.ndarray, lengths: list[int], is_receiver: bool) -> list[np.ndarray]:
    received = [np.empty(length, np.uint8) for length in lengths] if is_receiver else []
    stride = _BYTES_IN_A_ROUND // len(lengths) // _ALIGNMENT * _ALIGNMENT
    longest = max(lengths)
    for start in range(0, longest, stride):
        own = data[start : start + stride]
        padded = np.pad(own, (0, min(stride, longest - start) - len(own)))
        rows = ranks.gathered_words(padded.view(np.int32)).view(np.uint8)
        for whole, row in zip(received, rows):
            piece = whole[start : start + stride]
            piece[:] = row[: len(piece)]
    return received
