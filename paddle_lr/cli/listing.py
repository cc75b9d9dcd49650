"""`paddle-lr list`."""

from __future__ import annotations

import shutil
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from ..builders.registry import SCHEDULERS
from ..config.arguments import schema_of
from ..config.docstrings import summary_of
from ..config.errors import ConfigError, Place, printable
from .output import BOLD, UsageError, styled

_FAMILIES = {
    "_phases": "Phases",
    "_paddlenlp": "Prompt tuning and PaddleNLP",
    "_paddle": "Paddle",
    "_paddle_cycles": "Paddle",
    "_paddlevideo": "PaddleVideo",
    "_suites": "PaddleClas, PaddleOCR and PaddleDetection",
    "_mead": "mead",
}
_OTHERS = "Other packages"
_COMMON_ARGUMENTS = ("last_epoch", "verbose", "num_iters")


class Entry(NamedTuple):
    name: str
    arguments: list[str]
    formula: str
    counts_updates: bool


def entry_of(name: str, cls: type) -> Entry:
    arguments = []
    for key, parameter in schema_of(cls).parameters.items():
        if key not in _COMMON_ARGUMENTS:
            is_required = parameter.default is parameter.empty
            arguments.append(key if is_required else f"{key}={_as_yaml(parameter.default)}")
    return Entry(name, arguments, summary_of(cls), bool(getattr(cls, "iter_step", False)))


def _as_yaml(value: object) -> str:
    if value is None or isinstance(value, (bool, tuple)):
        return {None: "null", True: "true", False: "false"}.get(value, "[]")  # type: ignore[arg-type]
    return f"{value:g}" if isinstance(value, float) else str(value)


def families() -> dict[str, list[Entry]]:
    found: dict[str, list[Entry]] = {family: [] for family in (*_FAMILIES.values(), _OTHERS)}
    for name in sorted(SCHEDULERS.names(), key=str.casefold):
        cls = SCHEDULERS.named_in({"name": name}, Place())
        family = _FAMILIES.get(cls.__module__.removeprefix("paddle_lr.custom_lr."), _OTHERS)
        found[family].append(entry_of(name, cls))
    return {family: entries for family, entries in found.items() if entries}


def run(args: Namespace) -> int:
    if args.name is None:
        for family, entries in families().items():
            print(styled(family, BOLD), *(line for entry in entries for line in _lines(entry)), "", sep="\n")
    else:
        try:
            cls = SCHEDULERS.named_in({"name": args.name}, Place())
        except ConfigError as error:
            raise UsageError(error.problem) from None
        entry = entry_of(cls.__name__, cls)
        unit = "update" if entry.counts_updates else "epoch"
        print(*_lines(entry), f"      By default, a step is an {unit}.", sep="\n")
    print("t counts steps: updates with `iter_step: true`, and else epochs. A length may have a unit, as in `10%`.")
    return 0


def _lines(entry: Entry) -> Iterator[str]:
    width = max(40, min(120, shutil.get_terminal_size().columns))
    call = printable(f"{entry.name}({', '.join(entry.arguments)})")
    for line in textwrap.wrap(call, width, initial_indent="  ", subsequent_indent="          "):
        yield line.replace(f"  {entry.name}(", f"  {styled(entry.name, BOLD)}(", 1)
    yield from textwrap.wrap(printable(entry.formula), width, initial_indent="      ", subsequent_indent="      ")
