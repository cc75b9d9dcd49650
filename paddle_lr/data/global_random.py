"""The state of the global generators of `random` and NumPy."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


def get_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def set_state(state: Any) -> None:
    """Restore a state from `get_state`. JSON may have made lists of its tuples."""
    (version, words, gaussian), numpy_state = state
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(tuple(numpy_state))


def snapshot() -> Callable[[], None]:
    """Return a function that puts the generators back as they are now."""
    return partial(set_state, get_state())
