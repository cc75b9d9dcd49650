"""How components are laid out in a checkpoint's manifest and among its tensors."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from ..config.errors import shown
from ..distributed.parts import Part
from ..paddle_internals.dtypes import dtype_of
from ..paddle_internals.ops import on_host
from ..paddle_internals.sharding import LocalShard
from . import upgrade
from .folder import Files
from .protocol import Saved
from .stored import Reader, Stored
from .tensor_files import Entry

Dumps = Mapping[str, Saved]


def entries_of(shared: Dumps, per_rank: Dumps, rank: int) -> dict[str, Entry]:
    """Return every tensor that this rank could write, by its key in a file."""
    entries = {}
    for dumps in (shared, per_rank):
        for name, saved in dumps.items():
            for array_key, value in saved.arrays.items():
                tensor, part = value if isinstance(value, LocalShard) else (value, Part.whole(value.shape))
                key = f"{quote(name, safe='')}/{array_key}"
                dtype = dtype_of(tensor).replace("bfloat16", "uint16")
                if part is None or dumps is per_rank:
                    entries[f"rank/{rank}/{key}"] = Entry(dtype, list(tensor.shape), partial(on_host, tensor))
                elif part.is_whole:
                    entries[key] = Entry(dtype, list(part.shape), partial(_elements, tensor, part))
                elif part.length:
                    entries[f"part/{part.label}/{key}"] = Entry(dtype, [part.length], partial(_elements, tensor, part))
    return entries


def shared_key(key: str) -> str:
    """Return the key of a rank's tensor without the rank."""
    return key.split("/", 2)[2] if key.startswith("rank/") else key


def _elements(tensor: Any, part: Part) -> np.ndarray:
    return on_host(tensor).reshape(-1)[: part.length]


def require_whole(keys: Iterable[str]) -> None:
    """Raise unless the parts that all ranks offer add up to their tensors."""
    lengths: Counter[tuple[str, int]] = Counter()
    whole: set[str] = set()
    for _, part, key in map(_parsed, keys):
        if part:
            lengths[key, math.prod(part.shape)] += part.length
        else:
            whole.add(key)
    wrong = [key for (key, size), length in lengths.items() if length != size or key in whole]
    if wrong:
        raise ValueError(
            f"the ranks' parts of {shown(wrong)} do not make a whole; save when all are at the same update"
        )


def _parsed(key: str) -> tuple[int | None, Part | None, str]:
    """Split a key in a file into its rank, its part, and `COMPONENT/NAME`."""
    if not key.startswith(("rank/", "part/")):
        return None, None, key
    kind, label, rest = key.split("/", 2)
    if kind == "rank":
        return int(label), None, rest
    return None, Part.from_label(label), rest


class Contents:
    """A checkpoint that has passed its checksums."""

    def __init__(self, files: Files) -> None:
        self.path = files.manifest
        self.checksum = files.checksum
        self.version = files.version
        self._shared = files.state["shared"]
        self._ranks = files.state["ranks"]
        self._arrays: dict[tuple[int | None, str], dict[str, Stored]] = defaultdict(dict)
        reader = Reader()
        for file in files.tensors:
            for key, view in file.views().items():
                rank, part, rest = _parsed(upgrade.current_tensor_key(key, files.version))
                name, array_key = rest.split("/", 1)
                stored = self._arrays[rank, unquote(name)].setdefault(array_key, Stored(reader))
                stored.pieces.append((part or Part.whole(view.shape), view, file))

    @property
    def names(self) -> set[str]:
        return {*self._shared, *self._ranks[0]}

    def get(self, name: str, rank: int = 0) -> Saved | None:
        """Return one component as `rank` saved it, or None if there is none."""
        source = self._source_of(rank)
        if name in self._shared or name in self._ranks[source]:
            return self._component(name, rank)
        return None

    def components(self, rank: int) -> dict[str, Saved]:
        """Return all components as `rank` saved them."""
        names = [*self._shared, *self._ranks[self._source_of(rank)]]
        return {name: self._component(name, rank) for name in names}

    def _source_of(self, rank: int) -> int:
        """Return the saved rank that `rank` loads from. One that the saved run did not have loads from rank 0."""
        return rank if rank < len(self._ranks) else 0

    def _component(self, name: str, rank: int) -> Saved:
        source = self._source_of(rank)
        # A rank's own tensors take the place of shared ones.
        arrays = {**self._arrays[None, name], **self._arrays[source, name]}
        if name in self._shared:
            return Saved(self._shared[name], arrays)
        return Saved(self._ranks[source][name], arrays, is_own=source == rank)
