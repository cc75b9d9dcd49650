"""From YAML text to a tree of nodes, within limits."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from .errors import ConfigError, Place, shown

MAX_BYTES = 2**20
MAX_LEVELS = 32
MAX_NODES = 100_000
_TOO_DEEP = f"the file is nested more than {MAX_LEVELS} levels deep; write it with fewer levels"
_LOOKALIKES = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space with a plain one",
    "\N{FULLWIDTH COLON}": "replace the full-width colon with ': '",
}


class BrokenFile(ConfigError):
    """The bytes are not YAML."""

    code = "not-yaml"


@dataclass(eq=False)
class Node:
    """A scalar, a list, or a mapping whose children are its keys and values in turn. Aliases share a node."""

    event: Any
    children: list[Node]
    size: int = 1
    levels: int = 0

    @property
    def line(self) -> int:
        return _line(self.event)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.event, yaml.MappingStartEvent)

    @property
    def is_list(self) -> bool:
        return isinstance(self.event, yaml.SequenceStartEvent)


def _line(event: Any) -> int:
    return event.start_mark.line + 1


def parse(data: bytes, file: Place) -> Node:
    """Return the root of the file's one document."""
    if len(data) > MAX_BYTES:
        raise file.error("the file is larger than the limit of 1 MiB; move data out of the config")
    try:
        # Only libyaml's parser reaches the node limit within a second.
        return _Composer(yaml.parse(data, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader)), file).document()
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise file.error(f"unreadable text ({error.reason}): save the file as UTF-8", line, kind=BrokenFile) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, data, file) from None


def _syntax_error(error: Any, data: bytes, file: Place) -> Exception:
    problem = f"broken YAML: {error.problem}"
    line = error.problem_mark.line
    before = data[: error.problem_mark.index]
    # libyaml looks ahead, and may meet its own limit of depth before we meet ours.
    if sum(map(before.count, b"[{")) - sum(map(before.count, b"]}")) > MAX_LEVELS:
        return file.error(_TOO_DEEP, line + 1)
    if error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    suspect = b"".join(data.splitlines()[max(0, line - 1) : line + 1])
    for character, remedy in _LOOKALIKES.items():
        if character.encode() in suspect:
            problem += f"; {remedy}"
    return file.error(problem, line + 1, kind=BrokenFile)


class _Composer:
    """Counts nodes as they are parsed. PyYAML's own composer reads the whole file first, at any depth."""

    def __init__(self, events: Iterator[Any], file: Place) -> None:
        self._events = events
        self._file = file
        self._anchors: dict[str, Node] = {}
        self._open: list[Node] = []
        self._size = 0

    def document(self) -> Node:
        roots = (self._node(event) for event in self._events if isinstance(event, yaml.NodeEvent))
        filled = (root for root in roots if getattr(root.event, "value", None) != "")
        root = next(filled, None)
        if root is None:
            raise self._file.error("the file is empty; write an OPTIMIZER section in it", 1)
        second = next(filled, None)
        if second is not None:
            raise self._file.error(
                "a second YAML document starts here; a config is one document, so remove the `---`", second.line
            )
        return root

    def _node(self, event: Any) -> Node:
        is_alias = isinstance(event, yaml.AliasEvent)
        is_collection = isinstance(event, yaml.CollectionStartEvent)
        node = self._aliased(event) if is_alias else Node(event, [], levels=int(is_collection))
        self._size += node.size
        if self._size > MAX_NODES:
            raise self._error(
                f"the file has more than {MAX_NODES:,} nodes, with aliases expanded; move data out of the config", event
            )
        if len(self._open) + node.levels > MAX_LEVELS:
            raise self._error(_TOO_DEEP, event)
        if event.anchor and not is_alias:
            self._anchors[event.anchor] = node
        if is_collection:
            self._fill(node)
        return node

    def _fill(self, node: Node) -> None:
        self._open.append(node)
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            child = self._node(event)
            node.children.append(child)
            node.size += child.size
            node.levels = max(node.levels, child.levels + 1)
        self._open.pop()

    def _aliased(self, event: Any) -> Node:
        node = self._anchors.get(event.anchor)
        if node is None:
            raise self._error(
                f"the alias {shown(event.anchor)} has no anchor before it; if it is a pattern, put it in quotes", event
            )
        if node in self._open:
            raise self._error(f"the alias {shown(event.anchor)} contains itself; write its value out", event)
        return node

    def _error(self, problem: str, event: Any) -> Exception:
        place = self._file
        for node in self._open:
            if node.is_list:
                place = place.at(len(node.children))
            elif len(node.children) % 2:
                place = place.at(getattr(node.children[-1].event, "value", "?"))
        return place.error(problem, _line(event))
