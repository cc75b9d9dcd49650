"""A checkpoint's files. A save writes a new subfolder, then replaces the manifest that points to it."""

from __future__ import annotations

import json
import mmap
import os
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
import xxhash

from ..config.errors import shown

FORMAT, VERSION = "paddle_lr checkpoint", 1
MANIFEST, TENSORS = "checkpoint.json", "tensors.safetensors"
_LARGEST_MANIFEST = 2**28
_DTYPES = {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iufc" for size in (1, 2, 4, 8)} | {"BOOL": "?"}
_SUBFOLDER = re.compile(r"state-([0-9a-f]{8})[0-9a-f]{8}")
# safetensors writes under a name of the last kind, and then renames the file.
_OUR_FILES = re.compile(rf"{MANIFEST}|{TENSORS}|\.tmp[0-9A-Za-z]{{6}}")


class Contents(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, np.ndarray]
    checksum: str


def write(folder: Path, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _sweep(folder, keep=_in_use(folder))
        subfolder = folder / _subfolder_name(secrets.token_hex(4))
        try:
            subfolder.mkdir()
            _write_subfolder(subfolder, state, arrays)
            for path in (subfolder, folder, *(path.parent for path in created)):
                _sync(path)
        except Exception:
            _remove(subfolder)
            raise
        os.replace(subfolder / MANIFEST, folder / MANIFEST)
        _sync(folder)
        _sweep(folder, keep={subfolder.name})


def _write_subfolder(subfolder: Path, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    file = subfolder / TENSORS
    try:
        safetensors.numpy.save_file(dict(arrays), file)
    except safetensors.SafetensorError as error:
        raise OSError(f"{file} could not be written: {error}") from error
    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(_sync, file)
        checksum = xxhash.xxh3_128_hexdigest(_mapped(file))
        tensors = {"folder": subfolder.name, "bytes": file.stat().st_size, "checksum": checksum}
        synced.result()
    manifest = {"format": FORMAT, "version": VERSION, "tensors": tensors, "state": state}
    if len(text := json.dumps({**manifest, "checksum": _checksum(manifest)})) > _LARGEST_MANIFEST:
        raise ValueError(f"with its extra, {MANIFEST} would be larger than the limit of 256 MiB")
    (subfolder / MANIFEST).write_text(text, encoding="ascii")
    file.chmod((subfolder / MANIFEST).stat().st_mode)  # safetensors leaves its file to the owner alone.
    _sync(subfolder / MANIFEST)


def read(folder: Path) -> Contents:
    """The state, and the tensors as views of their mapped file, once both have passed their checksums."""
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not a checkpoint's folder: there is no {folder / MANIFEST}")
    manifest = _read_manifest(folder / MANIFEST)
    expected = manifest["tensors"]
    file = folder / expected["folder"] / TENSORS
    if not _is_subfolder_name(expected["folder"]) or not file.is_file():
        raise ValueError(f"{file} is missing")
    if (size := file.stat().st_size) != expected["bytes"]:
        raise ValueError(f"{file} is truncated or damaged: it has {size:,} bytes, not {expected['bytes']:,}")
    if xxhash.xxh3_128_hexdigest(mapped := _mapped(file)) != expected["checksum"]:
        raise ValueError(f"{file} is damaged: its checksum does not match")
    return Contents(manifest["state"], _views(mapped), manifest["checksum"])


def _views(mapped: mmap.mmap) -> dict[str, np.ndarray]:
    """The reader of safetensors copies each tensor, which takes longer than all the rest of a load."""
    start = 8 + int.from_bytes(mapped[:8], "little")
    data = np.frombuffer(mapped, np.uint8, offset=start)
    return {
        key: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in json.loads(mapped[8:start]).items()
    }


class _NewerError(ValueError):
    pass


def _read_manifest(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _LARGEST_MANIFEST:
        raise ValueError(f"{file} is larger than the limit of 256 MiB")
    try:
        manifest = json.loads(file.read_bytes())
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"{file} is damaged, or was not written by save_checkpoint")
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        raise _NewerError(f"{file} has version {shown(version)}, and this release reads {VERSION}; upgrade paddle_lr")
    if manifest.get("checksum") != _checksum({key: value for key, value in manifest.items() if key != "checksum"}):
        raise ValueError(f"{file} is damaged: its checksum does not match")
    return manifest


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _mapped(file: Path) -> mmap.mmap:
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


def _in_use(folder: Path) -> set[str]:
    """The subfolders that must outlive a failed save. A folder that is not ours is refused."""
    names = {path.name for path in folder.iterdir()}
    ours = set(filter(_is_subfolder_name, names))
    if MANIFEST in names:
        try:
            return {_read_manifest(folder / MANIFEST)["tensors"]["folder"]}
        except ValueError as error:
            if isinstance(error, _NewerError):
                raise
            if ours:
                return ours
    if others := sorted(names - ours):
        raise ValueError(f"{folder} holds {shown(others)} and no checkpoint; give the checkpoint a folder of its own")
    return set()


def _subfolder_name(token: str) -> str:
    """Half of it is a checksum of the other half, so no name that a user makes up is taken for ours."""
    return f"state-{token}{xxhash.xxh32_hexdigest(token.encode())}"


def _is_subfolder_name(name: str) -> bool:
    match = _SUBFOLDER.fullmatch(name)
    return match is not None and name == _subfolder_name(match[1])


def _sweep(folder: Path, keep: set[str]) -> None:
    for path in folder.iterdir():
        if _is_subfolder_name(path.name) and path.name not in keep and not path.is_symlink():
            _remove(path)


def _remove(subfolder: Path) -> None:
    with suppress(OSError):  # It stays if someone else's file is in it, and the next save tries again.
        for file in subfolder.iterdir():
            if _OUR_FILES.fullmatch(file.name):
                file.unlink()
        subfolder.rmdir()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    if sys.platform != "win32" or not path.is_dir():
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two runs that save to one folder take turns, or each would sweep away the other's work."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(folder) as descriptor:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
