"""What a YAML scalar means."""

from __future__ import annotations

import re
from typing import Any

import yaml

_STANDARD = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]{0,400}"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_yaml = yaml.SafeLoader("")


def number_in(text: str) -> int | float | None:
    """The decimal number that `text` spells, if any. YAML 1.1 would take `2e-5` for text and `010` for 8."""
    if _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _DECIMAL.fullmatch(text) else None


def has_foreign_tag(event: Any) -> bool:
    plain_tags = ("str", "int", "float", "bool", "null", "map", "seq")
    return event.tag not in (None, "!") and event.tag.removeprefix(_STANDARD) not in plain_tags


def scalar_value(event: Any) -> object:
    """The value of a scalar. What has none, such as the date `2024-13-45`, stays text."""
    text, is_plain = event.value, event.implicit[0]
    if (is_plain or event.tag == _STANDARD + "int") and (number := number_in(text)) is not None:
        return number
    tag = event.tag or _yaml.resolve(yaml.ScalarNode, text, event.implicit)
    kind = tag.removeprefix(_STANDARD)
    is_base_60 = kind in ("int", "float") and ":" in text
    if is_base_60 or kind not in ("int", "float", "bool", "null", "timestamp"):
        return text
    try:
        return _yaml.yaml_constructors[tag](_yaml, yaml.ScalarNode(tag, text))
    except (AttributeError, LookupError, ValueError):
        return text
