"""Writing a run's `config.yaml` and `metrics.jsonl`. Only rank 0 does."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from . import log_format


class Log:
    """If a file cannot be written, or is someone else's, this warns once and the run continues.

    Attributes:
        seconds: Those of the last line that a resume has kept.
    """

    def __init__(self, root: Path) -> None:
        self.seconds = 0.0
        self._config = root / log_format.CONFIG
        self._path = root / log_format.METRICS
        self._stream: BinaryIO | None = None
        self._is_off = False
        self._has_warned = False

    def describe(self, facts: Mapping[str, Any], config: str) -> None:
        try:
            if self._config.exists() and log_format.header_of(self._config) is None:
                print(f"paddle_lr: {log_format.CONFIG} in the run's folder is not ours, so it stays as it is.")
                return
            unfinished = self._config.with_name(f".{log_format.CONFIG}")
            unfinished.write_text(log_format.header_line(facts) + config, encoding="utf-8")
            os.replace(unfinished, self._config)
        except OSError as error:
            self._warn(f"{self._config} cannot be written: {error.strerror}")

    def rewind(self, step: int, lines_at_step: int) -> None:
        """Drop what was written after the checkpoint of `step`, and a torn line."""
        with self._guarded():
            if not self._path.exists():
                return
            with self._path.open("r+b") as stream:
                if log_format.is_foreign(stream.readline(log_format.LONGEST_LINE)):
                    self._turn_off(f"{self._path} is not a run's log; move it away to get one")
                    return
                stream.seek(0)
                stream.truncate(self._length_until(stream, step, lines_at_step))

    def _length_until(self, stream: BinaryIO, step: int, lines_at_step: int) -> int:
        length = 0
        for text in stream:
            line = log_format.parsed(text)
            if not text.endswith(b"\n"):
                break
            if line:
                if line["step"] > step or (line["step"] == step and not lines_at_step):
                    break
                lines_at_step -= line["step"] == step
                if isinstance(line.get("seconds"), (int, float)):
                    self.seconds = line["seconds"]
            length += len(text)
        return length

    def add(self, line: Mapping[str, Any]) -> None:
        if self._is_off:
            return
        finite = {key: None if _is_not_finite(value) else value for key, value in line.items()}
        data = f"{json.dumps(finite)}\n".encode()
        with self._guarded():
            if self._stream is None:
                self._stream = self._path.open("ab")
            self._stream.write(data)
            self._stream.flush()  # For a reader of a run in progress.

    def sync(self) -> None:
        """Call this before a save, so that no power cut leaves a checkpoint that is ahead of the log."""
        if self._stream:
            with self._guarded():
                os.fsync(self._stream.fileno())

    def close(self) -> None:
        stream = self._stream
        self._stream = None
        if stream:
            with self._guarded():
                stream.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._turn_off(f"{self._path} cannot be written: {error.strerror}")

    def _turn_off(self, problem: str) -> None:
        self._is_off = True
        self._warn(problem)
        self.close()

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{problem}. The run continues without it", stacklevel=2)


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
