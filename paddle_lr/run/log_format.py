"""The files in which a run describes itself. Nothing here imports Paddle."""

from __future__ import annotations

import codecs
import json
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import xxhash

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


def with_header(facts: Mapping[str, Any], config: str) -> str:
    return f"{_HEADER}{json.dumps({'format': VERSION, **facts, 'checksum': _checksum(config)})}\n{config}"


def is_as_written(config: Path) -> bool:
    """Say whether a run wrote the file, and nobody has edited it since."""
    facts = header_of(config)
    return facts is not None and facts.get("checksum") == _checksum(_text_of(config).partition("\n")[2])


def _text_of(config: Path) -> str:
    return config.read_text(encoding="utf-8-sig", errors="replace")


def _checksum(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())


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


class ForeignFileError(ValueError):
    """The file is something else than a log."""


def texts_in(stream: BinaryIO) -> Iterator[bytes]:
    """Return the lines from the first that is not empty. An empty or torn log is no foreign file."""
    texts = iter(partial(stream.readline, LONGEST_LINE), b"")
    first = next(filter(bytes.strip, texts), b"").removeprefix(codecs.BOM_UTF8)
    line = parsed(first)
    has_line_end = b"\n" in first or b"\r" in first
    is_torn = line is None and not has_line_end and first[: len(_START)] == _START[: len(first)]
    # Other logs have a `step` too, and those of a `writer` even our tags.
    has_our_tags = any(key in (LOSS, SKIPPED) or key.startswith(EVAL) for key in line or ())
    if not is_torn and not (line and has_our_tags and {"epoch", "seconds"} <= line.keys()):
        raise ForeignFileError
    return chain([first], texts)
