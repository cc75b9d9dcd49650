"""Nested Python values as JSON, with their tensors and arrays set aside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..paddle_internals.dtypes import as_array, numbers_of

_DEEPEST = 100
_STORED_DTYPES = set("?bBhHiIlLqQefdF")


def _check_depth(name: str, depth: int) -> None:
    if depth > _DEEPEST:
        raise ValueError(
            f"{name[:40]}... contains itself, or is nested more than {_DEEPEST} levels deep; give it a flatter form"
        )


def as_json(value: Any, name: str, depth: int = 0) -> Any:
    """Return `value` with its arrays and tensors as numbers or lists. What JSON would silently change is refused."""
    _check_depth(name, depth)
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    elif paddle.is_tensor(value):
        value = numbers_of(value).tolist()
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(
                    f"{name} has the key {shown(key)}, and the keys of JSON are strings; convert it with str()"
                )
        return {key: as_json(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_json(item, f"{name}[{index}]", depth + 1) for index, item in enumerate(value)]
    if value is not None and not isinstance(value, (str, int, float)):
        raise TypeError(
            f"{name} is a {type(value).__name__}, which JSON cannot hold; "
            "convert it to numbers, text, lists and mappings"
        )
    return value


def packed(value: Any, name: str, arrays: dict[str, Any], depth: int = 0) -> Any:
    """Return JSON from which `unpacked` restores the same types. Tensors, arrays and `bytes` are added to `arrays`."""
    _check_depth(name, depth)
    if isinstance(value, Mapping):
        items = [
            [packed(key, name, arrays, depth + 1), packed(item, f"{name}[{key!r}]", arrays, depth + 1)]
            for key, item in value.items()
        ]
        return {"dict": items}
    if isinstance(value, (list, tuple)):
        listed = [packed(item, f"{name}[{index}]", arrays, depth + 1) for index, item in enumerate(value)]
        return {"tuple": listed} if isinstance(value, tuple) else listed
    if isinstance(value, paddle.Tensor):
        return {"tensor": _set_aside(as_array(value), name, arrays)}
    if isinstance(value, np.ndarray):
        return {"array": _set_aside(np.array(value), name, arrays)}
    if isinstance(value, np.generic) and not isinstance(value, str):
        return {"scalar": _set_aside(np.array(value), name, arrays)}
    if isinstance(value, bytes):
        return {"bytes": _set_aside(np.frombuffer(value, np.uint8), name, arrays)}
    return as_json(value, name)


def _set_aside(array: np.ndarray, name: str, arrays: dict[str, Any]) -> str:
    """Add `array` to `arrays`, and return its key."""
    if array.dtype.char not in _STORED_DTYPES:
        raise TypeError(f"{name} is an array of {array.dtype}, which cannot be saved; convert it to numbers or a list")
    key = str(len(arrays))
    arrays[key] = array
    return key


def unpacked(tree: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(tree, list):
        return [unpacked(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "dict":
        return dict(unpacked(content, arrays))
    if kind == "tuple":
        return tuple(unpacked(content, arrays))
    array = np.asarray(arrays[content]).copy()
    if kind == "tensor":
        return paddle.to_tensor(array)
    if kind == "scalar":
        return array[()]
    if kind == "bytes":
        return array.tobytes()
    return array
