"""What a stream of Hugging Face's `datasets` keeps to itself."""

from __future__ import annotations

from typing import Any


def has_shuffle_buffer(dataset: Any) -> bool:
    """Return whether any stage of the stream, which is a tree of stages, shuffles through a buffer."""
    return _contains_buffer(dataset._ex_iterable)


def _contains_buffer(stage: Any) -> bool:
    children = list(getattr(stage, "ex_iterables", ()))
    if hasattr(stage, "ex_iterable"):
        children.append(stage.ex_iterable)
    return type(stage).__name__ == "BufferShuffledExamplesIterable" or any(map(_contains_buffer, children))
