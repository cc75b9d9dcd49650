"""Ranks that start in a moment: one process imports Paddle, and forks them for each job."""

import importlib
import json
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from functools import partial
from multiprocessing.connection import wait

FORK = multiprocessing.get_context("fork")


def start_ranks(count, work):
    """Each rank's process, and the pipe for its result."""
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count + 1)]
    master, *endpoints = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
    for probe in probes:
        probe.close()

    def main(rank, pipe):
        shared = {"TRAINERS_NUM": count, "TRAINER_ENDPOINTS": ",".join(endpoints), "MASTER": master}
        own = {"TRAINER_ID": rank, "CURRENT_ENDPOINT": endpoints[rank], "DISTRI_BACKEND": "gloo"}
        os.environ.update({f"PADDLE_{key}": str(value) for key, value in (shared | own).items()})
        sys.modules["paddle.distributed.parallel"]._global_parallel_env = None
        time.sleep(0.2 * bool(rank))  # A rank that comes before rank 0's store waits for 3 s.
        try:
            pipe.send((True, work()))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        time.sleep(3600)  # The others may still need this rank's store.

    pipes = [FORK.Pipe(duplex=False) for _ in range(count)]
    processes = [FORK.Process(target=main, args=(rank, pipe[1]), daemon=True) for rank, pipe in enumerate(pipes)]
    for process in processes:
        process.start()
    return processes, [pipe[0] for pipe in pipes]


def end(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def on_ranks(count, function, *arguments, seconds=300):
    """The result of each rank."""
    processes, pipes = start_ranks(count, partial(function, *arguments))
    results, deadline = {}, time.monotonic() + seconds
    try:
        while len(results) < count:
            ready = wait(
                [*(own for own in pipes if own not in results), *(own.sentinel for own in processes)],
                deadline - time.monotonic(),
            )
            assert ready, "the ranks hang"
            assert set(ready) & set(pipes), "a rank died"
            for pipe in set(ready) & set(pipes):
                is_done, results[pipe] = pipe.recv()
                assert is_done, f"rank {pipes.index(pipe)}: {results[pipe]}"
        return [results[pipe] for pipe in pipes]
    finally:
        end(processes)


def serve():
    """Each line of the input names a function, its arguments, and a file for its result."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        module, name, arguments, file = json.loads(line)
        try:
            result = True, getattr(importlib.import_module(module), name)(*arguments)
        except Exception:
            result = False, traceback.format_exc()
        with open(file, "wb") as stream:
            pickle.dump(result, stream)
        print(file=answers)


if __name__ == "__main__":
    serve()
