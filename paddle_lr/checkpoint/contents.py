"""How components lie in a checkpoint's manifest and among its tensors, in each version of the format."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from .folder import Files
from .protocol import Saved
from .trees import packed

Dumps = Mapping[str, Saved]


def laid_out(shared: Dumps, by_rank: Sequence[Dumps]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest's state, and the tensors by their keys."""
    states = [{name: own.state for name, own in dumps.items()} for dumps in (shared, *by_rank)]
    prefixes = ["", *(f"rank/{rank}/" for rank in range(len(by_rank)))]
    arrays = {
        f"{prefix}{quote(name, safe='')}/{key}": array
        for prefix, dumps in zip(prefixes, (shared, *by_rank))
        for name, own in dumps.items()
        for key, array in own.arrays.items()
    }
    return {"shared": states[0], "ranks": states[1:]}, arrays


class Contents:
    """A checkpoint that has passed its checksums."""

    def __init__(self, files: Files) -> None:
        self.path, self.checksum = files.manifest, files.checksum
        state, tensors = _from_version_1(files) if files.version == 1 else (files.state, files.tensors)
        self._shared, self._ranks = state["shared"], state["ranks"]
        self._arrays: dict[tuple[int | None, str], dict[str, np.ndarray]] = defaultdict(dict)
        for key, array in tensors.items():
            _, rank, rest = key.split("/", 2) if key.startswith("rank/") else ("", "", key)
            name, own_key = rest.split("/", 1)
            self._arrays[int(rank) if rank else None, unquote(name)][own_key] = array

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


def _from_version_1(files: Files) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    state, loader, scheduler = files.state, files.state["loader"], files.state["scheduler"]
    shared = {
        "model": {"tensors": state["model"], "stop_gradient": None, "left_out": {}},
        "optimizer": {"class": state["optimizer"], "scheduler": scheduler, "rates": state["rates"], "settings": {}},
        "gradients": state["zeroed_gradients"],
        "extra": state["extra"],
    }
    if loader:
        waits = bool(scheduler) and scheduler["last_epoch"] == loader["epoch"]
        shared["loader"] = {"position": packed(loader, "loader", {}), "waits_for_epoch_end": waits}
    tensors = {}
    for key, array in files.tensors.items():
        tensors["{}/{}/model/{}".format(*key.split("/", 2)) if key.startswith("rank/") else key] = array
    return {"shared": shared, "ranks": state["ranks"]}, tensors
