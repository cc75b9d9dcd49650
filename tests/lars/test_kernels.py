"""The kernels alone. This file runs without Paddle, and on a GPU where CuPy sees one."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_lr.optim.kernels.arguments import DTYPES, Layout, Rule

from .cuda_on_cpu import load_cuda_kernels
from .oracle import TOLERANCES, lars_step, stored, widened

LAYOUTS = [
    *(Layout(dtype, dtype, False) for dtype in DTYPES),
    *(Layout(dtype, dtype, True) for dtype in ("float16", "bfloat16")),
    Layout("float16", "float32", True),
]
GUARD = 8


@pytest.fixture(scope="module", params=["numba", "cuda on the cpu", "cuda"])
def backend(request, tmp_path_factory):
    host = {"put": np.array, "get": np.array, "address": lambda array: array.ctypes.data}
    if request.param == "numba":
        pytest.importorskip("numba")
        from paddle_lr.optim.kernels import cpu

        return SimpleNamespace(step=cpu.step, large=20_000_000, **host)
    if request.param == "cuda on the cpu":
        probe = shutil.which("g++") and subprocess.run(["g++", "-fsyntax-only", "-x", "c++", "-"], input=b"_Float16 x;")
        if not probe or probe.returncode or sys.platform != "linux":
            pytest.skip("needs Linux and a g++ that has _Float16")
        launcher = load_cuda_kernels(tmp_path_factory.mktemp("cuda")).Launcher(0, 0)
        return SimpleNamespace(step=launcher.step, large=1_100_000, **host)
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    from paddle_lr.optim.kernels.cuda import Launcher

    step = Launcher(0, cupy.cuda.get_current_stream().ptr).step
    return SimpleNamespace(step=step, large=20_000_000, put=cupy.array, get=cupy.asnumpy, address=lambda a: a.data.ptr)


def run(backend, rule, layout, rows, settings, offset=0):
    """Step rows of (parameter, gradient, velocity, master), each between guards. Gives the rows afterwards."""
    start = GUARD + offset
    padded = [[backend.put(np.pad(array, (start, GUARD), constant_values=7)) for array in row] for row in rows]
    table = np.array(
        [[*(backend.address(array[start:]) for array in row), len(row[0]) - start - GUARD] for row in padded]
    )
    table[:, 3] *= layout.has_master
    backend.step(rule, layout, table, np.array(settings, "float64"))
    results = [[backend.get(array) for array in row] for row in padded]
    assert all((array[:start] == 7).all() and (array[-GUARD:] == 7).all() for row in results for array in row)
    return [[array[start:-GUARD] for array in row] for row in results]


def random_row(random, size, layout, weight=1.0, gradient=1.0):
    master = stored(weight * random.normal(size=size), layout.real)
    gradient = stored(gradient * random.normal(size=size), layout.gradient)
    return stored(master, layout.parameter), gradient, stored(random.normal(size=size) / 10, layout.real), master


def assert_matches_oracle(rule, layout, rows, settings, results):
    for (parameter, gradient, velocity, master), (lr, momentum, decay, adapt), result in zip(rows, settings, results):
        weight = master if layout.has_master else widened(parameter)
        options = {"lr": lr, "momentum": momentum, "decay": decay, "adapt": adapt, **rule._asdict()}
        weight, velocity = lars_step(weight, widened(gradient), velocity, **options)
        precise = TOLERANCES[layout.real]
        np.testing.assert_allclose(widened(result[0]), weight, rtol=TOLERANCES[layout.parameter], atol=precise)
        np.testing.assert_array_equal(result[1], gradient)
        np.testing.assert_allclose(result[2], velocity, rtol=precise, atol=precise / 10)
        np.testing.assert_allclose(result[3], weight if layout.has_master else master, rtol=precise, atol=precise / 10)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("offset", "trust_clip"), [(0, False), (1, True)])
def test_every_dtype_size_and_alignment(backend, layout, offset, trust_clip):
    random, rule = np.random.default_rng(0), Rule(0.3, 0.01, 0.5, trust_clip)
    rows = [random_row(random, size, layout) for size in (1, 3, 4, 1025, 4096, 4097, 9001)]
    rows += [random_row(random, 5, layout, weight=0), random_row(random, 5, layout, gradient=0)]
    settings = [(index % 4 * 0.4, 0.9, index % 2 * 0.1, index != 3) for index in range(len(rows) - 2)]
    settings += [(0.4, 0.5, 0.1, True)] * 2
    results = run(backend, rule, layout, rows, settings, offset)
    assert_matches_oracle(rule, layout, rows, settings, results)


def test_a_large_tensor_is_exact_and_repeatable(backend):
    rule, layout, settings = Rule(0.3, 0.0, 1.0), LAYOUTS[0], [(1.0, 0.9, 0.1, True)]
    rows = [random_row(np.random.default_rng(0), backend.large, layout)]
    first, second = (run(backend, rule, layout, rows, settings) for _ in range(2))
    assert_matches_oracle(rule, layout, rows, settings, first)
    assert np.array_equal(first, second)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_16_bit_value_converts_both_ways(backend, dtype):
    values = np.arange(2**16, dtype="uint16")
    values = values.view("float16") if dtype == "float16" else values
    wide = widened(values).astype("float32")
    # With these settings the velocity becomes the gradient, and with a gradient of 0 the parameter the master.
    layout, rule, settings = Layout(dtype, dtype, True), Rule(1.0, 0.0, 1.0), [(1.0, 0.0, 0.0, False)]
    zeros = np.zeros_like(wide)
    ((_, _, decoded, _),) = run(backend, rule, layout, [(values, values, zeros, zeros)], settings)
    np.testing.assert_array_equal(decoded, wide)
    normal = np.isfinite(wide) & (np.abs(wide) > 1e-37)
    for masters in (np.where(normal, wide, 0), np.where(normal, wide / 2 + np.roll(wide, 1) / 2, 1e30)):
        masters = np.nan_to_num(masters, posinf=1, neginf=1).astype("float32")
        ((encoded, *_),) = run(backend, rule, layout, [(values, np.zeros_like(values), zeros, masters)], settings)
        np.testing.assert_array_equal(widened(encoded), widened(stored(masters, dtype)))


def test_the_kernel_modules_import_without_paddle():
    pytest.importorskip("numba")
    code = (
        "import sys, types; sys.modules.update(paddle=None, cupy=types.ModuleType('cupy'));"
        "import paddle_lr.optim.kernels.cpu, paddle_lr.optim.kernels.cuda"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
