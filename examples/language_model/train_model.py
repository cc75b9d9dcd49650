"""Train the language model with one of the YAML files in this folder."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import paddle
from paddle.distributed import fleet
from transformer import LanguageModel, windows

import paddle_lr

HERE = Path(__file__).parent
BATCH_SIZE = 16
EVALUATE_EVERY = 20


class Point(NamedTuple):
    """`seconds` leaves out the time of validation, and of the first update, which compiles a fused kernel."""

    updates: int
    seconds: float
    loss: float


def train(config: Any, seed: int, is_sharded: bool = False, **options: Any) -> Iterator[Point]:
    paddle_lr.set_seed(seed)
    training, validation = windows()
    model = fleet.distributed_model(LanguageModel()) if is_sharded else LanguageModel()
    loader = paddle_lr.create_dataloader(
        training, "train", BATCH_SIZE // paddle.distributed.get_world_size(), seed=seed
    )
    run = paddle_lr.Run(config, model, loader, **options)
    seconds = 0.0
    start = None
    for batch in run:
        run.backward(model(batch))
        if start is not None:
            seconds += time.perf_counter() - start
        if run.step % EVALUATE_EVERY == 0:
            with run.evaluating():
                loss = run.observe(model(paddle.to_tensor(validation)))
            yield Point(run.step, seconds, loss)
        start = time.perf_counter()


def start_sharding() -> None:
    """The first time, this starts the script again on two ranks, and ends with them."""
    if paddle.distributed.get_world_size() == 1:
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", "2"]
        # With Paddle 3's default store, rank 0 sometimes crashes as it exits.
        sys.exit(subprocess.call([*launcher, *sys.argv], env=os.environ | {"FLAGS_tcp_store_using_libuv": "0"}))
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": paddle.distributed.get_world_size()}
    fleet.init(is_collective=True, strategy=strategy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=HERE / "muon.yaml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", help="save there, and continue from there")
    parser.add_argument("--sharded", action="store_true", help="divide the optimizer's state among two ranks")
    args = parser.parse_args()
    if args.sharded:
        start_sharding()
    for point in train(args.config, args.seed, args.sharded, output_dir=args.output_dir, progress=False):
        print(f"{point.updates:5} updates, {point.seconds:5.1f} s: validation loss {point.loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
