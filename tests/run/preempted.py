"""Ends a job's ranks at random moments and starts it again, until it finishes. Takes a kind of data and a rank count.

The jobs are forked, since importing Paddle takes far longer than they run. It prints a report as JSON.
"""

import json
import os
import random
import signal
import socket
import sys
import time
import traceback
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import paddle_lr

SAMPLES, EPOCHS, SECONDS_A_BATCH = 29, 6, 0.004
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

    parts = [datasets.load_dataset("json", data_files=f"{own}.jsonl", split="train", streaming=True) for own in "ab"]
    return datasets.interleave_datasets(parts, probabilities=[0.6, 0.4], seed=0, stopping_strategy="all_exhausted")


def job(data, folder, started):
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
        os.write(started, bytes([rank]))
        time.sleep(SECONDS_A_BATCH)
        run.backward((model(batch) - np.random.rand() - random.random()).square().mean())
        if run.epoch_ended:
            with run.evaluating():
                run.observe((model(paddle.ones([1, 2, 3])) - 5).square().mean() + run.epoch % 3)
    ending = [run.step, run.scheduler(), *(own.numpy().tobytes().hex() for own in net.state_dict().values())]
    paddle_lr.load_checkpoint(f"{folder}/best", model=net, optimizer=None)
    Path(f"{folder}-{rank}.json").write_text(json.dumps([*ending, net[3].weight.tolist()]))


def launch(data, folder, count):
    """The ranks' ids, once they all train or have ended. The first is also that of their process group."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    endpoints, (reader, writer), ranks = [f"127.0.0.1:{port + rank}" for rank in range(count)], os.pipe(), []
    for rank in range(count):
        if (child := os.fork()) == 0:
            code = 1
            try:
                os.setpgid(0, ranks[0] if ranks else 0)
                os.dup2(os.open(f"log-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
                os.dup2(1, 2)
                names = (
                    "TRAINER_ID",
                    "TRAINERS_NUM",
                    "CURRENT_ENDPOINT",
                    "TRAINER_ENDPOINTS",
                    "MASTER",
                    "DISTRI_BACKEND",
                )
                values = (rank, count, endpoints[rank], ",".join(endpoints), endpoints[0], "gloo")
                os.environ.update({f"PADDLE_{name}": str(value) for name, value in zip(names, values)})
                job(data, folder, writer)
                code = 0
            except SystemExit as stop:
                code = stop.code
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stderr.flush()
                os._exit(code)
        with suppress(OSError):
            os.setpgid(child, ranks[0] if ranks else child)
        ranks.append(child)
    os.close(writer)
    training = set()
    while len(training) < count and (rank := os.read(reader, 1)):  # Before its loop, a rank does not catch signals.
        training.add(rank)
    return ranks, reader


def codes_of(ranks, reader):
    codes = [os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]) for rank in ranks]
    with suppress(ProcessLookupError):
        os.killpg(ranks[0], signal.SIGKILL)  # Workers that have not yet noticed.
    os.close(reader)
    return codes


def main(kind, count):
    warnings.simplefilter("ignore")
    for name, indices in (("a", range(17)), ("b", range(17, SAMPLES))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"index": index}) + "\n" for index in indices))
    data, moments, ends = data_of(kind), random.Random(0), []
    whole = codes_of(*launch(data, "whole", count))
    assert whole == [0] * count, Path("log-0.txt").read_text()
    while len(ends) < 60 and not any(codes == [0] * count for _, codes in ends):
        ranks, reader = launch(data, "cut", count)
        time.sleep(moments.uniform(0, 0.15))
        way = ("SIGTERM to the group", "SIGKILL to the group", "SIGTERM to one rank")[len(ends) % 3]
        number = getattr(signal, way.split()[0])
        os.kill(ranks[-1], number) if "one rank" in way else os.killpg(ranks[0], number)
        ends.append((way, codes_of(ranks, reader)))
        if "SIGKILL" not in way and ends[-1][1] != [128 + number] * count:  # It came after the loop.
            ends.append(("no signal", codes_of(*launch(data, "cut", count))))
    results = {
        own: [json.loads(Path(f"{own}-{rank}.json").read_text()) for rank in range(count)] for own in ("whole", "cut")
    }
    print(json.dumps({**results, "ends": ends, "folders": sorted(os.listdir("cut"))}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
