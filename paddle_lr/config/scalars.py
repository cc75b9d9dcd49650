"""What a YAML scalar means."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any

import yaml

_STANDARD = "tag:yaml.org,2002:"
_LONGEST_VALUE = 400  # Reading an integer takes time quadratic in its length.
_DIGITS = rf"[0-9][0-9_]{{0,{_LONGEST_VALUE}}}"
_WHOLE = re.compile(rf"[-+]?{_DIGITS}")
_DECIMAL = re.compile(rf"[-+]?({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?")
_yaml = yaml.SafeLoader("")


def number_in(text: str) -> int | float | None:
    """Return the decimal number that `text` spells, if any. YAML 1.1 would take `2e-5` for text."""
    if _WHOLE.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text.replace("_", "")) if _DECIMAL.fullmatch(text) else None


def has_foreign_tag(event: Any) -> bool:
    plain_tags = ("str", "int", "float", "bool", "null", "map", "seq")
    return event.tag not in (None, "!") and event.tag.removeprefix(_STANDARD) not in plain_tags


def scalar_value(event: Any, *, decimal_only: bool) -> object:
    """Return the value of a scalar. What has none, such as the date `2024-13-45`, stays text.

    With `decimal_only`, `010` is 10 and `1:30` is text, where YAML 1.1 has 8 and 90.
    """
    read = _value_of if len(event.value) > _LONGEST_VALUE else _cached_value_of
    return read(event.value, event.tag, tuple(event.implicit), decimal_only)


def _value_of(text: str, tag: str | None, implicit: tuple[bool, bool], decimal_only: bool) -> object:
    number = number_in(text) if implicit[0] else None
    if (decimal_only and isinstance(number, int)) or (isinstance(number, float) and math.isfinite(number)):
        return number
    tag = tag or _yaml.resolve(yaml.ScalarNode, text, implicit)
    kind = tag.removeprefix(_STANDARD)
    if kind not in ("int", "float", "bool", "null", "timestamp") or len(text) > _LONGEST_VALUE:
        return text
    if decimal_only and ":" in text:
        return text
    try:
        return _yaml.yaml_constructors[tag](_yaml, yaml.ScalarNode(tag, text))
    except (AttributeError, LookupError, ValueError):
        return text


# A folder of configs says the same few words again and again.
_cached_value_of = lru_cache(maxsize=4096)(_value_of)
