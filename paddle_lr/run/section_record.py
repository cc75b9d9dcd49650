"""A section as flat text, to tell whether a checkpoint is of the same one."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from ..config import values
from ..config.errors import ConfigWarning, printable
from ..config.timeline import Timeline
from ..suites.plans import Plan, plan_of

_MOST_LINES = 10


def record_of(plan: Plan) -> dict[str, Any]:
    timeline = plan.timeline
    epochs = timeline.epochs and str(timeline.epochs)
    keys = flat_keys(plan.section.written)
    # The first group that matches wins, so their order is a part of what the section says.
    if len(plan.section.groups) > 1:
        keys["the order of the groups"] = ", ".join(plan.section.groups)
    return {"length": [timeline.num_iters, epochs, timeline.max_steps], "keys": keys}


def difference(saved: Mapping[str, Any], config: Mapping[str, Any], plan: Plan) -> str:
    """Return a line for each key that differs from the saved section, or an empty string."""
    if plan.suite:  # Its translation holds the length of the run, which may change.
        num_iters, epochs, max_steps = saved["length"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConfigWarning)
            plan = plan_of(config, Timeline(num_iters, epochs and Fraction(epochs), max_steps))
    before = saved["keys"]
    now = record_of(plan)["keys"]
    lines = []
    for key in {**before, **now}:
        keeps_the_rule = key.rpartition(".")[2] in ("fused", "compact")
        if before.get(key) != now.get(key) and not keeps_the_rule:
            lines.append(f"{key}: {before.get(key, 'not written')} -> {now.get(key, 'not written')}")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more"]
    return "".join(f"\n  {printable(line)}" for line in lines)


def flat_keys(mapping: Mapping[str, Any]) -> dict[str, str]:
    return dict(_flat(mapping, ""))


def _flat(value: Any, path: str) -> Iterator[tuple[str, str]]:
    value = values.with_numbers(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flat(item, f"{path}.{key}".removeprefix("."))
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from _flat(item, f"{path}[{index}]")
    elif isinstance(value, (str, bool)):
        yield path, str(value)
    elif isinstance(value, numbers.Real):
        yield path, f"{float(value):.15g}"
    elif value is not None:  # A function, say. Its address differs from run to run.
        yield path, getattr(value, "__qualname__", type(value).__qualname__)
