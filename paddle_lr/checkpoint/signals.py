"""A signal handler that saves must not start in the middle of another save."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handlers_postponed() -> Iterator[None]:
    """The script's handlers run when the block has ended. A plain Ctrl-C still interrupts it."""
    is_main = threading.current_thread() is threading.main_thread()  # Handlers run only there.
    found: dict[int, Any] = {number: signal.getsignal(number) for number in signal.valid_signals() if is_main}
    handlers = {number: own for number, own in found.items() if callable(own) and own is not signal.default_int_handler}
    received: dict[int, Any] = {}
    for number in handlers:
        signal.signal(number, received.__setitem__)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for own, frame in received.items():
            found[own](own, frame)
