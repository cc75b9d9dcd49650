"""Writing a run's `config.yaml` and `metrics.jsonl`. Only rank 0 does."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from ..checkpoint import disk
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
            if self._config.exists() and not log_format.is_as_written(self._config):
                print(f"paddle_lr: {log_format.CONFIG} in the run's folder is yours, so it stays as it is.")
                return
            unfinished = self._config.with_name(f".{log_format.CONFIG}")
            unfinished.write_text(log_format.with_header(facts, config), encoding="utf-8")
            disk.replace(unfinished, self._config)
        except OSError as error:
            self._warn(f"{self._config} cannot be written: {error.strerror}")

    def start_anew(self) -> None:
        """Move an earlier log aside. It may be all that is left of a run whose checkpoints were removed."""
        with self._guarded():
            if not self._path.is_file() or not self._path.stat().st_size:
                return
            with self._path.open("rb") as stream:
                log_format.texts_in(stream)
            names = (self._path.with_name(f"metrics.earlier-{number}.jsonl") for number in count(1))
            aside = next(name for name in names if not name.exists())
            disk.replace(self._path, aside)
            print(f"paddle_lr: the earlier log has no checkpoint to continue from. It is now {aside.name}.")

    def rewind(self, step: float, lines_at_step: int) -> None:
        """Drop what was written after the checkpoint of `step`, and a torn line."""
        with self._guarded():
            if self._path.exists():
                with self._path.open("r+b") as stream:
                    self._cut(stream, step, lines_at_step)

    def _cut(self, stream: BinaryIO, step: float, lines_at_step: int) -> None:
        length = 0
        lacks_newline = False
        for text in log_format.texts_in(stream):
            line = log_format.parsed(text)
            if line:
                if line["step"] > step or (line["step"] == step and not lines_at_step):
                    break
                lines_at_step -= line["step"] == step
                if isinstance(line.get("seconds"), (int, float)):
                    self.seconds = line["seconds"]
            elif not text.endswith(b"\n"):
                break
            length = stream.tell()
            lacks_newline = not text.endswith(b"\n")
        stream.truncate(stream.seek(length))
        if lacks_newline:
            stream.write(b"\n")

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
                disk.sync_descriptor(self._stream.fileno())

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
        except log_format.ForeignFileError:
            self._turn_off(f"{self._path} is not a run's log; move it away to get one")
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
