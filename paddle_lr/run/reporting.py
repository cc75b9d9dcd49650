"""What a run shows and logs. Only rank 0 does."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import paddle
from tqdm import tqdm

from ..config.errors import printable
from ..config.settings import DEFAULT
from .update import Outcome


class Reporter:
    def __init__(self, writer: Any, progress: bool) -> None:
        if writer is not None and not hasattr(writer, "add_scalar"):
            raise TypeError(f"writer must have add_scalar(tag, value, step); got {type(writer).__name__}")
        self._is_first_rank = paddle.distributed.get_rank() == 0
        self._writer = writer if self._is_first_rank else None
        self._has_bar = progress and self._is_first_rank
        self._bar: tqdm | None = None

    @property
    def wants_rates(self) -> bool:
        return self._writer is not None or self._has_bar

    def say(self, text: str) -> None:
        if self._is_first_rank:
            tqdm.write("\n".join(map(printable, text.splitlines())))
            sys.stdout.flush()

    @contextmanager
    def bar(self, done: int, total: int | None) -> Iterator[None]:
        with tqdm(total=total, initial=done, unit="step", dynamic_ncols=True, disable=not self._has_bar) as self._bar:
            yield

    def update(self, step: int, done: int, outcome: Outcome, rates: Mapping[str, float]) -> None:
        """Show and log one update. `rates` are those that the update used."""
        if self._has_bar and self._bar is not None:
            if outcome.loss is not None:
                rate = rates[DEFAULT] or max(rates.values())
                self._bar.set_postfix_str(f"loss={outcome.loss:.4g}, lr={rate:.3g}", refresh=False)
            self._bar.update(done - self._bar.n)
        if self._writer is not None and outcome.is_applied:
            self.log(step, {"train/loss": outcome.loss, "train/grad_norm": outcome.norm})
            self.log(step, {f"learning_rate/{group}": rate for group, rate in rates.items()})

    def log(self, step: int, scalars: Mapping[str, float | None]) -> None:
        if self._writer is not None:
            for tag, value in scalars.items():
                self._writer.add_scalar(tag.replace("%", "percent"), value, step)  # VisualDL refuses the sign.
