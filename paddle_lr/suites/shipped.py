"""The configs that come with a suite, and the number of cards that each was made for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config.errors import Place
from ..config.loading import INCLUDE_KEYS
from ..config.placed import place_of
from ..config.reader import read_file

_IN_A_COMMENT = re.compile(rb"#.*?\b([1-9][0-9]?) ?(?:gpu|card)", re.IGNORECASE)
_IN_A_NAME = re.compile(rb"_([1-9][0-9]?)gpu")
# By the suite's package and the folder under `configs`, from the suites' documentation. None is for "not known".
_CARDS: Mapping[str, Mapping[str, int | None]] = {
    "ppdet": {
        "*": 8,
        **dict.fromkeys(("picodet", "rtdetr"), 4),
        **dict.fromkeys(("keypoint", "mot", "pose3d", "ppyolo", "retinanet", "rotate", "semi_det", "ssd")),
    },
    "ppocr": {"*": 8},
    "paddleseg": {"*": 4, "quick_start": None},
    "ppcls": {"*": None, "ImageNet": 4},
}


def shipped_files(path: Path) -> Iterator[Path]:
    """Yield the file itself if it lies among a suite's configs, or else such files among all that it includes.

    The includes must have passed the checks of `read_config`.
    """
    if _place_in_suite(path):
        yield path
        return
    config, _ = read_file(str(path))
    for key in INCLUDE_KEYS:
        names = config.get(key) or []
        for name in [names] if isinstance(names, str) else names:
            yield from shipped_files(path.parent / os.path.expanduser(name))


def cards_for(path: Path, config: Mapping[str, Any]) -> int | None:
    """Return what a shipped file's name or comments say, or else what is usual in its folder."""
    included = {place_of(value, Place()).file for value in config.values()}
    files = [path, *sorted(Path(file) for file in included if file)]
    texts = map(Path.read_bytes, files)
    for match in (_IN_A_NAME.search(path.name.encode()), *map(_IN_A_COMMENT.search, texts)):
        if match:
            return int(match[1])
    package, folder = _place_in_suite(path) or ("", "")
    return _CARDS[package].get(folder, _CARDS[package]["*"]) if package else None


def _place_in_suite(path: Path) -> tuple[str, str] | None:
    """Return the suite's package, and the first name below its `configs`."""
    path = path.resolve()
    for configs in path.parents:
        for package in _CARDS if configs.name == "configs" else ():
            if configs.parent.name == package or (configs.parent / package).is_dir():
                return package, path.relative_to(configs).parts[0]
    return None
