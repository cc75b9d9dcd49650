"""What a `DataLoader` keeps to itself."""

from __future__ import annotations

import copy
from typing import Any

import paddle


def copy_with_sampler(loader: paddle.io.DataLoader, batch_sampler: Any) -> paddle.io.DataLoader:
    """Return a loader of the same data. It must not share the persistent workers, which hold `loader`'s position."""
    twin = copy.copy(loader)
    twin.batch_sampler = batch_sampler
    twin._persistent_workers = False
    twin._iterator = None
    return twin


def stop_reading(batches: Any) -> None:
    """End the workers of a loader's iterator now, and not when it is collected."""
    batches._try_shutdown_all()
