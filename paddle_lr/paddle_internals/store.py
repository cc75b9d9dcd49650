"""Waiting for other ranks without a limit. A collective gives up after 30 s under gloo; the ranks' store does not."""

from __future__ import annotations

import math
import time
import warnings
from itertools import count

import paddle

from .signals import reads_restarted

_meetings = count()
_LONGEST_PAUSE = 0.25
_PATIENCE = 60


# The store takes an interrupted read for a lost connection. Blocking signals would send them to its server's thread.
@reads_restarted()
def wait_for_all_ranks() -> None:
    """The ranks must be connected, and all must call this equally often."""
    store, key = paddle.base.core.create_or_get_global_tcp_store(), f"paddle_lr/meeting/{next(_meetings)}"
    arrived, pause = store.add(key, 1), 0.001
    # Rank 0 writes, so the others may well wait for it. It has no such reason to wait for them.
    deadline = time.monotonic() + _PATIENCE if paddle.distributed.get_rank() == 0 else math.inf
    while arrived < paddle.distributed.get_world_size():
        if time.monotonic() > deadline:
            deadline = math.inf
            warnings.warn(
                f"rank 0 has waited {_PATIENCE} s for the other ranks, and goes on waiting; "
                "a checkpoint must be saved and loaded on every rank, not under `if rank == 0`",
                stacklevel=3,
            )
        time.sleep(pause)
        arrived, pause = store.add(key, 0), min(1.5 * pause, _LONGEST_PAUSE)
