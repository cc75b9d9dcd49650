"""A run's `metrics.jsonl` as arrays. Nothing here imports Paddle."""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.errors import ConfigError
from . import log_format
from .log_format import SKIPPED

_MOST_TAGS = 10_000


class Series(NamedTuple):
    """One tag's values, in the order of the log. A null is NaN."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Metrics:
    """`series` are in the order in which their tags first come. `skips` has the steps for each reason."""

    series: Mapping[str, Series]
    skips: Mapping[str, list[int]]
    unreadable_lines: int

    def under(self, prefix: str) -> dict[str, Series]:
        return {tag.removeprefix(prefix): series for tag, series in self.series.items() if tag.startswith(prefix)}


def read_metrics(path: Path) -> Metrics:
    """Read the log as far as it goes. The last line of a run in progress may be unfinished."""
    # Lines with the same keys share a table, so that a line costs one call.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    skips = defaultdict(list)
    unreadable = 0
    for line in _lines(path):
        if line is None:
            unreadable += 1
        elif SKIPPED in line:
            skips[str(line[SKIPPED])].append(line["step"])
        else:
            table = tables[tuple(line)]
            numbers = list(line.values())
            try:
                table.fromlist(numbers)
            except TypeError:
                table.fromlist([number if isinstance(number, (int, float)) else math.nan for number in numbers])
            if len(tables) > _MOST_TAGS:
                raise ConfigError(f"has more than {_MOST_TAGS:,} kinds of line; use fewer names", file=str(path))
    return Metrics(_series_in(tables), dict(skips), unreadable)


def _lines(path: Path) -> Iterator[dict[str, Any] | None]:
    with path.open("rb") as stream:
        try:
            texts = log_format.texts_in(stream)
        except log_format.ForeignFileError:
            raise ConfigError("is not the log of a paddle_lr.Run", file=str(path), line=1) from None
        for text in texts:
            line = log_format.parsed(text)
            if line or (text.endswith(b"\n") and text.strip()):
                yield line


def _series_in(tables: Mapping[tuple[str, ...], array[float]]) -> dict[str, Series]:
    parts = defaultdict(list)
    for keys, table in tables.items():
        columns = np.frombuffer(table).reshape(-1, len(keys)).T
        steps = columns[keys.index("step")]
        for key, column in zip(keys, columns):
            if key not in ("step", "epoch"):
                parts[key].append((steps, column))
    series = {}
    for tag, pairs in parts.items():
        steps, values = map(np.concatenate, zip(*pairs))
        order = np.argsort(steps, kind="stable")
        series[tag] = Series(steps[order], values[order])
    return series
