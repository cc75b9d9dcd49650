"""Adapts the docstrings and signatures to the website's API reference."""

import inspect
import re
from typing import Any

import griffe


class AsInHelp(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        """Only under the heading `Examples` is `>>>` shown as code."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_class_members(self, *, cls: Any, **_: Any) -> None:
        """A scheduler's source has internal aliases for its types, and may inherit its constructor."""
        if cls.path.startswith("paddle_lr.custom_lr.") and not cls.name.startswith("_"):
            parameters = inspect.signature(griffe.dynamic_import(cls.path).__init__).parameters.values()
            cls.set_member(
                "__init__", griffe.Function("__init__", parameters=griffe.Parameters(*map(_plain, parameters)))
            )


def _plain(own: inspect.Parameter) -> Any:
    return griffe.Parameter(
        own.name,
        annotation=re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(own.annotation)),
        kind=griffe.ParameterKind[own.kind.name.lower()],
        default=None if own.default is own.empty else repr(own.default),
    )
