"""One YAML or JSON file as plain data that remembers its lines."""

from __future__ import annotations

import json
import re
from collections.abc import Hashable
from typing import Any

from .errors import KeyPath, Place, shown
from .nodes import MAX_BYTES, Node, parse
from .placed import SECTION, PlacedDict
from .scalars import has_foreign_tag, scalar_value

_LOCAL_TAG = re.compile(r"!(\w+)")
_JSON_ESCAPE = re.compile(rb"\\\\|(\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})", re.IGNORECASE)


def read_file(name: str) -> tuple[PlacedDict, int]:
    """Return the file's mapping and its number of nodes. No code runs, and only `OPTIMIZER` must have unique keys."""
    with open(name, "rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if name.lower().endswith(".json") and len(data) <= MAX_BYTES:
        data = _JSON_ESCAPE.sub(_join_surrogates, data).replace(b"\t", b" ")  # A raw tab in JSON is never text.
    root = parse(data, Place(file=name))
    if not root.is_mapping:
        raise Place(file=name).error(f"expected `key: value` lines, with an {SECTION} section", root.line)
    return _Reader(name).value(root, (), root.line), root.size


def read_value(text: str, place: Place) -> Any:
    """Parse a value for the key at `place`, as the file would give it."""
    if not text.strip():
        return None
    root = parse(text.encode(errors="replace"), place)
    return _Reader(place.file).value(root, place.path, place.line or 1)


def _join_surrogates(escape: re.Match[bytes]) -> bytes:
    """Join a surrogate pair. JSON writes an emoji as two escapes, which YAML refuses."""
    return json.loads(b'"%s"' % escape[1]).encode() if escape[1] else escape[0]


def _is_ours(path: KeyPath) -> bool:
    return path[:1] == (SECTION,)


class _Reader:
    """Turns nodes into data. Each use of an alias gets its own copy, with its own key path."""

    def __init__(self, file: str | None) -> None:
        self._lines: dict[KeyPath, int] = {}
        self._file = Place((), file, self._lines)
        self._scalars: dict[tuple[Node, bool], object] = {}

    def value(self, node: Node, path: KeyPath, line: int) -> Any:
        self._lines[path] = line
        if _is_ours(path) and has_foreign_tag(node.event):
            raise self._file.at(*path).error(f"the tag {shown(node.event.tag)} is not supported; write plain values")
        if node.is_list:
            return [self.value(item, (*path, index), item.line) for index, item in enumerate(node.children)]
        if not node.is_mapping:
            return self._scalar(node, _is_ours(path))
        mapping = PlacedDict()
        shadowed: dict[Hashable, int] = {}
        mapping.place = self._file.at(*path)
        if tag := _LOCAL_TAG.fullmatch(node.event.tag or ""):
            mapping["name"] = tag[1]
            mapping.is_tagged = True
        for key, (key_line, child) in self._entries(node, path, shadowed).items():
            mapping[key] = self.value(child, (*path, key), key_line)
        if shadowed:
            mapping.shadowed = shadowed
        return mapping

    def _scalar(self, node: Node, is_ours: bool = False) -> object:
        if (node, is_ours) not in self._scalars:
            self._scalars[node, is_ours] = scalar_value(node.event, decimal_only=is_ours)
        return self._scalars[node, is_ours]

    def _key(self, node: Node) -> Hashable:
        return tuple(map(self._key, node.children)) if node.levels else self._scalar(node)

    def _entries(self, mapping: Node, path: KeyPath, shadowed: dict[Hashable, int]) -> dict[Hashable, tuple[int, Node]]:
        """Return each key's line and value. Written keys outrank merged ones, and an earlier merge a later one."""
        merged: dict[Hashable, tuple[int, Node]] = {}
        written: dict[Hashable, tuple[int, Node]] = {}
        first_lines: dict[Hashable, int] = {}
        for key_node, child in zip(mapping.children[::2], mapping.children[1::2]):
            key = self._key(key_node)
            if key in first_lines and _is_ours((*path, key)):
                problem = f"duplicate key; it is also on line {first_lines[key]}. Remove one of them"
                raise self._file.at(*path, key).error(problem, key_node.line)
            if key in first_lines:
                shadowed[key] = first_lines[key]
            first_lines[key] = key_node.line
            sources = child.children if child.is_list else [child]
            if key == "<<" and all(source.is_mapping for source in sources):
                for source in reversed(sources):
                    merged.update(self._entries(source, path, {}))
            else:
                written[key] = (key_node.line, child)
        return merged | written
