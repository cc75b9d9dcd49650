import json
import os
import re
import shlex
import socket
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT.parent / "shared" / "reference"
# For a test whose run is too short or too long for its schedule, on purpose.
any_run_length = pytest.mark.filterwarnings(
    "ignore:.*(lasts until|is never reached|learning rate stays at 0|climbs after its decay)"
)
_LAUNCHER = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
# Paddle 3's default store sometimes crashes rank 0 as it exits, if another rank disconnects just then.
_FOR_RANKS = {"GLOO_SOCKET_IFNAME": "lo", "FLAGS_tcp_store_using_libuv": "0"}


def rates(scheduler, count):
    """The rates of the next `count` ticks."""
    seen = []
    for _ in range(count):
        seen.append(scheduler())
        scheduler.step()
    return seen


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-13)


def reference_cases(suite):
    """Outside results. They are not part of the project, so their tests are skipped where they are absent."""
    path = REFERENCE / "schedules" / f"{suite}.jsonl"
    if not path.exists():
        skip = pytest.mark.skip(reason=f"the traces of {suite} are not in ../shared/reference/")
        return [pytest.param(None, id=suite, marks=skip)]
    cases = map(json.loads, path.read_text().splitlines())
    return [pytest.param(case, id=case["id"]) for case in cases]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@cache
def _loopback_only():
    """Paddle's store listens on every interface, so ranks get a network of their own where that is permitted."""
    loopback_up = (
        "import fcntl, os, socket, struct, sys;"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 0x41));"  # SIOCSIFFLAGS: up, running
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    prefix = ["unshare", "-n", sys.executable, "-c", loopback_up]
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return []
    return prefix


def run_isolated(folder, *command):
    start = partial(run, *_loopback_only(), *command, cwd=folder, env=os.environ | _FOR_RANKS)
    try:
        return start()
    except AssertionError as failure:
        # Once in about 150 times, fleet.init on CPUs reads the address of an earlier group. None of our code has run.
        if not re.search(r"ProcessGroupGloo.create.*\n.*\n.*gloo.*Connection refused", str(failure)):
            raise
    return start()


def start_isolated(*command, **options):
    environment = os.environ | _FOR_RANKS | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen([*_loopback_only(), *map(str, command)], env=environment, text=True, **options)


def launch_two_ranks(folder, script, *arguments):
    return run_isolated(folder, *_LAUNCHER, "--nproc_per_node", 2, script, *arguments)


def launch_two_nodes(folder, script, *arguments):
    """Two launchers with one rank each. A shell starts both, so that they share a network."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--nnodes", 2, "--nproc_per_node", 1, "--master", master]
    first, second = (
        shlex.join(map(str, [*_LAUNCHER, *options, "--rank", node, "--log_dir", f"log{node}", script, *arguments]))
        for node in range(2)
    )
    return run_isolated(folder, "sh", "-c", f"{first} & {second}; code=$?; wait $! && exit $code")
