"""A checkpoint's files. A save writes a new subfolder, then replaces the manifest that points to it."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..config.errors import shown
from . import disk, tensor_files, upgrade

FORMAT = "paddle_lr checkpoint"
VERSION = 2
MANIFEST = "checkpoint.json"
TENSORS = "tensors.safetensors"
_LARGEST_MANIFEST = 2**28
_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_SUBFOLDER = re.compile(r"state-([0-9a-f]{8})[0-9a-f]{8}")
_OUR_FILES = re.compile(rf"{MANIFEST}|tensors(-[0-9]+)?\.safetensors")


class DamagedError(ValueError):
    """A file is missing, truncated or changed."""


class Files(NamedTuple):
    manifest: Path
    version: int
    state: dict[str, Any]
    tensors: list[tensor_files.Mapped]
    checksum: str


def step_folders(output_dir: Path) -> dict[int, Path]:
    """Return the folders in a run's `output_dir` that are named after a step, in the order of the steps."""
    folders = {}
    for path in output_dir.iterdir():
        match = _STEP.fullmatch(path.name)
        if match and path.is_dir():
            folders[int(match[1])] = path
    return dict(sorted(folders.items()))


def newest_in(path: Path) -> Path:
    """Return the newest checkpoint in a run's folder. Any other path is returned as it is."""
    if path.is_dir() and not (path / MANIFEST).exists():
        for step_folder in reversed(step_folders(path).values()):
            if (step_folder / MANIFEST).exists():
                return step_folder
    return path


@contextmanager
def new_subfolder(folder: Path) -> Iterator[Path]:
    """Make the subfolder for a save. Unless `commit` is called, the checkpoint stays as it was.

    One process calls this, and may let others write there.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with disk.locked(folder):  # Two runs that save here must take turns, or each would sweep away the other's work.
        _sweep(folder, keep=_in_use(folder))
        subfolder = folder / _subfolder_name(secrets.token_hex(4))
        try:
            subfolder.mkdir()
            for path in created:
                disk.sync(path.parent)
            yield subfolder
        except Exception:
            if subfolder.name not in _committed(folder):
                _remove(subfolder)
            raise


def tensor_file_name(rank: int | None) -> str:
    """Return the name of a rank's file in a split run, or for None that of the only file."""
    return TENSORS if rank is None else f"tensors-{rank}.safetensors"


def write_tensors(file: Path, entries: Mapping[str, tensor_files.Entry], approve: Callable[[], None]) -> dict[str, Any]:
    """Write and sync a tensor file, and return its size and checksum. `approve` runs while the disk is busy."""
    if not file.parent.is_dir():
        raise FileNotFoundError(
            f"{file.parent} is not there; each rank writes its own part, so they need a shared folder"
        )
    with disk.writing(file):
        entry = tensor_files.write(file, entries)
    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(disk.sync, file)
        approve()
        synced.result()
    return entry


