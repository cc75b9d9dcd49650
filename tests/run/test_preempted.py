"""A job whose ranks are ended at random moments, and started again until it finishes."""

import json
import os
import random
import signal
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import paddle_lr

from ..kills import Killer
from ..support import any_run_length
from .small import log_in

SAMPLES, EPOCHS, SECONDS_A_BATCH = 29, 6, 0.004
# A signal and its rank: the last one, or None for all ranks and their workers.
WAYS = [(signal.SIGTERM, None), (signal.SIGKILL, None), (signal.SIGTERM, -1)]
PLATEAU = {"name": "ReduceOnPlateau", "learning_rate": 0.02, "patience": 0, "factor": 0.8}
SECTION = {
    "name": "AdamW",
    "learning_rate": PLATEAU,
    "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1},
    "groups": {
        "last": {"params": "3.*", "learning_rate": {"name": "WarmupCosine", "learning_rate": 0.05, "total": 40}}
    },
}


def noisy(sample):
    index = sample["index"] if isinstance(sample, dict) else sample
    return np.float32([[np.sin(index), np.random.rand() + random.random(), paddle.rand([1]).item()]] * 2)


def data_of(kind):
    if kind == "list":
        return list(range(SAMPLES))
    import datasets

    parts = [datasets.load_dataset("json", data_files=f"{name}.jsonl", split="train", streaming=True) for name in "ab"]
    return datasets.interleave_datasets(parts, probabilities=[0.6, 0.4], seed=0, stopping_strategy="all_exhausted")


def train(data, folder, be_ready):
    rank = dist.get_rank()
    if dist.get_world_size() > 1:
        dist.init_parallel_env()
    paddle_lr.set_seed(rank)
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1D(2), nn.Dropout(0.3), nn.Linear(3, 1))
    model = paddle.DataParallel(net) if dist.get_world_size() > 1 else net
    loader = paddle_lr.create_dataloader(data, "train", 2, None, noisy, num_workers=2)
    config = {"epochs": EPOCHS, "OPTIMIZER": SECTION}
    run = paddle_lr.Run(
        config, model, loader, output_dir=folder, accumulate=3, save_every=2, best="min", progress=False
    )
    for batch in run:
        be_ready(0.15)  # Before its loop, a rank does not catch signals.
        time.sleep(SECONDS_A_BATCH * dist.get_world_size())
        run.backward((model(batch) - np.random.rand() - random.random()).square().mean())
        if run.epoch_ended:
            with run.evaluating():
                run.observe((model(paddle.ones([1, 2, 3])) - 5).square().mean() + run.epoch % 3)
    ending = [run.step, run.scheduler(), *(tensor.numpy().tobytes().hex() for tensor in net.state_dict().values())]
    paddle_lr.load_checkpoint(f"{folder}/best", model=net, optimizer=None)
    Path(f"{folder}-{rank}.json").write_text(json.dumps([*ending, net[3].weight.tolist()]))
    sys.exit(0)


def preempt(_, kind, count):
    for name, indices in (("a", range(17)), ("b", range(17, SAMPLES))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"index": index}) + "\n" for index in indices))
    data, finished, ends = data_of(kind), [0] * count, []
    codes = Killer(count, partial(train, data, "whole")).leave_alone()
    assert codes == finished, codes
    killer = Killer(count, partial(train, data, "cut"))
    for number, rank in islice(cycle(WAYS), 60):
        codes = killer.interrupt(number, rank)
        if number == signal.SIGTERM and codes != [128 + number] * count:  # It came after the loop.
            ends.append(((number, rank), codes))
            number, codes = None, killer.leave_alone()
        ends.append(((number, rank), codes))
        if codes == finished:
            break
    assert codes == finished, ends[-3:]
    whole, cut = (
        [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(count)] for name in ("whole", "cut")
    )
    return (whole, log_in("whole")), (cut, log_in("cut")), ends, os.listdir("cut")


# A SIGKILL can come in the middle of a save.
@pytest.mark.filterwarnings("ignore:.* has no checkpoint.json")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("kind", ["list", pytest.param("stream", marks=pytest.mark.nlp)])
@any_run_length
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(job, kind, count):
    whole, cut, ends, folders = job(preempt, kind, count)
    assert cut == whole
    (ending, *_), log = whole
    assert [line["step"] for line in log if "train/loss" in line] == list(range(1, ending[0] + 1))
    assert sum("eval/metric" in line for line in log) == EPOCHS
    assert ending[1] < PLATEAU["learning_rate"]
    # Only a signal that came after the loop can have ended it in another way.
    stopped = [(way, codes) for way, codes in ends[:-2] if way in WAYS]
    assert {way for way, _ in stopped} == set(WAYS)
    assert all(codes == [-9 if number == signal.SIGKILL else 143] * count for (number, _), codes in stopped), ends
    assert "best" in folders
    # Two are kept. A SIGKILL between the last save and the removal of the oldest leaves a third.
    assert len(set(folders) - {"best", ".lock", "config.yaml", "metrics.jsonl"}) <= 3
