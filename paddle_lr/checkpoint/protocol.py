"""A checkpoint is a set of named components. Each dumps itself, checks what was saved, and then commits to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Commit = Callable[[], None]


def nothing() -> None:
    pass


class Saved(NamedTuple):
    """What a component stores: `state` is JSON, and `arrays` are its tensors.

    On a load, `is_own` is false for a rank that the saved run did not have, which gets rank 0's state.
    """

    state: Any
    arrays: Mapping[str, Any] = MappingProxyType({})
    is_own: bool = True


class Component:
    """One piece of a checkpoint. With `is_per_rank`, each rank's state is kept; otherwise rank 0's serves all.

    With `is_per_stage`, the states of a pipeline's stages are joined. An array that is `LocalShard` may be a part of a
    tensor. On a load, each array is `Stored`.
    """

    is_per_rank = False
    is_per_stage = False

    def dump(self) -> Saved:
        raise NotImplementedError

    def rank_arrays(self) -> Mapping[str, Any]:
        """Return the arrays of a shared component that differ on this rank. On a load, they replace the shared ones."""
        return {}

    def check(self, saved: Saved | None) -> Commit:
        """Raise if `saved` does not fit. Nothing changes until the result is called."""
        raise NotImplementedError

    def report(self, saved: Saved | None) -> None:
        """After all commits, warn of what differs from the saved run."""


class Record(Component):
    """JSON that is only carried along."""

    def __init__(self, state: Any = None) -> None:
        self.state = state

    def dump(self) -> Saved:
        return Saved(self.state)

    def check(self, saved: Saved | None) -> Commit:
        return nothing
