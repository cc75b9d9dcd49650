import json
import pickle
import subprocess
import sys
from functools import cache

import pytest

from ..support import ROOT, start_isolated


@pytest.fixture(scope="package")
def job(tmp_path_factory):
    """Call a function with a new folder and these arguments, in the process that forks ranks. Each call runs once."""
    log = (tmp_path_factory.mktemp("ranks") / "log").open("w")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    with log, start_isolated(sys.executable, "-m", "tests.parallel.forking", cwd=ROOT, **pipes) as server:

        @cache
        def answer(function, *arguments):
            folder = tmp_path_factory.mktemp(function.__name__)
            request = [function.__module__, function.__name__, [str(folder), *arguments], str(folder / "result")]
            print(json.dumps(request), file=server.stdin, flush=True)
            server.stdout.readline()
            return pickle.loads((folder / "result").read_bytes())

        def call(function, *arguments):
            is_done, result = answer(function, *arguments)
            assert is_done, f"{result}\nThe ranks' output is in {log.name}"
            return result

        yield call


def pytest_collection_modifyitems(items):
    for item in items:
        if "job" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
