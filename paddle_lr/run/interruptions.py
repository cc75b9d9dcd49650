"""SIGTERM and Ctrl-C, as a request to end after the present update."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..distributed import ranks

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Interruptions:
    def __init__(self) -> None:
        self.is_stop_wanted = False
        self._received: set[int] = set()

    @contextmanager
    def caught(self) -> Iterator[None]:
        self._received = set()
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Python allows no other to set handlers.
                for number in _SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
            yield

    def on_any_rank(self) -> tuple[bool, signal.Signals | None]:
        """Whether `stop()` was called, and which signal came. All ranks must call this."""
        stops, *counts = ranks.summed([self.is_stop_wanted, *(number in self._received for number in _SIGNALS)])
        return bool(stops), next((number for number, count in zip(_SIGNALS, counts) if count), None)

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if number in self._received:
                raise KeyboardInterrupt
            # Python's own streams refuse to be written to from a handler that has interrupted a write.
            os.write(2, b"\nFinishing this update. Press Ctrl-C again to stop at once, without saving.\n")
        self._received.add(number)
