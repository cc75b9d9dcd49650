"""A plan as the text of a config, which has only our section and the length of the run."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import yaml

from ..config.placed import SECTION
from ..config.scalars import number_in
from .plans import Plan
from .source import optional, plain_number, untied


def as_yaml(plan: Plan) -> str:
    timeline = plan.timeline
    length = optional({"epochs": timeline.epochs and plain_number(timeline.epochs), "max_steps": timeline.max_steps})
    config = {**length, SECTION: plan.section.written}
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)


class _Dumper(yaml.SafeDumper):
    """Writes mappings in blocks and lists of values on one line, as people write them."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_data(self, data: Any) -> yaml.Node:
        data = untied(data)
        if isinstance(data, (list, tuple)):
            is_flat = not any(isinstance(item, (Mapping, list, tuple)) for item in data)
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)
        if isinstance(data, str) and (not data.isprintable() or number_in(data) is not None):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        if isinstance(data, str):
            return self.represent_str(str(data))
        if isinstance(data, Mapping):
            return self.represent_dict(data)
        if data is None or type(data) in (bool, int, float):
            return super().represent_data(data)
        return self.represent_data(_plain(data))


def _plain(value: Any) -> Any:
    """A section that is written in Python may hold what YAML cannot. A function, say, becomes its name."""
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range) else getattr(value, "__qualname__", type(value).__qualname__)
