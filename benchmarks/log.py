"""What a run's log costs, and how fast `paddle-lr show` reads one. Exits with 1 if a target is missed.

Last measured: the log of 100 tensors takes 0.13 ms, or 2.4% of an update of 5 ms; the target is 2% of 10 ms. `show`
takes 1.1 s and 355 MB for 100,000 updates, mostly to import Paddle. For 1,000,000 (205 MB) it takes 1.03 times as long
as only `json.loads` on each line.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
import numpy as np
import paddle

import paddle_lr
from paddle_lr.run.reporting import Reporter

MOST_SHARE = 0.02
UPDATE_SECONDS = 0.01
MOST_SHOW_SECONDS = 5
UPDATES = 1000
SECTION = {
    "name": "AdamW",
    "learning_rate": {"name": "WarmupCosine", "learning_rate": 1e-4, "warmup": "5%"},
    "groups": {"bias": {"params": "*.bias", "weight_decay": 0}},
}


def new_run(folder: str, layers: int, width: int, updates: int) -> tuple[paddle_lr.Run, paddle.nn.Layer]:
    model = paddle.nn.Sequential(*(paddle.nn.Linear(width, width) for _ in range(layers)))
    loader = paddle_lr.create_dataloader(np.random.randn(64 * 100, width).astype("float32"), "train", 64)
    with contextlib.redirect_stdout(io.StringIO()):
        config = {"max_steps": updates, "OPTIMIZER": SECTION}
        return paddle_lr.Run(config, model, loader, output_dir=folder, save_every=updates, progress=False), model


@contextlib.contextmanager
def timing_the_reporter() -> Iterator[list[float]]:
    """All work for the log and the ratios is in these two methods. A difference of two runs would drown in noise."""
    seconds: list[float] = []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> None:
            start = time.perf_counter()
            method(*args)
            seconds.append(time.perf_counter() - start)

        return call

    originals = {name: getattr(Reporter, name) for name in ("before_update", "after_update")}
    for name, method in originals.items():
        setattr(Reporter, name, timed(method))
    yield seconds
    for name, method in originals.items():
        setattr(Reporter, name, method)


def cost_of_the_log(layers: int, width: int) -> tuple[float, float]:
    """Return the seconds of an update's logging, and those of the rest of it."""
    with tempfile.TemporaryDirectory() as folder, timing_the_reporter() as seconds:
        run, model = new_run(folder, layers, width, UPDATES)
        start = time.perf_counter()
        for batch in run:
            run.backward(model(batch).square().mean())
        whole = time.perf_counter() - start
    return sum(seconds) / UPDATES, (whole - sum(seconds)) / UPDATES


def long_log(folder: str, updates: int) -> Path:
    run, _ = new_run(folder, 1, 2, updates)
    log = Path(folder, "metrics.jsonl")
    with log.open("w") as stream:
        for step, loss in enumerate(np.random.rand(updates).tolist(), 1):
            rates = {f"learning_rate/{group}": run.scheduler.lr_at(step - 1) for group in ("default", "bias")}
            line = {"step": step, "epoch": 0, "seconds": step / 100, "train/loss": loss, "train/grad_norm": 1 + loss}
            ratios = {} if step % 100 else {"update_ratio/default": loss / 100, "update_ratio/bias": loss / 10}
            print(json.dumps({**line, **rates, **ratios}), file=stream)
    return log


def show(folder: str) -> tuple[float, float]:
    """Return the seconds and the peak megabytes of the whole command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "paddle_lr", "show", folder], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> int:
    is_missed = False
    for layers, width in ((4, 512), (50, 64)):
        logging, rest = cost_of_the_log(layers, width)
        is_missed |= logging > MOST_SHARE * UPDATE_SECONDS
        print(
            f"{2 * layers} tensors: the log takes {logging * 1e3:.3f} ms, {logging / rest:.1%} of an update of "
            f"{rest * 1e3:.1f} ms"
        )
    for updates in (10**5, 10**6):
        with tempfile.TemporaryDirectory() as folder:
            log = long_log(folder, updates)
            seconds, megabytes = map(statistics.median, zip(*(show(folder) for _ in range(3))))
            with log.open() as lines:
                peer = timeit.timeit(lambda: sum(map(len, map(json.loads, lines))), number=1)
            size = log.stat().st_size / 2**20
        is_missed |= seconds > MOST_SHOW_SECONDS
        print(
            f"show, {updates:,} updates in {size:.0f} MB: {seconds:.2f} s and {megabytes:.0f} MB; "
            f"{seconds / peer:.2f} of json.loads on each line"
        )
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
