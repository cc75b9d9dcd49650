"""One rank of the runs in test_two_ranks.py."""

import json
import shutil
import time
import warnings
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from small import Counter, CursorStream, Stream, config, linear, loss_of, rows, token_loss, token_rows, values_of

import paddle_lr
from paddle_lr.checkpoint import folder


def started(whole=None, data=None, model=None, batch_size=1, loader=None, **options):
    model = paddle.DataParallel(model or linear())
    loader = paddle_lr.create_dataloader(
        rows(12) if data is None else data, "train", batch_size, **{"seed": 0, **(loader or {})}
    )
    return paddle_lr.Run(whole or config(), model, loader, progress=False, **options), model


def tokens():
    (run, model), sizes, all_reduce = started(data=token_rows(), accumulate=4), [], dist.all_reduce

    def counting(tensor, *args, **kwargs):
        sizes.append(tensor.dtype == paddle.float32)
        return all_reduce(tensor, *args, **kwargs)

    with mock.patch.object(dist, "all_reduce", counting):
        for batch in run:
            assert not model.grad_need_sync
            run.backward(*token_loss(model, batch))
    return {"weights": values_of(model), "all_reduces": sum(sizes), "updates": run.step, "syncs": model.grad_need_sync}


def troubles(rank):
    """Only rank 1 has a NaN, uses the weight, and stops."""
    run, model = started(config(name="SGD", learning_rate=1), output_dir="troubles")
    for index, _ in enumerate(run):
        weight, bias = model.parameters()
        run.backward(bias.sum() * (np.nan if (index, rank) == (1, 1) else 1) + (weight.sum() if rank else 0))
        if (index, rank) == (3, 1):
            run.stop()
    return [run.step, *values_of(model), run.observe(rank), Path("troubles/step-3/checkpoint.json").exists()]


def own_streams(rank):
    whole = config({"epochs": 1}, learning_rate=0.1)
    run, model = started(whole, Stream(rows(5 + 4 * rank)), loader={"shard": False}, accumulate=2)
    for batch in run:
        run.backward(loss_of(model, batch))
    return [run.step, *values_of(model)]


def refusals(rank):
    for attempt in (
        lambda: paddle_lr.Run(config(), linear(), paddle_lr.create_dataloader(rows(), seed=0)),
        lambda: started(loader={"seed": 42 + rank}),
        lambda: started(data=rows(12 + rank * 2)),
        lambda: started(config(learning_rate={"name": "WarmupCosine", "learning_rate": 1 + rank, "warmup": 3})),
        lambda: started(accumulate=rank),
    ):
        try:
            attempt()
        except ValueError as error:
            yield str(error)


def saved(rank):
    model = nn.Linear(1, 1)
    parts = {"model": model, "optimizer": paddle.optimizer.SGD(0.1 + rank, model.parameters())}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        paddle_lr.save_checkpoint("rates", **parts, state={"own": Counter(paddle.full([1], 10 + rank))})
        parts["optimizer"].set_lr(0.1)
        paddle_lr.save_checkpoint("seeds", **parts, loader=paddle_lr.create_dataloader(rows(), seed=rank))
    if rank == 0:  # As on a node with a copy of its own.
        shutil.copytree("rates", "copy")
    paddle_lr.load_checkpoint("rates" if rank else "copy", **parts, state={"own": (counter := Counter())})
    return {"warnings": [str(own.message) for own in caught], "own": counter.value.item()}


def stream(name, **options):
    loader = paddle_lr.create_dataloader(CursorStream(list(range(23))), "train", 2, seed=0, **options)
    model = nn.Linear(1, 1)
    seen = [sample for batch in islice(loader, 3) for sample in batch.tolist()]
    paddle_lr.save_checkpoint(name, model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()), loader=loader)
    return [seen, [batch.tolist() for batch in loader]]


def slow_save():
    """Longer than gloo waits in a collective."""
    model, sync, pauses = nn.Linear(1, 1), folder._sync, [35]
    with mock.patch.object(folder, "_sync", lambda path: (time.sleep(pauses.pop() if pauses else 0), sync(path))):
        paddle_lr.save_checkpoint("slow", model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()))
    return Path("slow/checkpoint.json").exists()


def main():
    dist.init_parallel_env()
    rank = dist.get_rank()
    results = {
        "tokens": tokens(),
        "troubles": troubles(rank),
        "own_streams": own_streams(rank),
        "refusals": list(refusals(rank)),
        "saved": saved(rank),
        "stream": stream("stream", num_workers=2),
        "unsharded": stream("unsharded", shard=False),
        "slow": slow_save(),
    }
    Path(f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main()
