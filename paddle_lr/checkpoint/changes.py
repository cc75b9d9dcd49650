"""The warning about how the current run differs from the saved one. It stays short for any number of parameters."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from ..config.errors import printable

_MOST_LINES = 5


def warn_of_changes(changes: Mapping[str, str]) -> None:
    """Warn of `changes`, which maps a parameter's name to a description of what has changed."""
    names_by_change: dict[str, list[str]] = {}
    for name, change in changes.items():
        names_by_change.setdefault(change, []).append(name)
    listed = list(names_by_change.items())
    lines = []
    for change, names in listed[:_MOST_LINES]:
        subject = ", ".join(names[:2])
        if len(names) > 2:
            subject += f" and {len(names) - 2:,} more"
        lines.append(f"{subject}: {change}")
    rest = sum(len(names) for _, names in listed[_MOST_LINES:])
    if rest:
        lines.append(f"and {rest:,} more parameters; describe(optimizer) has the current settings")
    if lines:
        text = "".join(f"\n  {printable(line)}" for line in lines)
        warnings.warn(
            "these parameters continue with other settings than in the saved run; "
            f"if you did not mean that, restore the old config:{text}",
            stacklevel=2,
        )
