"""Files in the format of safetensors, written and read one tensor at a time. Its library holds all of them at once."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

_CODES = {f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)}
_CODES |= {"complex64": "C64", "bool": "BOOL", "bfloat16": "BF16"}
_DTYPES = {code: name for name, code in _CODES.items()}
_STRIDE = 2**23


class Entry(NamedTuple):
    """A tensor to write. `fetch` returns the contiguous array, which for a device's tensor is a copy.

    NumPy holds `bfloat16` as `uint16`.
    """

    dtype: str
    shape: list[int]
    fetch: Callable[[], np.ndarray]

    @property
    def element_size(self) -> int:
        return 2 if self.dtype == "bfloat16" else np.dtype(self.dtype).itemsize

    @property
    def bytes(self) -> int:
        return self.element_size * math.prod(self.shape)

    def checksum(self) -> str:
        digest = xxhash.xxh3_128_hexdigest(self.fetch().reshape(-1).view(np.uint8).data)
        return f"{self.dtype} {self.shape} {digest}"


def write(file: Path, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Write the file, and return its size and checksum."""
    keys = sorted(entries, key=lambda key: -entries[key].element_size)  # So that each is aligned.
    header = {}
    end = 0
    for key in keys:
        offsets = [end, end + entries[key].bytes]
        end = offsets[1]
        header[key] = {"dtype": _CODES[entries[key].dtype], "shape": entries[key].shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    checksum = xxhash.xxh3_128()
    with file.open("wb") as stream:

        def add(data: Any) -> None:
            for first in range(0, len(data), _STRIDE):
                checksum.update(data[first : first + _STRIDE])
                stream.write(data[first : first + _STRIDE])

        add(len(text).to_bytes(8, "little") + text)
        for key in keys:
            add(entries[key].fetch().reshape(-1).view(np.uint8).data)
        return {"bytes": stream.tell(), "checksum": checksum.hexdigest()}


class Mapped:
    """A memory-mapped file, which stays readable when it is removed. Read pages count as memory until `release`."""

    def __init__(self, file: Path) -> None:
        with file.open("rb") as stream:
            self._pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def checksum(self) -> str:
        checksum = xxhash.xxh3_128()
        data = memoryview(self._pages)
        for first in range(0, len(data), _STRIDE):
            checksum.update(data[first : first + _STRIDE])
            self.release()
        return checksum.hexdigest()

    def views(self) -> dict[str, np.ndarray]:
        start = 8 + int.from_bytes(self._pages[:8], "little")
        data = np.frombuffer(self._pages, np.uint8, offset=start)
        views = {}
        for key, entry in json.loads(self._pages[8:start]).items():
            first, end = entry["data_offsets"]
            views[key] = data[first:end].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        return views

    def release(self) -> None:
        if os.name == "posix":
            self._pages.madvise(mmap.MADV_DONTNEED)
