"""What a class's docstring, in Google's style, says for `paddle-lr list` and the JSON Schema."""

from __future__ import annotations

import inspect
import re
from typing import Any


def summary_of(cls: type) -> str:
    """Return the text before the first heading, on one line."""
    return " ".join(re.split(r"(?m)^(?:Args|Attributes|Examples?):$", _text_of(cls))[0].split())


def argument_notes(cls: Any) -> dict[str, str]:
    arguments = _text_of(cls).partition("\nArgs:\n")[2].partition("\n\n")[0]
    notes = re.findall(r"(?m)^    (\w+)(?: ?\(.*?\))?: (.*(?:\n        .*)*)", arguments)
    return {name: " ".join(text.split()) for name, text in notes}


def _text_of(cls: type) -> str:
    return inspect.cleandoc(cls.__doc__ or "")
