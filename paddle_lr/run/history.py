"""The checkpoints in a run's output folder: `step-N`, and `best`."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import paddle

from ..checkpoint import folder
from ..checkpoint.assembly import Parts, on_all_ranks, on_first_rank
from ..checkpoint.contents import Contents
from ..checkpoint.loading import read_contents
from ..checkpoint.protocol import Component, Record
from ..checkpoint.saving import require_finite, save_components
from ..distributed import ranks
from ..paddle_internals import generators
from .folder_lock import FolderLock, prepared_folder

RECORD = "run"
_KEPT = "kept"


class History:
    """Find, save and prune a run's checkpoints.

    Rank 0's view of the folder holds for all ranks. A checkpoint is a Run's if it has the record of one.
    """

    def __init__(self, output_dir: Path, keep: int | None, parts: Parts) -> None:
        self.root = prepared_folder(output_dir)
        self._keep = keep
        self._parts = parts
        self.lock = FolderLock(self.root)
        self._given_root = output_dir.expanduser()
        self._damaged: set[int] = set()
        self._is_best_damaged = False
        # What a save may remove: the run's checkpoints, and what killed saves have left. The folder is listed once.
        self._saved_steps: list[int] = []
        self._unfinished: set[int] = set()
        self._kept: set[int] = set()

    def as_given(self, checkpoint: Path) -> Path:
        """Name a checkpoint for a message, with the folder as the user wrote it."""
        return self._given_root / checkpoint.name

    def newest(self) -> Contents | None:
        """Return the newest checkpoint that is whole on all ranks."""
        problems: list[str] = []
        steps = on_first_rank(self._steps)
        for step in reversed(steps):
            found = self._read(f"step-{step}")
            if isinstance(found, str):
                problems.append(found)
                self._damaged.add(step)
            elif RECORD in found.names:
                for problem in problems:
                    warnings.warn(
                        f"{problem}; the run continues from {found.path.parent} instead. Check the disk", stacklevel=2
                    )
                return found
        if problems:
            raise ValueError(f"{problems[0]}, and there is no older checkpoint; move it away to start the run anew")
        return None

    def best_record(self) -> Mapping[str, Any] | None:
        """Return the record in `best`, or None unless that checkpoint is whole and a Run's."""
        manifest = self.root / "best" / folder.MANIFEST
        # Other machines need a copy of the newest checkpoint only.
        if on_first_rank(manifest.exists) and all(ranks.from_every_rank(manifest.exists())):
            found = self._read("best")
            if isinstance(found, str):
                self._is_best_damaged = True
                warnings.warn(f"{found}; the next observe() will replace it. Check the disk", stacklevel=2)
                return None
        return on_first_rank(lambda: _record_in(self.root / "best"))

    def save(self, step: int, record: Mapping[str, Any], *, prunes: bool = True, is_kept: bool = False) -> Path:
        """Save the checkpoint of `step`. The generators must have been settled. One that `is_kept` is never removed."""
        if is_kept:
            self._kept.add(step)
        path = self._save(f"step-{step}", {**record, _KEPT: step in self._kept}, self._parts, is_settled=True)
        self._damaged.discard(step)
        self._unfinished.discard(step)
        position = bisect_left(self._saved_steps, step)
        if self._saved_steps[position : position + 1] != [step]:
            self._saved_steps.insert(position, step)
        if prunes:
            on_first_rank(lambda: self._prune(step))
        return path

    def save_best(self, record: Mapping[str, Any], model_only: bool) -> None:
        """Save `best`. This runs in the middle of the loop's body, where it must not change what is drawn next.

        No optimizer's state belongs to averaged weights, so those are saved alone.
        """
        restore = generators.snapshot()
        if self._is_best_damaged:
            with self.lock.held():
                on_first_rank(lambda: folder.remove(self.root / "best"))
            self._is_best_damaged = False
        parts = replace(self._parts, optimizer=None) if model_only else self._parts
        self._save("best", record, parts, is_settled=False)
        restore()

    def _save(self, name: str, record: Mapping[str, Any], parts: Parts, is_settled: bool) -> Path:
        path = self.root / name

        def components() -> dict[str, Component]:
            if paddle.distributed.get_rank() == 0 and _is_whole(path) and _record_in(path) is None:
                raise ValueError(
                    f"{path} is a checkpoint that no Run wrote; move it away, or choose another output_dir"
                )
            return {**parts.components(is_settled), RECORD: Record(record)}

        with self.lock.held():
            save_components(path, components, lambda weights, _: require_finite(weights))
        return path

    def _steps(self) -> list[int]:
        """List the folder, and return the steps that have a checkpoint."""
        folders = folder.step_folders(self.root)
        steps = [step for step, path in folders.items() if (path / folder.MANIFEST).exists()]
        newest = max(steps, default=-1)
        for step, path in folders.items():
            is_unfinished = folder.is_unfinished(path)
            if is_unfinished and step > newest:
                cause = "its save or its copy was interrupted"
                warnings.warn(
                    f"{path} has no {folder.MANIFEST}, so the run cannot continue from it; {cause}", stacklevel=2
                )
            if is_unfinished and not path.is_symlink():
                self._unfinished.add(step)
            elif not path.is_symlink() and (record := _record_in(path)) is not None:
                self._saved_steps.append(step)
                if record.get(_KEPT):
                    self._kept.add(step)
        return steps

    def _read(self, name: str) -> Contents | str:
        """Return the checkpoint. If it is damaged on any rank, return what is wrong with it on all."""

        def read() -> Contents | str:
            try:
                return read_contents(self.root / name)
            except folder.DamagedError as error:
                return str(error)

        found = on_all_ranks(read)
        problems = ranks.from_every_rank(found if isinstance(found, str) else "")
        return next(filter(None, problems), found)

    def _prune(self, newest: int) -> None:
        for step in [step for step in self._unfinished if step <= newest]:
            self._unfinished.remove(step)
            path = self.root / f"step-{step}"
            if path.is_dir() and folder.is_unfinished(path):
                folder.remove(path)
        if not self._keep or len(self._saved_steps) <= self._keep:
            return
        # The user may have moved a checkpoint away, or put another in its place.
        existing = [step for step in self._saved_steps if (self.root / f"step-{step}" / folder.MANIFEST).exists()]
        usable = [step for step in existing if step <= newest and step not in self._damaged]
        oldest_kept = usable[-self._keep :][0]
        self._saved_steps = [step for step in existing if step >= oldest_kept]
        for step in existing:
            path = self.root / f"step-{step}"
            if step < oldest_kept and step not in self._kept and not path.is_symlink() and _record_in(path) is not None:
                folder.remove(path)


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError, folder.DamagedError):
        return bool(folder.manifest_of(path))
    return False


def _record_in(path: Path) -> Mapping[str, Any] | None:
    with suppress(OSError, ValueError):
        return folder.manifest_of(path)["state"]["shared"].get(RECORD)
    return None
