"""A file and those that it includes, as one mapping."""

from __future__ import annotations

import os
from functools import reduce
from typing import Any

from . import values
from .errors import Place, shown
from .nodes import MAX_NODES
from .placed import Located, PlacedDict, assembled
from .reader import read_file

MAX_CHAIN = 16
MAX_FILES = 100
INHERITED = "_inherited_"
_DETECTION = "_BASE_"
_SEG = "_base_"
INCLUDE_KEYS = (_DETECTION, _SEG)


def read_config(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read a file, with the includes of PaddleDetection (`_BASE_`) and PaddleSeg (`_base_`)."""
    includer = _Includer()
    config = includer.read(os.fspath(path), ())
    if includer.files > 1:
        _drop_marks(config)
    return config


class _Includer:
    def __init__(self) -> None:
        self.files = 0
        self._nodes = 0

    def read(self, name: str, chain: tuple[str, ...]) -> PlacedDict:
        config, nodes = read_file(name)
        self.files += 1
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            raise Place(file=chain[0]).error(
                f"with its includes, the file has more than {MAX_NODES:,} nodes; move data out of the config", 1
            )
        keys = [key for key in INCLUDE_KEYS if key in config]
        if len(keys) > 1:
            raise config.place.at(_SEG).error(f"merges in another order than {_DETECTION}; keep one of them")
        for key in keys:
            listed = config.pop(key)
            place = config.place.at(key)
            names = values.list_of(Located)([listed] if isinstance(listed, str) else listed or [], place)
            bases = [self._base(written, at, (*chain, name)) for written, at in names]
            if key == _SEG:
                for base in bases:
                    config = merged(base, config)
            else:
                config = reduce(merged, (*bases, config))
        return config

    def _base(self, written: Any, place: Place, chain: tuple[str, ...]) -> PlacedDict:
        if not isinstance(written, str) or "\0" in written:
            raise place.error(f"expected the path of a file, got {shown(written)}")
        name = os.path.join(os.path.dirname(chain[-1]), os.path.expanduser(written))
        if not os.path.isfile(name):
            raise place.error(f"there is no file {shown(written)}; the path is relative to this file's folder")
        # The shorter name is for messages. After a link, `..` may lead elsewhere.
        short = os.path.normpath(name)
        if os.path.realpath(short) == os.path.realpath(name):
            name = short
        if any(os.path.samefile(name, other) for other in chain):
            raise place.error(f"the includes form a cycle: {' -> '.join((*chain, name))}; remove one of them")
        if len(chain) >= MAX_CHAIN:
            raise place.error(f"the chain of includes is longer than {MAX_CHAIN} files; merge some of them")
        if self.files >= MAX_FILES:
            raise place.error(f"with its includes, the config has more than {MAX_FILES} files; merge some of them")
        try:
            return self.read(name, chain)
        except OSError as error:
            raise place.error(f"{shown(written)} cannot be read: {error.strerror}") from error


def can_merge(under: Any, over: Any) -> bool:
    """Return whether both are untagged mappings. To PaddleDetection, a tagged mapping is an object."""
    return all(isinstance(side, PlacedDict) and not side.is_tagged for side in (under, over))


def merged(under: PlacedDict, over: PlacedDict) -> PlacedDict:
    """Return `under` updated with `over`. Mappings merge, and anything else is replaced."""
    if not values.flag(over.get(INHERITED, True), over.place.at(INHERITED)):
        del over[INHERITED]
        return over
    entries = {key: Located(value, under.place.at(key)) for key, value in under.items()}
    for key, value in over.items():
        is_merged = can_merge(under.get(key), value)
        entries[key] = Located(merged(under[key], value) if is_merged else value, over.place.at(key))
    result = assembled(over.place, entries)
    still_shadowed = {key: line for key, line in under.shadowed.items() if key not in over}
    result.shadowed = {**still_shadowed, **over.shadowed}
    return result


def _drop_marks(mapping: dict[Any, Any]) -> None:
    """Remove the `_inherited_` keys that are left because they had no merge to prevent."""
    mapping.pop(INHERITED, None)
    for value in mapping.values():
        if isinstance(value, dict):
            _drop_marks(value)
