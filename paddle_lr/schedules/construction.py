"""What `build_lr` tells a constructor besides its arguments.

A user's class may construct one of ours, with `warmup="10%"` say, and has no argument to pass the run on. So this one
variable reaches constructors from outside, and they hand it to all that they call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..config.errors import Place
from ..config.timeline import Timeline


class Construction(NamedTuple):
    """A nested mapping is left to the constructor around it, which alone knows how much of the run remains for it."""

    timeline: Timeline = Timeline()
    build_nested: Callable[[Mapping[str, Any], Place, Timeline], Any] | None = None


_BY_HAND = Construction()
_current = ContextVar("construction", default=_BY_HAND)
current_construction = _current.get


@contextmanager
def during(construction: Construction) -> Iterator[None]:
    token = _current.set(construction)
    try:
        yield
    finally:
        _current.reset(token)
