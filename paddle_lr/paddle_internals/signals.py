"""Keeping signals away from parts of Paddle that do not survive one."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def signals_blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread, and in the processes that it starts. Windows has neither masks nor workers."""
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            previous = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous)
        yield


@contextmanager
def reads_restarted() -> Iterator[None]:
    """Let a read in any thread continue after a signal that Python handles. On Windows it is never interrupted."""
    with ExitStack() as stack:
        if hasattr(signal, "siginterrupt"):
            for number in signal.valid_signals():
                if callable(signal.getsignal(number)):
                    signal.siginterrupt(number, False)
                    stack.callback(signal.siginterrupt, number, True)
        yield
