"""Waiting for other ranks without a limit. A collective gives up after 30 s under gloo; the ranks' store does not."""

from __future__ import annotations

import math
import time
import warnings
from itertools import count

import paddle

from .signals import reads_restarted

_meetings = count()
_agreements = count()
_LONGEST_PAUSE = 0.25
# A rank that has skipped the call is in some collective, which gloo gives up after 30 s.
_PATIENCE_AT_FIRST = 10
_PATIENCE = 60
_SECONDS_TO_AGREE = 10


# The store takes an interrupted read for a lost connection. Blocking signals would send them to its server's thread.
@reads_restarted()
def wait_for_all_ranks(is_first: bool = False) -> None:
    """The ranks must be connected, and all must call this equally often. `is_first` marks the start of a call."""
    patience = _PATIENCE_AT_FIRST if is_first else _PATIENCE
    store = paddle.base.core.create_or_get_global_tcp_store()
    key = f"paddle_lr/meeting/{next(_meetings)}"
    arrived = store.add(key, 1)
    pause = 0.001
    # Rank 0 writes, so the others may well wait for it. It has no such reason to wait for them.
    deadline = time.monotonic() + patience if paddle.distributed.get_rank() == 0 else math.inf
    while arrived < paddle.distributed.get_world_size():
        if time.monotonic() > deadline:
            deadline = math.inf
            warnings.warn(
                f"rank 0 has waited {patience} s for the other ranks, and keeps waiting; "
                "a checkpoint must be saved and loaded on every rank, not under `if rank == 0`",
                stacklevel=3,
            )
        time.sleep(pause)
        arrived = store.add(key, 0)
        pause = min(1.5 * pause, _LONGEST_PAUSE)


class Agreement:
    """This lets the ranks find that all of them want the same. All must create it, but none has to use it."""

    def __init__(self) -> None:
        self._key = f"paddle_lr/agreement/{next(_agreements)}"

    @reads_restarted()
    def is_reached(self, proposal: str) -> bool:
        """Wait some seconds for all ranks to propose this. Those that ask all get the same answer."""
        store = paddle.base.core.create_or_get_global_tcp_store()
        deadline = time.monotonic() + _SECONDS_TO_AGREE
        votes_key = f"{self._key}/for/{proposal}"
        verdict_key = f"{self._key}/verdict"
        is_unanimous = store.add(votes_key, 1) == paddle.distributed.get_world_size()
        while not (verdict := store.add(verdict_key, 0)):
            # A rank may arrive just as another gives up, so only the first to claim it gives the verdict.
            if (is_unanimous or time.monotonic() > deadline) and store.add(f"{self._key}/claims", 1) == 1:
                store.add(verdict_key, 1 if is_unanimous else 2)
            else:
                time.sleep(0.01)
        return verdict == 1
