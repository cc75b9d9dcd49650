"""SIGTERM, Ctrl-C and Ctrl-Break, as a request to end after the current update."""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from ..paddle_internals import votes

# A later one outranks an earlier. Windows has SIGBREAK, and sends no SIGTERM.
_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGBREAK", "SIGTERM") if hasattr(signal, name))


class Verdict(NamedTuple):
    saves: bool
    stops: bool
    signal: signal.Signals | None


class Interruptions:
    def __init__(self) -> None:
        self.is_stop_wanted = False
        self.is_aborted = False
        self._received: set[int] = set()

    @contextmanager
    def caught(self) -> Iterator[None]:
        self.is_stop_wanted = False
        self.is_aborted = False
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():  # Python allows no other to set handlers.
                for number in _SIGNALS:
                    previous = signal.signal(number, self._note)
                    stack.callback(signal.signal, number, previous or signal.SIG_DFL)
            yield

    def on_any_rank(self, wants_save: bool = False) -> Verdict:
        """Return the strongest wish of any rank. All ranks must call this."""
        wishes = [True, wants_save, self.is_stop_wanted, *(number in self._received for number in _SIGNALS)]
        strongest = votes.highest(max(index for index, is_wanted in enumerate(wishes) if is_wanted))
        return Verdict(strongest > 0, strongest > 1, (None, None, None, *_SIGNALS)[strongest])

    def settle(self) -> None:
        """Forget the signals so far, as the run has acted on them."""
        self._received = set()

    def deliver(self) -> None:
        """After `caught`, give each signal that the run has not acted on to the handler that it was meant for."""
        received = self._received
        self._received = set()
        for number in received:
            sys.stdout.flush()
            signal.raise_signal(number)

    def deliver_from_closing_generator(self) -> object:
        """Deliver the signals from a generator that is being closed, where Python swallows what is raised.

        If the generator returns the result, a handler's error follows once it is closed.
        """
        try:
            self.deliver()
        except BaseException as error:
            return _raised_when_dropped(error)
        return None

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if number in self._received:
                self.is_aborted = True
                self.settle()
                raise KeyboardInterrupt
            # Python's own streams refuse to be written to from a handler that has interrupted a write.
            os.write(2, b"\nFinishing this update. Press Ctrl-C again to stop at once, without saving.\n")
        self._received.add(number)


class _Interrupt:
    # This runs no Python code, so the handler of the interrupt first runs in the frame that has dropped the object.
    __del__ = staticmethod(_thread.interrupt_main)


def _raised_when_dropped(error: BaseException) -> object:
    def handler(*_: Any) -> None:
        signal.signal(signal.SIGINT, previous)
        raise error from None

    previous = signal.signal(signal.SIGINT, handler)
    return _Interrupt()
