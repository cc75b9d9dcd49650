"""Noticing the collectives that others make. Paddle has no hook for them, but each asks its group for the backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paddle.distributed.communication.group import Group, _GroupManager


class _WatchedGroup(Group):
    on_use: Callable[[], None]

    @property
    def process_group(self) -> Any:
        self.on_use()
        return super().process_group


@contextmanager
def on_collectives(call: Callable[[], None]) -> Iterator[None]:
    """Call `call` before each collective that Python code makes within the block."""
    groups = [group for group in _GroupManager.group_map_by_id.values() if type(group) is Group]
    for group in groups:
        group.on_use = call
        group.__class__ = _WatchedGroup
    try:
        yield
    finally:
        for group in groups:
            group.__class__ = Group
            del group.on_use
