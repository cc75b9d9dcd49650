"""Signals that reach working ranks at random moments. Call it within a job; see ranks.py."""

import random
import signal
import time
from functools import partial

import paddle.distributed as dist

from .ranks import FORK, PATIENCE, Ranks


class Killer:
    """It starts `work` on `count` ranks, as often as it is asked to, and interrupts it.

    The work gets a function as its argument. A rank calls it with some seconds once it is ready for a signal, and the
    signal comes within that time after all ranks are ready.
    """

    def __init__(self, count, work):
        self.count, self.work = count, work
        self.moments = random.Random(0)

    def interrupt(self, number=signal.SIGKILL, rank=None):
        """Send the signal to one rank, or else to all ranks and their workers. It returns the exit codes."""
        spans = FORK.Array("d", self.count, lock=False)

        def be_ready(seconds):
            spans[dist.get_rank()] = seconds

        with Ranks(self.count, partial(self.work, be_ready)) as ranks:
            deadline = time.monotonic() + PATIENCE
            while not all(spans) and all(map(ranks.is_at_work, range(self.count))):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.002)
            time.sleep(self.moments.uniform(0, max(spans)))
            ranks.send(number, rank)
            # After a SIGKILL to one rank the others go as far as they can, and may then wait for it for ever.
            leaves_others = number == signal.SIGKILL and rank is not None
            return ranks.exit_codes(max(*spans, 0.05) if leaves_others else PATIENCE)

    def leave_alone(self):
        """The exit codes without a signal."""
        with Ranks(self.count, partial(self.work, lambda seconds: None)) as ranks:
            return ranks.exit_codes()
