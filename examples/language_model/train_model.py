"""Train the language model with one of the YAML files in this folder. `paddle-lr show` draws its output."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed import fleet
from transformer import LanguageModel, windows

import paddle_lr

HERE = Path(__file__).parent
BATCH_SIZE = 16


def train(config: Any, seed: int, is_sharded: bool = False, **options: Any) -> None:
    paddle_lr.set_seed(seed)
    training, validation = windows()
    model = fleet.distributed_model(LanguageModel()) if is_sharded else LanguageModel()
    batch_size = BATCH_SIZE // paddle.distributed.get_world_size()
    run = paddle_lr.Run(config, model, paddle_lr.create_dataloader(training, "train", batch_size, seed=seed), **options)
    for batch in run:
        run.backward(model(batch))
        if run.every("20 steps"):
            with run.evaluating():
                run.observe({"loss": model(paddle.to_tensor(validation))})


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
    parser.add_argument("-o", action="append", default=[], metavar="KEY=VALUE", help="change a key of the config")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir", help="save and log there, and continue from there")
    parser.add_argument("--resume-from", help="start from this checkpoint of another run")
    parser.add_argument("--sharded", action="store_true", help="divide the optimizer's state among two ranks")
    args = parser.parse_args()
    if args.sharded:
        start_sharding()
    options = {"best": "min", "keep_every": "100 steps", "output_dir": args.output_dir} if args.output_dir else {}
    train(paddle_lr.load_config(args.config, args.o), args.seed, args.sharded, resume_from=args.resume_from, **options)


if __name__ == "__main__":
    main()
