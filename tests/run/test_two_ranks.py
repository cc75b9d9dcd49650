import re
import shutil
import time
import warnings
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import create_dataloader, load_checkpoint
from paddle_lr.checkpoint import disk

from .small import (
    Counter,
    CursorStream,
    Stream,
    config,
    linear,
    loss_of,
    on_whole_windows,
    rows,
    token_loss,
    token_rows,
    values_of,
)


def started(whole=None, data=None, model=None, batch_size=1, loader=None, **options):
    model = paddle.DataParallel(model or linear())
    loader = create_dataloader(rows(12) if data is None else data, "train", batch_size, **{"seed": 0, **(loader or {})})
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
    warnings.filterwarnings("ignore", "after update 1, the gradient")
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
        lambda: paddle_lr.Run(config(), linear(), create_dataloader(rows(), seed=0)),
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
        paddle_lr.save_checkpoint("rates", **parts, state={"counter": Counter(paddle.full([1], 10 + rank))})
        parts["optimizer"].set_lr(0.1)
        paddle_lr.save_checkpoint("seeds", **parts, loader=create_dataloader(rows(), seed=rank))
    if rank == 0:  # As on a node with a copy of its own.
        shutil.copytree("rates", "copy")
    load_checkpoint("rates" if rank else "copy", **parts, state={"counter": (counter := Counter())})
    return [str(warning.message) for warning in caught], counter.value.item()


def stream(name, **options):
    loader = create_dataloader(CursorStream(list(range(23))), "train", 2, seed=0, **options)
    model = nn.Linear(1, 1)
    seen = [sample for batch in islice(loader, 3) for sample in batch.tolist()]
    paddle_lr.save_checkpoint(name, model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()), loader=loader)
    return [seen, [batch.tolist() for batch in loader]]


def save_slowly(_):
    """Longer than the 30 s that gloo waits in a collective."""
    dist.init_parallel_env()
    model, sync, pauses = nn.Linear(1, 1), disk.sync, [33]
    with mock.patch.object(disk, "sync", lambda path: (time.sleep(pauses.pop() if pauses else 0), sync(path))):
        paddle_lr.save_checkpoint("slow", model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()))
    return Path("slow/checkpoint.json").exists()


def try_all(path):
    dist.init_parallel_env()
    rank = dist.get_rank()
    return {
        "folder": Path(path),
        "tokens": tokens(),
        "troubles": troubles(rank),
        "own_streams": own_streams(rank),
        "refusals": list(refusals(rank)),
        "saved": saved(rank),
        "stream": stream("stream", num_workers=2),
        "unsharded": stream("unsharded", shard=False),
    }


@pytest.fixture(scope="module")
def results(on_two_ranks):
    """For each name, the results of the two ranks."""
    first, second = on_two_ranks(try_all)
    return {name: [first[name], second[name]] for name in first}


def test_unequal_token_counts_end_where_the_whole_batch_does_with_one_all_reduce_an_update(results):
    first, second = results["tokens"]
    assert first == second and (first["all_reduces"], first["updates"], first["syncs"]) == (4, 4, True)
    assert first["weights"] == pytest.approx(on_whole_windows(config(), token_rows(), 8, 2), rel=1e-5)


def test_one_ranks_nan_unused_weight_and_stop_hold_for_both(results):
    assert results["troubles"] == [[3, -1, -1, -3, 0.5, True]] * 2


def test_streams_of_their_own_end_with_the_shortest(results):
    first, second = results["own_streams"]
    assert first == second and first[0] == 3


def test_what_would_let_the_ranks_drift_apart_is_refused_on_both(results):
    causes = [
        "DataParallel",
        "seed: rank 0 has 42, and rank 1 has 43",
        "rank 0 has 6, and rank 1 has 7",
        "learning_rate",
        "accumulate",
    ]
    for messages in results["refusals"]:
        assert len(messages) == len(causes) and all(map(re.search, causes, messages))


def test_a_save_warns_of_that_and_keeps_each_ranks_state(results):
    for rank, (messages, count) in enumerate(results["saved"]):
        assert count == 10 + rank
        assert len(messages) == 2 and all(map(re.search, ("learning rates", "loader's seed"), messages))


@pytest.mark.once
def test_a_slow_save_does_not_time_out_the_other_rank(on_two_ranks):
    assert on_two_ranks(save_slowly) == [True, True]


def test_a_stream_is_split_and_goes_on_under_another_rank_count_or_is_refused(results):
    path = results["folder"][0]
    (first, first_rest), (second, second_rest) = results["stream"]
    assert len(first_rest) == len(second_rest) == 3
    assert sorted([*first, *second, *(sample for batch in first_rest + second_rest for sample in batch)]) == list(
        range(23)
    )
    model, loader = paddle.nn.Linear(1, 1), create_dataloader(CursorStream(list(range(23))), "train", 4, seed=0)
    load_checkpoint(path / "stream", model=model, optimizer=None, loader=loader)
    assert [sample for batch in loader for sample in batch.tolist()] == list(range(12, 23))
    with pytest.raises(ValueError, match="2 streams, and now there are 1"):
        load_checkpoint(path / "unsharded", model=model, optimizer=None, loader=loader)
