"""The files in which a run describes itself. Nothing here imports Paddle."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

VERSION = 1
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
LOSS = "train/loss"
GRAD_NORM = "train/grad_norm"
RATE = "learning_rate/"
EVAL = "eval/"
RATIO = "update_ratio/"
SKIPPED = "skipped"
LONGEST_LINE = 2**20
_START = b'{"step": '
# The first line of the config. It marks the file as ours, and says what the schedule was built for.
_HEADER = "# paddle_lr run: "


def header_line(facts: Mapping[str, Any]) -> str:
    return f"{_HEADER}{json.dumps({'format': VERSION, **facts})}\n"


def header_of(config: Path) -> dict[str, Any] | None:
    """Return the facts in the first line, or None if no run wrote the file."""
    with config.open(encoding="utf-8-sig", errors="replace") as stream:
        line = stream.readline(LONGEST_LINE)
    try:
        facts = orjson.loads(line.removeprefix(_HEADER))
    except ValueError:
        return None
    return facts if line.startswith(_HEADER) and isinstance(facts, dict) else None


def parsed(text: bytes) -> dict[str, Any] | None:
    """Return a line of the log, or None if the text is not one."""
    try:
        line = orjson.loads(text)
    except ValueError:
        return None
    return line if type(line) is dict and type(line.get("step")) is int else None


def is_foreign(first_line: bytes) -> bool:
    """Say whether a file with this first line is something else than a log. An empty or torn one is not."""
    line = parsed(first_line)
    if line is None:
        return first_line.endswith(b"\n") or first_line[: len(_START)] != _START[: len(first_line)]
    # Other tools' logs have a `step` too.
    return not any(key in (LOSS, SKIPPED) or key.startswith(EVAL) for key in line)
