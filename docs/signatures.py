"""Adapts the docstrings and signatures to the website's API reference."""

import inspect
import re
from typing import Any

import griffe


class AsInHelp(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        """Rename the heading `Example` to `Examples`, the only one under which `>>>` is shown as code."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_class_members(self, *, cls: Any, **_: Any) -> None:
        """Give a scheduler its run-time signature. Its source has internal type aliases, or inherits `__init__`."""
        if cls.path.startswith("paddle_lr.custom_lr.") and not cls.name.startswith("_"):
            parameters = inspect.signature(griffe.dynamic_import(cls.path).__init__).parameters.values()
            plain = griffe.Parameters(*map(_plain, parameters))
            cls.set_member("__init__", griffe.Function("__init__", parameters=plain))


def _plain(parameter: inspect.Parameter) -> Any:
    return griffe.Parameter(
        parameter.name,
        annotation=re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(parameter.annotation)),
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=None if parameter.default is parameter.empty else repr(parameter.default),
    )
