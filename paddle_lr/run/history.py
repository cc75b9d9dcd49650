"""The checkpoints in a run's output folder: `step-N`, and `best`."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from ..checkpoint import folder
from ..checkpoint.assembly import Parts, on_all_ranks
from ..checkpoint.contents import Contents
from ..checkpoint.loading import read_contents
from ..checkpoint.protocol import Component, Record
from ..checkpoint.saving import require_finite, save_components
from ..distributed import ranks
from ..paddle_internals import generators

RECORD = "run"
_STEP = re.compile(r"step-(0|[1-9][0-9]*)")


class History:
    """Rank 0's view of the folder holds for all ranks. A checkpoint is a Run's if it has the record of one."""

    def __init__(self, output_dir: Path, keep: int | None, parts: Parts) -> None:
        self._root, self._keep, self._parts = output_dir, keep, parts
        self._damaged: set[int] = set()
        ranks.all_or_none(lambda: output_dir.mkdir(parents=True, exist_ok=True))

    def newest(self) -> Contents | None:
        """The newest that is whole on all ranks."""
        problems: list[str] = []
        for step in reversed(ranks.from_every_rank(ranks.all_or_none(self._steps))[0]):
            found = on_all_ranks(partial(self._read, step))
            if problem := next(filter(None, ranks.from_every_rank(found if isinstance(found, str) else "")), None):
                problems.append(problem)
                self._damaged.add(step)
            elif isinstance(found, Contents) and RECORD in found.names:
                for problem in problems:
                    warnings.warn(
                        f"{problem}; the run goes on from {found.path.parent} instead. Check the disk", stacklevel=2
                    )
                return found
        if problems:
            raise ValueError(f"{problems[0]}, and there is no older checkpoint; move it away to start the run anew")
        return None

    def best_record(self) -> Mapping[str, Any] | None:
        return ranks.from_every_rank(_record_in(self._root / "best"))[0]

    def save(self, step: int, record: Mapping[str, Any]) -> Path:
        """The generators must have been settled."""
        path = self._save(f"step-{step}", record, self._parts, is_settled=True)
        self._damaged.discard(step)
        on_all_ranks(lambda: self._prune(step) if paddle.distributed.get_rank() == 0 else None)
        return path

    def save_best(self, record: Mapping[str, Any], model_only: bool) -> None:
        """In the middle of the loop's body, where it must not change what is drawn next.

        No optimizer's state belongs to averaged weights, so those are saved alone.
        """
        restore = generators.keeper()
        self._save(
            "best", record, replace(self._parts, optimizer=None) if model_only else self._parts, is_settled=False
        )
        restore()

    def _save(self, name: str, record: Mapping[str, Any], parts: Parts, is_settled: bool) -> Path:
        path = self._root / name

        def components() -> dict[str, Component]:
            if _is_whole(path) and _record_in(path) is None:
                raise ValueError(
                    f"{path} is a checkpoint that no Run wrote; move it away, or choose another output_dir"
                )
            return {**parts.components(is_settled), RECORD: Record(record)}

        save_components(path, components, require_finite)
        return path

    def _folders(self) -> dict[int, Path]:
        matches = ((_STEP.fullmatch(path.name), path) for path in self._root.iterdir() if path.is_dir())
        return dict(sorted((int(match[1]), path) for match, path in matches if match))

    def _steps(self) -> list[int]:
        folders = self._folders()
        steps = [step for step, path in folders.items() if (path / folder.MANIFEST).exists()]
        newest = max(steps, default=-1)
        for step, path in folders.items():
            if step > newest and folder.is_unfinished(path):
                cause = "its save or its copy was cut short"
                warnings.warn(
                    f"{path} has no {folder.MANIFEST}, so the run cannot go on from it; {cause}", stacklevel=2
                )
        return steps

    def _read(self, step: int) -> Contents | str:
        try:
            return read_contents(self._root / f"step-{step}")
        except folder.DamagedError as error:
            return str(error)

    def _prune(self, newest: int) -> None:
        older = {step: path for step, path in self._folders().items() if step <= newest and not path.is_symlink()}
        ours = [step for step, path in older.items() if _record_in(path) is not None]
        kept = [step for step in ours if step not in self._damaged][-(self._keep or 0) :]
        for step, path in older.items():
            if (step in ours and step < min(kept, default=0)) or folder.is_unfinished(path):
                folder.remove(path)


def _is_whole(path: Path) -> bool:
    with suppress(FileNotFoundError, folder.DamagedError):
        return bool(folder.manifest_of(path))
    return False


def _record_in(path: Path) -> Mapping[str, Any] | None:
    with suppress(OSError, ValueError):
        return folder.manifest_of(path)["state"].get("shared", {}).get(RECORD)
    return None
