"""What a run shows and logs. Only rank 0 does."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle
from tqdm import tqdm

from ..config.errors import printable
from ..config.settings import DEFAULT
from ..optim.settings.description import group_lrs
from .log import Log
from .log_format import EVAL, GRAD_NORM, LOSS, RATE, RATIO, SKIPPED
from .progress import Progress
from .update import Outcome
from .update_ratios import UPDATES_BETWEEN_RATIOS, WeightSample

_SECONDS_BETWEEN_LINES = 30


class Stopwatch:
    """Counts the seconds in the loop, without those of evaluations and saves."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._counted = seconds
        self._since: float | None = None

    @property
    def seconds(self) -> float:
        return self._counted + (0.0 if self._since is None else time.perf_counter() - self._since)

    @contextmanager
    def set_to(self, *, is_running: bool) -> Iterator[None]:
        was_running = self._since is not None
        self._switch(is_running)
        try:
            yield
        finally:
            self._switch(was_running)

    def _switch(self, is_running: bool) -> None:
        self._counted = self.seconds
        self._since = time.perf_counter() if is_running else None


class Reporter:
    def __init__(self, writer: Any, progress: bool) -> None:
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must have add_scalar(tag, value, step); got {type(writer).__name__}")
        self.is_first_rank = paddle.distributed.get_rank() == 0
        self.stopwatch = Stopwatch()
        self.log: Log | None = None
        self._writer = writer if self.is_first_rank else None
        self._shows_progress = progress and self.is_first_rank
        self._bar: tqdm | None = None
        self._total: int | None = None
        self._next_line_at = 0.0
        self._rates: Mapping[str, float] = {}
        self._sample: WeightSample | None = None
        self._has_warned: set[str] = set()

    def keep_log(self, log: Log) -> None:
        self.log = log
        self.stopwatch = Stopwatch(log.seconds)

    def say(self, text: str) -> None:
        if self.is_first_rank:
            shown = "\n".join(map(printable, text.splitlines()))
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # Such as GBK, which lacks many characters.
            tqdm.write(shown.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()

    def warn_once(self, kind: str, message: str) -> None:
        if kind not in self._has_warned:
            self._has_warned.add(kind)
            warnings.warn(message, stacklevel=3)

    @contextmanager
    def looping(self, done: int, total: int | None) -> Iterator[None]:
        self._total = total
        # tqdm turns itself off for None, unless it writes to a terminal.
        options: dict[str, Any] = {
            "unit": "step",
            "dynamic_ncols": True,
            "disable": None if self._shows_progress else True,
        }
        try:
            with tqdm(total=total, initial=done, **options) as self._bar, self.stopwatch.set_to(is_running=True):
                yield
        finally:
            self._bar = None
            if self.log:
                self.log.close()

    def before_update(self, optimizer: Any, step: int) -> None:
        is_recorded = self._writer is not None or self.log is not None
        self._rates = group_lrs(optimizer) if is_recorded or self._shows_progress else {}
        has_ratios = is_recorded and (step + 1) % UPDATES_BETWEEN_RATIOS == 0
        self._sample = WeightSample(optimizer) if has_ratios else None

    def after_update(self, progress: Progress, epoch: int, done: int, outcome: Outcome) -> None:
        if self._shows_progress:
            self._show(done, outcome)
        if not outcome.is_applied:
            self._record(progress, epoch, {}, {SKIPPED: outcome.reason_to_skip})
            return
        scalars = {LOSS: outcome.loss, GRAD_NORM: outcome.norm}
        scalars |= {RATE + group: rate for group, rate in self._rates.items()}
        if self._sample:
            scalars |= {RATIO + group: ratio for group, ratio in self._sample.ratios().items()}
        progress.lines_at_step = 0
        self._record(progress, epoch, scalars)

    def observation(self, progress: Progress, epoch: int, metrics: Mapping[str, float]) -> None:
        self._record(progress, epoch, {EVAL + name: value for name, value in metrics.items()})
        if self.log and self._bar is None:  # No loop is left to close it.
            self.log.close()

    def _record(
        self, progress: Progress, epoch: int, scalars: Mapping[str, Any], remarks: Mapping[str, str] | None = None
    ) -> None:
        progress.lines_at_step += 1
        if self.log:
            seconds = round(self.stopwatch.seconds, 4)
            self.log.add({"step": progress.step, "epoch": epoch, "seconds": seconds, **scalars, **(remarks or {})})
        if self._writer is not None:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag.replace("%", "percent"), value, progress.step)  # VisualDL refuses the sign.

    def _show(self, done: int, outcome: Outcome) -> None:
        assert self._bar is not None
        if not self._bar.disable:
            if outcome.loss is not None:
                self._bar.set_postfix_str(self._figures(outcome), refresh=False)
            self._bar.update(done - self._bar.n)
        elif outcome.loss is not None and (time.monotonic() >= self._next_line_at or done == self._total):
            self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
            position = f"{done:,} of {self._total:,}" if self._total else f"{done:,}"
            elapsed = tqdm.format_interval(self.stopwatch.seconds)
            print(f"step {position} after {elapsed}: {self._figures(outcome)}", file=sys.stderr, flush=True)

    def _figures(self, outcome: Outcome) -> str:
        return f"loss={outcome.loss:.4g}, lr={self._rates[DEFAULT] or max(self._rates.values()):.3g}"
