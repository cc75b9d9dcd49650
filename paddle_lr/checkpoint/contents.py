"""How components lie in a checkpoint's manifest and among its tensors, in each version of the format."""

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
from .folder import Files
from .protocol import Saved
from .stored import Reader, Stored
from .tensor_files import Entry
from .trees import packed

Dumps = Mapping[str, Saved]


def entries_of(shared: Dumps, own: Dumps, rank: int) -> dict[str, Entry]:
    """All that this rank could write, by the keys in a file."""
    entries = {}
    for dumps in (shared, own):
        for name, saved in dumps.items():
            for key, value in saved.arrays.items():
                tensor, part = value if isinstance(value, LocalShard) else (value, Part.whole(value.shape))
                key, dtype = f"{quote(name, safe='')}/{key}", dtype_of(tensor).replace("bfloat16", "uint16")
                if part is None or dumps is own:
                    entries[f"rank/{rank}/{key}"] = Entry(dtype, list(tensor.shape), partial(on_host, tensor))
                elif part.is_whole:
                    entries[key] = Entry(dtype, list(part.shape), partial(_elements, tensor, part))
                elif part.length:
                    entries[f"part/{part.label}/{key}"] = Entry(dtype, [part.length], partial(_elements, tensor, part))
    return entries


def _elements(tensor: Any, part: Part) -> np.ndarray:
    return on_host(tensor).reshape(-1)[: part.length]


def require_whole(keys: Iterable[str]) -> None:
    """The parts that all ranks offer must add up to their tensors."""
    lengths, whole = Counter[tuple[str, int]](), set[str]()
    for _, part, key in map(_parsed, keys):
        if part:
            lengths[key, math.prod(part.shape)] += part.length
        else:
            whole.add(key)
    if wrong := [key for (key, size), length in lengths.items() if length != size or key in whole]:
        raise ValueError(
            f"the ranks' parts of {shown(wrong)} do not make a whole; save when all are at the same update"
        )


def _parsed(key: str) -> tuple[int | None, Part | None, str]:
    kind, label, rest = key.split("/", 2) if key.startswith(("rank/", "part/")) else ("", "", key)
    return int(label) if kind == "rank" else None, Part.from_label(label) if kind == "part" else None, rest


class Contents:
    """A checkpoint that has passed its checksums."""

    def __init__(self, files: Files) -> None:
        self.path, self.checksum = files.manifest, files.checksum
        state, reader = _from_version_1(files.state) if files.version == 1 else files.state, Reader()
        self._shared, self._ranks = state["shared"], state["ranks"]
        self._arrays: dict[tuple[int | None, str], dict[str, Stored]] = defaultdict(dict)
        for file in files.tensors:
            for key, view in file.views().items():
                rank, part, rest = _parsed(key)
                name, own_key = ("model", rest) if files.version == 1 and rank is not None else rest.split("/", 1)
                stored = self._arrays[rank, unquote(name)].setdefault(own_key, Stored(reader))
                stored.pieces.append((part or Part.whole(view.shape), view, file))

    @property
    def names(self) -> set[str]:
        return {*self._shared, *self._ranks[0]}

    def get(self, name: str, rank: int = 0) -> Saved | None:
        """A rank's own tensors take the place of shared ones."""
        source = rank if rank < len(self._ranks) else 0
        arrays = {**self._arrays[None, name], **self._arrays[source, name]}
        if name in self._shared:
            return Saved(self._shared[name], arrays)
        return Saved(self._ranks[source][name], arrays, source == rank) if name in self._ranks[source] else None


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    loader, scheduler = state["loader"], state["scheduler"]
    shared = {
        "model": {"tensors": state["model"], "stop_gradient": None, "left_out": {}},
        "optimizer": {"class": state["optimizer"], "scheduler": scheduler, "rates": state["rates"], "settings": {}},
        "gradients": state["zeroed_gradients"],
        "extra": state["extra"],
    }
    if loader:
        waits = bool(scheduler) and scheduler["last_epoch"] == loader["epoch"]
        shared["loader"] = {"position": packed(loader, "loader", {}), "waits_for_epoch_end": waits}
    return {"shared": shared, "ranks": state["ranks"]}
