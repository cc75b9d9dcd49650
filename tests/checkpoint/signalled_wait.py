"""The ranks meet again and again while signals arrive. Rank 0 also serves the store, in another thread."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import paddle

from paddle_lr.paddle_internals.store import wait_for_all_ranks

SENDER = "import os, signal, time\nwhile True: os.kill({}, signal.SIGUSR1); time.sleep(0.0005)"

if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    wait_for_all_ranks()
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    with subprocess.Popen([sys.executable, "-c", SENDER.format(os.getpid())]) as sender:
        try:
            while not received:
                time.sleep(0.01)
            for _ in range(50):
                wait_for_all_ranks()
        finally:
            sender.kill()
    wait_for_all_ranks()
    Path(f"signals-{paddle.distributed.get_rank()}").write_text(str(len(received)))
    paddle.distributed.barrier()
