import pickle
import subprocess
import sys
import textwrap
import warnings
from functools import cache, partial

import pytest
from hypothesis import settings

import paddle_lr

from .devices import DEVICES, on
from .support import REFERENCE, ROOT, start_isolated

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    """No result depends on luck, or on the tests that ran before."""
    paddle_lr.set_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    """The test runs on the CPU, on the second device, and on a GPU if Paddle has one."""
    with on(request.param):
        yield request.param


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a scratch file, and give its path."""

    def write(content, name="config.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode())
        return path

    return write


@pytest.fixture
def clean_registries():
    from paddle_lr.builders import registry

    namespaces = [registry.SCHEDULERS._namespace, registry.OPTIMIZERS._namespace]
    before = [dict(namespace) for namespace in namespaces]
    yield
    for namespace, names in zip(namespaces, before):
        for name in namespace.keys() - names.keys():
            del namespace[name]
        namespace.update(names)
    registry._advertised.cache_clear()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Call a function with a new folder and these arguments, in the process that forks ranks.

    Each call runs once, under the warning filters of the test that makes it.
    """
    log = (tmp_path_factory.mktemp("ranks") / "log").open("w")
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path[0] = {str(ROOT)!r}; import tests.devices, tests.ranks; tests.ranks.serve()",
    ]
    with log, start_isolated(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log) as server:

        @cache
        def answer(function, *arguments):
            folder = tmp_path_factory.mktemp(function.__name__)
            file = folder.with_suffix(".pickle")
            file.write_bytes(pickle.dumps((function, (str(folder), *arguments), warnings.filters)))
            print(file, file=server.stdin, flush=True)
            assert server.stdout.readline(), f"the process that forks ranks has ended; see {log.name}"
            return pickle.loads(file.read_bytes())

        def call(function, *arguments):
            has_returned, result = answer(function, *arguments)
            assert has_returned, f"{result}\nThe ranks' output is in {log.name}"
            return result

        yield call


@pytest.fixture(scope="module")
def on_two_ranks(job):
    """Call a function with a new folder and these arguments on two ranks, and give the result of each."""
    from .ranks import in_folder

    return partial(job, in_folder, 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "job" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter):
    if any("test_reference.py" in report.nodeid for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(f"test_reference.py skipped the suites whose traces are not in {REFERENCE}")
