"""Train the language model with one of the YAML files in this folder."""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from transformer import LanguageModel, windows

import paddle_lr

HERE = Path(__file__).parent
BATCH_SIZE, EVALUATE_EVERY = 16, 20


class Point(NamedTuple):
    """`seconds` leaves out the time of validation, and of the first update, which compiles a fused kernel."""

    updates: int
    seconds: float
    loss: float


def train(config: Any, seed: int, **options: Any) -> Iterator[Point]:
    paddle_lr.set_seed(seed)
    training, validation = windows()
    model = LanguageModel()
    run = paddle_lr.Run(config, model, paddle_lr.create_dataloader(training, "train", BATCH_SIZE, seed=seed), **options)
    seconds, start = 0.0, None
    for batch in run:
        run.backward(model(batch))
        seconds += time.perf_counter() - start if start else 0
        if run.step % EVALUATE_EVERY == 0:
            with run.evaluating():
                loss = run.observe(model(paddle.to_tensor(validation)))
            yield Point(run.step, seconds, loss)
        start = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=HERE / "muon.yaml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", help="save there, and go on from there")
    args = parser.parse_args()
    for point in train(args.config, args.seed, output_dir=args.output_dir, progress=False):
        print(f"{point.updates:5} updates, {point.seconds:5.1f} s: validation loss {point.loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
