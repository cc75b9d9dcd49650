"""One rank of the run in test_launcher.py."""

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


def evaluated(count, **options):
    loader = paddle_lr.create_dataloader(list(range(count)), "eval", 2, shard=True, **options)
    return paddle_lr.gather_predictions(paddle.concat([batch * 10 for batch in loader]), loader).tolist()


def failures(rank):
    """What each rank raises when just one of them has a cause."""
    model, loader = new_model(), paddle_lr.create_dataloader(list(range(4)), "eval", shard=True)
    parts = {"model": model, "optimizer": paddle.optimizer.SGD(0.1, model.parameters())}
    paddle_lr.save_checkpoint("checkpoint", **parts)
    model.bias.set_value(np.float32([7]))
    for attempt in (
        lambda: paddle_lr.save_checkpoint("out", **parts),
        lambda: paddle_lr.load_checkpoint("nowhere" if rank else "checkpoint", **parts),
        lambda: paddle_lr.gather_predictions([0] * (2 + rank), loader),
    ):
        try:
            attempt()
        except (OSError, ValueError) as error:
            yield [type(error).__name__, model.bias.item()]


def range_test(rank):
    """The ranks have other data, and in the second test only one of them fails."""
    model = paddle.DataParallel(paddle.nn.Linear(1, 1))
    run = model, paddle.optimizer.SGD(0.1, model.parameters()), [paddle.full([1, 1], 1.0 + rank)]
    result = paddle_lr.find_lr(*run, lambda model, batch: (model(batch) - 5).square().mean(), steps=40)
    try:
        paddle_lr.find_lr(*run, lambda model, batch: None if rank else model(batch).sum())
    except TypeError:
        return result.losses, result.suggestion


def under_tensor_parallelism():
    strategy = dist.fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    dist.fleet.init(is_collective=True, strategy=strategy)
    return list(paddle_lr.ShardedBatchSampler(range(4), 2))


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
        "gathered": [evaluated(1), evaluated(5), evaluated(9, lengths=range(9, 0, -1))],
        "columns": paddle_lr.gather_predictions(
            {key: [f"{key}{rank}"] for key in ("ab", "ba")[rank]},
            paddle_lr.create_dataloader([0, 1], "eval", shard=True),
        ),
        "range_test": range_test(rank),
        "failures": list(failures(rank)),
        "tensor_parallel": under_tensor_parallelism(),
    }
    Path(f"out/{rank}.json").write_text(json.dumps(result))
    dist.barrier()


if __name__ == "__main__":
    main()
