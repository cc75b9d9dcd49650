import os
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

import paddle_lr
from paddle_lr.paddle_internals.store import wait_for_all_ranks

from ..kills import Killer
from ..ranks import on_ranks, send_at_once
from .runs import Net, Run, section

SENDER = "import os, signal, time\nwhile True: os.kill({}, signal.SIGUSR1); time.sleep(0.0005)"
UNFINISHED = []  # Loops that stay open until their process is killed.


def connect():
    if dist.get_world_size() > 1:
        dist.init_parallel_env()


def whole_and_doomed():
    """Both optimizers finish one run, and stop in the second epoch of another. Then the process is killed."""
    connect()
    results = {}
    for name in ("AdamW", "LARS"):
        run = Run(section(name), workers=2)
        for step in run.updates():
            if step % 2 == 0:
                run.save(f"whole-{name}")
        results[name] = run.weights()
        run = Run(section(name), workers=2)
        UNFINISHED.append(updates := run.updates())
        for step in updates:
            if step % 2 == 0:
                run.save(name)
                results[f"{name} seen"] = run.seen[:]
            if step == len(run.loader) + 3:
                break
    return results


def go_on():
    connect()
    results = {}
    for name in ("AdamW", "LARS"):
        run = Run(section(name), Net(("rare", "second", "first")), seed=50, workers=2)
        run.load(name)
        for step in run.updates():
            if step % 2 == 0:  # As the whole run does, since a save reseeds Paddle 2.6.
                run.save(f"resumed-{name}")
        results[name] = run.weights()
    return results


def killed_and_resumed(folder, rank_count):
    return Path(folder), on_ranks(rank_count, whole_and_doomed), on_ranks(rank_count, go_on)


def test_one_rank_ends_as_if_it_was_never_killed(job):
    _, (whole,), (resumed,) = job(killed_and_resumed, 1)
    assert resumed["AdamW"] == whole["AdamW"] != whole["LARS"] == resumed["LARS"]


@pytest.mark.parametrize("name", ["AdamW", "LARS"])
def test_two_ranks_end_as_if_they_were_never_killed(job, name):
    _, whole, resumed = job(killed_and_resumed, 2)
    assert resumed[0][name] == whole[0][name] != whole[1][name] == resumed[1][name]


def test_one_rank_finishes_the_epoch_and_the_schedule_of_two(job):
    folder, whole, _ = job(killed_and_resumed, 2)
    alone = Run()
    with pytest.warns(UserWarning, match=r"epoch 1\.5 continues at step 12|changes the learning rate"):
        alone.load(folder / "AdamW")
    assert alone.scheduler.last_epoch == 12
    list(islice(alone.updates(), 4))
    assert sorted(alone.seen + [sample for rank in whole for sample in rank["AdamW seen"][12:]]) == list(range(23))


def kill_while_saving(folder, kills):
    model, path, interrupted = paddle.nn.Linear(400, 400), Path(folder, "run"), 0
    parts = {"model": model, "optimizer": paddle.optimizer.SGD(0.1, model.parameters())}

    def save(number):
        model.weight.set_value(np.full(model.weight.shape, number, "float32"))
        paddle_lr.save_checkpoint(path, **parts, extra=number)

    def save_for_ever(seconds, be_ready):
        be_ready(seconds)
        for number in count(1):
            save(number)

    save(0)
    start = time.perf_counter()
    save(0)
    killer = Killer(1, partial(save_for_ever, 4 * (time.perf_counter() - start)))
    for _ in range(kills):
        codes = killer.interrupt()
        assert codes == [-signal.SIGKILL], codes
        interrupted += len(os.listdir(path)) > 2
        number = paddle_lr.load_checkpoint(path, **parts)
        assert (model.weight.numpy() == number).all()
    save(0)
    return interrupted, sum(entry.is_file() for entry in path.rglob("*"))


def test_a_kill_while_saving_leaves_a_checkpoint_and_no_litter(job):
    interrupted, files = job(kill_while_saving, 100)
    assert interrupted > 0 and files == 2


def meet_under_signals(_):
    """The ranks meet again and again while signals arrive. Rank 0 also serves the store, in another thread."""
    dist.init_parallel_env()
    send_at_once(False)  # Each read then lasts for many signals.
    wait_for_all_ranks()
    received = []
    signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    with subprocess.Popen([sys.executable, "-c", SENDER.format(os.getpid())]) as sender:
        try:
            while not received:
                time.sleep(0.01)
            for _ in range(20):
                wait_for_all_ranks()
        finally:
            sender.kill()
    wait_for_all_ranks()
    return len(received)


def test_signals_do_not_break_the_wait_for_other_ranks(on_two_ranks):
    assert min(on_two_ranks(meet_under_signals)) > 1
