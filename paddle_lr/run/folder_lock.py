"""One run at a time in an `output_dir`."""

from __future__ import annotations

import tempfile
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fasteners
import paddle

from ..checkpoint import folder
from ..distributed import ranks

LOCK_FILE = ".lock"
# The system does not keep the locks of one process apart, so we do.
_NEWEST: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()


class FolderLock:
    """Rank 0 holds it from the start of a run to the end of its loop. Forked workers do not inherit it."""

    def __init__(self, root: Path) -> None:
        self._root, self._file = root, fasteners.InterProcessLock(root / LOCK_FILE)
        self._is_held = self.is_taken_over = self._has_warned = False
        self._newest_when_released: Path | None = None
        weakref.finalize(self, _close, self._file)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Hold the lock from now on. An older run of this process loses it, unless the block fails."""
        older = _NEWEST.get(self._root)
        if older:
            _close(older._file)
        try:
            ranks.all_or_none(self._prepare_folder)
            self._is_held = True
            yield
        except BaseException:
            self.release()
            if older and older._is_held:
                older._acquire()
            raise
        if older:
            older._is_held, older.is_taken_over = False, True
        _NEWEST[self._root] = self

    @contextmanager
    def held(self) -> Iterator[None]:
        """All ranks must call this."""
        if self.is_taken_over:
            raise RuntimeError(
                f"a newer Run has taken over {self._root}; use that one, or give each its own output_dir"
            )
        if self._is_held:
            yield
            return
        try:
            ranks.all_or_none(self._take_again)
            self._is_held = True
            yield
        finally:
            self.release()

    def release(self) -> None:
        if self._is_held:
            self._newest_when_released = folder.newest_in(self._root)
        self._is_held = False
        _close(self._file)

    def _prepare_folder(self) -> None:
        if (self._root / folder.MANIFEST).exists():
            raise ValueError(
                f"{self._root} is a checkpoint, and output_dir is the folder that holds checkpoints. To continue its "
                f"run, pass {self._root.parent}; for a new run from its weights, call load_checkpoint first"
            )
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            if paddle.distributed.get_rank() == 0:
                tempfile.TemporaryFile(dir=self._root).close()
            self._acquire()
        except OSError as error:
            raise type(error)(f"output_dir {self._root} cannot be written to: {error.strerror}") from error

    def _take_again(self) -> None:
        self._acquire()
        if paddle.distributed.get_rank() == 0 and folder.newest_in(self._root) != self._newest_when_released:
            raise RuntimeError(f"the checkpoints in {self._root} have changed since this Run's loop; create a new Run")

    def _acquire(self) -> None:
        try:
            if paddle.distributed.get_rank() != 0 or self._file.acquire(blocking=False):
                return
        except threading.ThreadError:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"the file system of {self._root} has no locks; make sure that no other run uses this folder",
                    stacklevel=2,
                )
            return
        raise ValueError(f"another process is training in {self._root}; stop it, or choose another output_dir")


def _close(file: fasteners.InterProcessLock) -> None:
    if file.acquired:
        file.release()
    elif file.lockfile:  # It stays open after a refusal.
        file.lockfile.close()