def commit(subfolder: Path, state: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    folder = subfolder.parent
    _write_manifest(subfolder, state, files)
    for path in (subfolder, folder):
        disk.sync(path)
    disk.replace(subfolder / MANIFEST, folder / MANIFEST)
    disk.sync(folder)
    _sweep(folder, keep={subfolder.name})


def _committed(folder: Path) -> set[str]:
    with suppress(OSError, ValueError):
        return {manifest_of(folder)["folder"]}
    return set()


def _write_manifest(subfolder: Path, state: Mapping[str, Any], files: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "folder": subfolder.name, "files": files, "state": state}
    manifest = json.loads(json.dumps(manifest))  # As it will be read: JSON joins a surrogate pair, for one.
    text = json.dumps({**manifest, "checksum": _checksum(manifest)})
    if len(text) > _LARGEST_MANIFEST:
        raise ValueError(
            f"with its extra, {MANIFEST} would be larger than the limit of 256 MiB; pass large data as arrays in state="
        )
    with disk.writing(subfolder / MANIFEST):
        (subfolder / MANIFEST).write_text(text, encoding="ascii")
    disk.sync(subfolder / MANIFEST)


def read(folder: Path, rank: int = 0, ranks: int = 1) -> Files:
    """Map a checkpoint's files, and verify their checksums.

    The `ranks` divide the files of a split run among them, so the call must succeed on all.
    """
    manifest = manifest_of(folder)
    while True:
        try:
            mapped = {file: _mapped_whole(file, entry) for file, entry in _files_in(folder, manifest).items()}
            break
        except FileNotFoundError as error:
            # Another process has saved meanwhile. A file that is mapped stays readable when it is removed.
            newer = manifest_of(folder)
            if newer["checksum"] == manifest["checksum"]:
                raise DamagedError(f"{error.filename} is missing") from None
            manifest = newer
    for index, (file, entry) in enumerate(_files_in(folder, manifest).items()):
        if (file.name == TENSORS or index % ranks == rank) and mapped[file].checksum() != entry["checksum"]:
            raise DamagedError(f"{file} is damaged: its checksum does not match")
    return Files(folder / MANIFEST, manifest["version"], manifest["state"], list(mapped.values()), manifest["checksum"])


def manifest_of(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{folder} is not a checkpoint's folder: there is no {folder / MANIFEST}. Check the path"
        )
    return upgrade.current_manifest(_read_manifest(folder / MANIFEST))


def remove(folder: Path) -> None:
    """Remove our files, and then the folder if nothing else is in it."""
    disk.unlink(folder / MANIFEST)  # It goes first, so that no damaged checkpoint is left.
    _sweep(folder, keep=set())
    with suppress(OSError):
        folder.rmdir()


def is_unfinished(folder: Path) -> bool:
    """Return whether the folder has only what a first save leaves behind if it is killed."""
    names = [path.name for path in folder.iterdir()]
    return bool(names) and all(map(_is_subfolder_name, names))


def _files_in(folder: Path, manifest: Mapping[str, Any]) -> dict[Path, Any]:
    if not _is_subfolder_name(manifest["folder"]) or not all(map(_OUR_FILES.fullmatch, manifest["files"])):
        raise DamagedError(f"{folder / MANIFEST} is damaged: it names files that no checkpoint has")
    return {folder / manifest["folder"] / name: entry for name, entry in manifest["files"].items()}


def _mapped_whole(file: Path, entry: Mapping[str, Any]) -> tensor_files.Mapped:
    size = file.stat().st_size
    if size != entry["bytes"]:
        raise DamagedError(f"{file} is truncated or damaged: it has {size:,} bytes, not {entry['bytes']:,}")
    return tensor_files.Mapped(file)


class _NewerError(ValueError):
    pass


def _read_manifest(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _LARGEST_MANIFEST:
        raise ValueError(f"{file} is larger than the limit of 256 MiB")
    try:
        manifest = json.loads(file.read_bytes())
    except (RecursionError, ValueError) as error:
        raise DamagedError(f"{file} is truncated or damaged: {error}") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise DamagedError(f"{file} is damaged, or was not written by save_checkpoint")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise _NewerError(f"{file} has version {shown(version)}, and this release reads {VERSION}; upgrade paddle_lr")
    if manifest.get("checksum") != _checksum({key: value for key, value in manifest.items() if key != "checksum"}):
        raise DamagedError(f"{file} is damaged: its checksum does not match")
    return manifest


def _checksum(manifest: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _in_use(folder: Path) -> set[str]:
    """Return the subfolders that must outlive a failed save. A folder that is not ours is refused."""
    names = {path.name for path in folder.iterdir()}
    ours = set(filter(_is_subfolder_name, names))
    if MANIFEST in names:
        try:
            return {manifest_of(folder)["folder"]}
        except _NewerError:
            raise
        except ValueError:
            if ours:
                return ours
    others = sorted(names - ours)
    if others:
        raise ValueError(f"{folder} holds {shown(others)} and no checkpoint; give the checkpoint a folder of its own")
    return set()


def _subfolder_name(token: str) -> str:
    """Return a name that ends in a checksum of `token`, so that no name that a user makes up is taken for ours."""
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
