"""What a `DataLoader` keeps to itself."""

from __future__ import annotations

import copy
from typing import Any

import paddle


def twin_of(loader: paddle.io.DataLoader, batch_sampler: Any) -> paddle.io.DataLoader:
    """A loader of the same data. It must not share the lasting workers of `loader`, which hold its position."""
    twin = copy.copy(loader)
    twin.batch_sampler, twin._persistent_workers, twin._iterator = batch_sampler, False, None
    return twin


def stop_reading(batches: Any) -> None:
    """End the workers of a loader's iterator now, and not when it is collected."""
    batches._try_shutdown_all()
