"""Writing files safely, on Linux, macOS and Windows."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4, 8)  # Seconds.


def replace(source: Path, target: Path) -> None:
    _patiently(lambda: os.replace(source, target))


def unlink(file: Path) -> None:
    _patiently(lambda: file.unlink(missing_ok=True))


def _patiently(action: Callable[[], None]) -> None:
    """On Windows, a virus scanner or an indexer opens each new file, and meanwhile nobody may move or remove it."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the path in an error of the block. That of a full disk has none."""
    try:
        yield
    except OSError as error:
        problem = error.strerror or error
        raise OSError(f"{path} could not be written: {problem}. Check the free space and the permissions") from error


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Wait until a file or a folder is on the disk. Windows cannot open a folder."""
    if sys.platform != "win32" or not path.is_dir():
        with writing(path), _opened(path) as descriptor:
            sync_descriptor(descriptor)


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        import fcntl

        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder, where the system can."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
