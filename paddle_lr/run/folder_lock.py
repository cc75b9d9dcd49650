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
from ..checkpoint.assembly import on_first_rank
from ..distributed import ranks

LOCK_FILE = ".lock"
# The system does not keep the locks of one process apart, so we do.
_NEWEST: weakref.WeakValueDictionary[Path, FolderLock] = weakref.WeakValueDictionary()


def prepared_folder(output_dir: Path) -> Path:
    """Create a run's folder, and return its real path. All ranks must call this."""
    root = output_dir.expanduser()

    def create() -> Path:
        with _naming_the_folder(root):
            root.resolve().mkdir(parents=True, exist_ok=True)
        return root.resolve()

    def create_and_try() -> None:
        if (root / folder.MANIFEST).exists():
            raise ValueError(
                f"{root} is a checkpoint, and output_dir is the folder that holds checkpoints. To continue its "
                f"run, pass {root.resolve().parent}; for a new run from its weights, call load_checkpoint first"
            )
        created = create()
        with _naming_the_folder(root):
            tempfile.TemporaryFile(dir=created).close()

    on_first_rank(create_and_try)
    return ranks.all_or_none(create)  # Another machine may have a disk of its own.


@contextmanager
def _naming_the_folder(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise type(error)(f"output_dir {root} cannot be written to: {error.strerror}") from error


class FolderLock:
    """A lock that rank 0 holds from the start of a run to the end of its loop. Forked workers do not inherit it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.file = fasteners.InterProcessLock(root / LOCK_FILE)
        self.is_held = False
        self.is_taken_over = False
        self._has_warned = False
        self._newest_when_released: Path | None = None
        weakref.finalize(self, _close, self.file)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Hold the lock from now on. An older run of this process loses it, unless the block fails."""
        older = _NEWEST.get(self._root)
        if older:
            _close(older.file)
        try:
            ranks.all_or_none(self._take)
            self.is_held = True
            yield
        except BaseException:
            self.release()
            if older and older.is_held:
                older.acquire()
            raise
        if older:
            older.is_held = False
            older.is_taken_over = True
        _NEWEST[self._root] = self

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the lock for a block, and take it again if it was released. All ranks must call this."""
        if self.is_taken_over:
            raise RuntimeError(
                f"a newer Run has taken over {self._root}; use that one, or give each its own output_dir"
            )
        if self.is_held:
            yield
            return
        try:
            ranks.all_or_none(self._take_again)
            self.is_held = True
            yield
        finally:
            self.release()

    def release(self) -> None:
        if self.is_held and paddle.distributed.get_rank() == 0:
            self._newest_when_released = folder.newest_in(self._root)
        self.is_held = False
        _close(self.file)

    def _take(self) -> None:
        with _naming_the_folder(self._root):
            self.acquire()

    def _take_again(self) -> None:
        self.acquire()
        if paddle.distributed.get_rank() == 0 and folder.newest_in(self._root) != self._newest_when_released:
            raise RuntimeError(f"the checkpoints in {self._root} have changed since this Run's loop; create a new Run")

    def acquire(self) -> None:
        try:
            if paddle.distributed.get_rank() != 0 or self.file.acquire(blocking=False):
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
