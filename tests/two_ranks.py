"""One rank of the run in test_two_ranks.py."""

import json
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_lr

CONFIG = {
    "OPTIMIZER": {
        "name": "Momentum",
        "weight_decay": 0.1,
        "no_weight_decay_name": "bias layers",
        "learning_rate": {"name": "LinearSchedulerWarmup", "learning_rate": 0.1, "warmup_steps": 2, "max_steps": 12},
    }
}


def new_model():
    paddle.seed(0)
    return paddle.nn.Linear(2, 1)


def train(model, batches):
    optimizer, scheduler = paddle_lr.from_config(CONFIG, model, num_iters=4)
    for indices in batches:
        x = np.float32([[np.sin(index), np.cos(index)] for index in indices])
        (model(paddle.to_tensor(x)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        scheduler.step()
    return [value for parameter in model.parameters() for value in parameter.numpy().ravel().tolist()]


def epoch_of(loader):
    return [batch.numpy().ravel().tolist() for batch in loader]


def main():
    rank = dist.get_rank()
    paddle_lr.set_seed(100 + rank)
    early = paddle_lr.create_dataloader(list(range(14)), "train", 2)
    dist.init_parallel_env()

    time.sleep(rank)  # Rank 0 would have written its file by now, if it did not wait.
    paddle_lr.check_args(Namespace(output_dir="out", overwrite_output=False))
    Path(f"out/{rank}.started").touch()

    loader = paddle_lr.create_dataloader(list(range(14)), "train", 2)
    if rank == 0:
        next(iter(loader))
    epochs = [epoch_of(loader) for _ in range(3)]
    result = {
        "early": epoch_of(early),
        "epochs": epochs,
        "odd": epoch_of(paddle_lr.create_dataloader(list(range(5)), "train", 2)),
        "eval": epoch_of(paddle_lr.create_dataloader(list(range(5)), "eval", 2)),
        "weights": train(paddle.DataParallel(new_model()), [batch for epoch in epochs for batch in epoch]),
    }
    Path(f"out/{rank}.json").write_text(json.dumps(result))
    dist.barrier()


if __name__ == "__main__":
    main()
