"""What `Run` costs against a bare loop, and how fast a stream resumes. Exits with 1 if a target is missed."""

from __future__ import annotations

import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"
import datasets
import numpy as np
import paddle

import paddle_lr

MOST_AGAINST_BARE = 1.05
MOST_RESUME_SECONDS = 2
WIDTH = 256
DEPTH = 4
BATCH = 64
ROUNDS = 300
POSITION = 1_000_000
CONFIG = {
    "max_steps": 10_000,
    "OPTIMIZER": {
        "name": "AdamW",
        "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1.0},
        "learning_rate": {"name": "WarmupCosine", "learning_rate": 1e-4, "warmup": "5%"},
    },
}


def model_and_loader() -> tuple[paddle.nn.Layer, Any]:
    paddle_lr.set_seed(0)
    layers = [layer for _ in range(DEPTH) for layer in (paddle.nn.Linear(WIDTH, WIDTH), paddle.nn.Tanh())]
    samples = np.random.randn(BATCH * 400, WIDTH).astype("float32")
    return paddle.nn.Sequential(*layers), paddle_lr.create_dataloader(samples, "train", BATCH)


def bare_updates() -> Iterator[None]:
    model, loader = model_and_loader()
    optimizer, scheduler = paddle_lr.from_config(CONFIG, model)
    while True:
        for batch in loader:
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            scheduler.step()
            yield


def run_updates() -> Iterator[None]:
    """Train with `Run`, which also shows its progress."""
    model, loader = model_and_loader()
    run = paddle_lr.Run(CONFIG, model, loader)
    for batch in run:
        run.backward((model(batch) - batch).square().mean())
        yield


def against_bare() -> tuple[float, float]:
    """Return the ratio, and the seconds of a bare update."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        loops = bare_updates(), run_updates()
        rounds = [[timeit.timeit(loop.__next__, number=5) for loop in loops] for _ in range(ROUNDS)]
    return statistics.median(ours / bare for bare, ours in rounds), statistics.median(bare for bare, _ in rounds) / 5


def resume_seconds(folder: str) -> tuple[float, float]:
    """Return the seconds to the first batch after a load, and the seconds to read that far."""
    file = Path(folder, "rows.jsonl")
    file.write_text("".join(json.dumps({"id": row, "text": f"row {row}"}) + "\n" for row in range(POSITION + 1000)))

    def parts() -> dict[str, Any]:
        stream = datasets.load_dataset("json", data_files=str(file), split="train", streaming=True)
        model = paddle.nn.Linear(1, 1)
        loader = paddle_lr.create_dataloader(stream, "train", 100, seed=0)
        return {"model": model, "optimizer": paddle.optimizer.SGD(0.1, model.parameters()), "loader": loader}

    first = parts()
    second = parts()
    reading = timeit.timeit(lambda: deque(islice(first["loader"], POSITION // 100), 0), number=1)
    paddle_lr.save_checkpoint(Path(folder, "run"), **first)
    start = time.perf_counter()
    paddle_lr.load_checkpoint(Path(folder, "run"), **second)
    assert next(iter(second["loader"]))["id"][0] == POSITION
    return time.perf_counter() - start, reading


def main() -> int:
    ratio, seconds = against_bare()
    print(f"Run against a bare loop of {seconds * 1e3:.1f} ms an update: {ratio:.3f}")
    with tempfile.TemporaryDirectory() as folder:
        resume, reading = resume_seconds(folder)
    print(f"a stream resumes at sample {POSITION:,} in {resume:.2f} s, {resume / reading:.3f} of reading that far")
    return int(ratio > MOST_AGAINST_BARE or resume > MOST_RESUME_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
