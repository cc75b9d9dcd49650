"""The save of a loop that is left by `break` or an exception. Python then closes the run's generator."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import paddle

from ..config.errors import printable
from ..data import global_random
from ..distributed import ranks
from ..paddle_internals import generators
from ..paddle_internals.gradients import inplace_versions
from ..paddle_internals.listening import WriteListener
from ..paddle_internals.store import Agreement
from .running_statistics import RunningStatistics


class _Writes(WriteListener):
    def __init__(self, parameter: paddle.Tensor, seen: set[str]) -> None:
        super().__init__(parameter)
        self._seen = seen

    def before_write(self, is_load: bool) -> None:
        self._seen.add("write")

    def after_load(self) -> None:
        self._seen.add("checkpoint")


class Leaving:
    """Knows whether the run is at its last update, or can be taken back to it. All ranks make one for each loop."""

    def __init__(self, parameters: Sequence[paddle.Tensor], statistics: RunningStatistics) -> None:
        self._parameters = parameters
        self._statistics = statistics
        self._agreement = Agreement()
        self._seen: set[str] = set()
        self._listeners = [_Writes(parameter, self._seen) for parameter in parameters]
        self._does_loop_write = False
        self._is_at_update = False
        self._undo: list[Callable[[], None]] = []
        self._note_weights()

    def pause(self) -> None:
        """Note that the run now accumulates, updates or saves. It cannot be saved if that is interrupted."""
        self._is_at_update = False
        self._undo = []

    def after_update(self) -> None:
        self._is_at_update = True
        self._note_weights()

    def before_window(self, has_averaged: bool) -> None:
        """Remember what the forward pass of the next batch will change."""
        self._does_loop_write |= self._were_weights_written(has_averaged)
        self._undo = [global_random.snapshot(), generators.snapshot(), self._statistics.snapshot()]
        self.after_update()

    def save(self, step: int, write: Callable[[bool], Path], *, has_averaged: bool, lacks_metric: bool) -> None:
        """Call `write` if all ranks can. It is told whether the random state is that of the start of a batch."""
        if not self._is_at_update or sys.is_finalizing():
            return
        summary = f"the loop was left after {step:,} updates"
        # A generator that a variable keeps alive is closed long after its loop, when the model may be another.
        if "checkpoint" in self._seen or (self._were_weights_written(has_averaged) and not self._does_loop_write):
            return _report(f"{summary}. Nothing was saved, because the weights have been changed since the last one")
        if lacks_metric:
            return _report(f"{summary}, before this epoch's observe(). Nothing was saved, so that a resume repeats it")
        try:
            if ranks.are_connected() and not self._agreement.is_reached(str(step)):
                return _report(f"{summary}, but not by all ranks, so nothing was saved; use run.stop()")
            for undo in self._undo:
                undo()
            path = write(bool(self._undo))
            _report(f"{summary}, and saved in {path}")
        except Exception as error:  # Python would swallow it, or put it in the place of the loop's own.
            _report(f"{summary}, and the save failed: {error}")

    def _note_weights(self) -> None:
        self._seen.clear()
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return inplace_versions(self._parameters)

    def _were_weights_written(self, has_averaged: bool) -> bool:
        """Say whether the weights were written. A swap of the averages raises the versions too, but is no write."""
        return bool(self._seen) or (not has_averaged and self._versions != self._current_versions())


def _report(text: str) -> None:
    print(f"paddle_lr: {printable(text)}.", file=sys.stderr, flush=True)
