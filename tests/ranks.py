"""Ranks that start in a moment: one process imports Paddle, and forks them for each job.

A test reaches that process through the fixtures `job` and `on_two_ranks`. It is not pytest's own process, whose
threads could hold a lock as it forks.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
import warnings
import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from contextlib import suppress
from functools import partial
from pathlib import Path

import paddle.distributed as dist
from paddle.base import core

FORK = multiprocessing.get_context("fork")
PATIENCE = 300  # Seconds.


class Ranks:
    """Processes that each call `work`. They and their workers are one process group, which is killed at the end."""

    def __init__(self, count, work):
        probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count + 1)]
        self._master, *self._endpoints = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes)
        for probe in probes:
            probe.close()
        self._processes, self._pipes, self._group = [], [], 0
        for rank in range(count):
            reader, writer = FORK.Pipe(duplex=False)
            process = FORK.Process(target=self._be_rank, args=(rank, work, writer))
            process.start()
            self._group = self._group or process.pid
            with suppress(OSError):  # The rank does this too, as either may come first.
                os.setpgid(process.pid, self._group)
            self._processes.append(process)
            self._pipes.append(reader)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(signal.SIGKILL)
        for process in self._processes:
            process.join()

    def _be_rank(self, rank, work, pipe):
        os.setpgid(0, self._group)
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_RANK_IN_NODE=str(rank),
            PADDLE_TRAINERS_NUM=str(len(self._endpoints)),
            PADDLE_CURRENT_ENDPOINT=self._endpoints[rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(self._endpoints),
            PADDLE_MASTER=self._master,
            PADDLE_DISTRI_BACKEND="gloo",
        )
        sys.modules["paddle.distributed.parallel"]._global_parallel_env = None
        try:
            if len(self._endpoints) > 1:
                self._join_the_store(rank)
            pipe.send((True, work()))
        except SystemExit as stop:
            os._exit(stop.code)
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        time.sleep(PATIENCE)  # The others may still need this rank's store.

    def _join_the_store(self, rank):
        while rank and not _is_listening(self._master):  # A rank that comes before the store waits for 3 s.
            time.sleep(0.005)
        core.create_or_get_global_tcp_store()
        send_at_once()
        _give_each_group_a_store()

    def send(self, number, rank=None):
        """Send a signal to one rank, or else to all ranks and their workers."""
        with suppress(ProcessLookupError):
            if rank is None:
                os.killpg(self._group, number)
            elif self._processes[rank].is_alive():
                os.kill(self._processes[rank].pid, number)

    def is_at_work(self, rank):
        return self._processes[rank].is_alive() and not self._pipes[rank].poll()

    def _report(self, rank):
        """Whether the rank's work has returned, and its result or its traceback."""
        with suppress(EOFError):
            if self._pipes[rank].poll():
                return self._pipes[rank].recv()
        return False, f"it ended with the code {self._processes[rank].exitcode}"

    def results(self):
        """What the work returns on each rank. It fails as soon as one rank does."""
        results, count = {}, len(self._processes)
        deadline = time.monotonic() + PATIENCE
        while len(results) < count:
            assert time.monotonic() < deadline, "the ranks hang"
            time.sleep(0.01)
            for rank in range(count):
                if rank not in results and not self.is_at_work(rank):
                    has_returned, results[rank] = self._report(rank)
                    assert has_returned, f"rank {rank}: {results[rank]}"
        return [results[rank] for rank in range(count)]

    def exit_codes(self, seconds=PATIENCE):
        """Wait that long for the ranks to exit. One that has raised gives its traceback, and one still at work None."""
        ranks, deadline = range(len(self._processes)), time.monotonic() + seconds
        while any(map(self.is_at_work, ranks)) and time.monotonic() < deadline:
            time.sleep(0.002)
        return [self._exit_code(rank) for rank in ranks]

    def _exit_code(self, rank):
        if self.is_at_work(rank):
            return None
        with suppress(EOFError):
            if self._pipes[rank].poll():
                return self._pipes[rank].recv()[1]
        self._processes[rank].join()
        return self._processes[rank].exitcode


def _is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def send_at_once(is_on=True):
    """Paddle's store sends each request in pieces, and by default TCP holds the second one back for 40 ms."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # Most are not TCP sockets.
            connection = socket.socket(fileno=descriptor)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, is_on)
            finally:
                connection.detach()


def _give_each_group_a_store():
    """All of gloo's groups meet under the same keys, so now and then a rank reads the address of an earlier one."""
    create, stores = dist.collective._new_process_group_impl, []

    def with_a_new_store(backend, shared, rank, size, name, pg_options, group_id=0, **others):
        if rank == 0:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            stores.append(core.TCPStore("127.0.0.1", port, True, 0))  # With a size of 0 it waits for nobody.
            send_at_once()
            shared.set(f"port/{group_id}", str(port))
        else:
            stores.append(core.TCPStore("127.0.0.1", int(shared.get(f"port/{group_id}")), False, 0))
            send_at_once()
        return create(backend, stores[-1], rank, size, name, pg_options, group_id, **others)

    dist.collective._new_process_group_impl = with_a_new_store


def on_ranks(count, function, *arguments):
    """The result of each rank."""
    with Ranks(count, partial(function, *arguments)) as ranks:
        return ranks.results()


def in_folder(folder, count, function, *arguments):
    """A job that calls a function on each rank, with the job's folder as its first argument."""
    return on_ranks(count, function, folder, *arguments)


def serve():
    """Each line of the input names a file with a job. Its result replaces it. A job runs in its folder."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        file = Path(line.rstrip("\n"))
        try:
            function, arguments, filters = pickle.loads(file.read_bytes())
            os.chdir(arguments[0])
            with warnings.catch_warnings():
                warnings.resetwarnings()
                warnings.filters.extend(filters)
                result = True, function(*arguments)
        except KeyboardInterrupt:
            raise
        except BaseException:  # What pytest.warns raises is no Exception.
            result = False, traceback.format_exc()
        file.write_bytes(pickle.dumps(result))
        print(file=answers)
