"""Reaching into a script that was not written for us."""

from __future__ import annotations

import inspect
import sys
from types import ModuleType
from typing import Any


def replace_everywhere(module: ModuleType, name: str, new: Any) -> None:
    """Other modules, the script among them, may have imported the old one by its name."""
    old = getattr(module, name)
    for other in [module, *sys.modules.values()]:
        if type(other) is ModuleType and vars(other).get(name) is old:
            setattr(other, name, new)


def config_around(key: str, part: Any) -> Any:
    """A suite gives its builder one `part` of the config. The whole is a variable of a caller, or of its `self`."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        variables = frame.f_locals
        for value in (*variables.values(), *getattr(variables.get("self"), "__dict__", {}).values()):
            if isinstance(value, dict) and value.get(key) is part:
                return value
    raise RuntimeError(f"paddle_lr cannot find the config that {key} belongs to; pass config[{key!r}], not a copy")
