"""Reaching into a suite's modules. Nothing here imports Paddle, which PaddleX refuses to find imported."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any


def replace_everywhere(module: ModuleType, name: str, new: Any) -> None:
    """Replace an attribute of `module`, also in the modules that imported it by name, such as the script."""
    old = getattr(module, name)
    for other in [module, *sys.modules.values()]:
        if type(other) is ModuleType and vars(other).get(name) is old:
            setattr(other, name, new)


def config_around(key: str, part: Any) -> Any:
    """Return the config that has `part` under `key`.

    A suite gives its builder only that part. The whole is a variable of a caller, or an attribute of its `self`.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back:
        frame = frame.f_back
        variables = frame.f_locals
        attributes = getattr(variables.get("self"), "__dict__", {})
        for value in (*variables.values(), *attributes.values()):
            if isinstance(value, dict) and value.get(key) is part:
                return value
    raise RuntimeError(f"paddle_lr cannot find the config that {key} belongs to; pass config[{key!r}], not a copy")
