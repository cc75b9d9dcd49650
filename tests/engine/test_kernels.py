"""The kernels alone. They also run on a GPU where CuPy sees one, with any build of Paddle."""

import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_lr.optim.kernels import arguments as columns
from paddle_lr.optim.kernels.arguments import DTYPES, Launch, Layout, Shared
from paddle_lr.optim.kernels.formula import AVERAGE, Share
from paddle_lr.optim.rules import adamw, lamb, lars, lion, schedule_free

from .cuda_on_cpu import load_cuda_kernels
from .oracle import TOLERANCES, stored, widened
from .rules import CASES

LAYOUTS = [
    *(Layout(dtype, dtype, False) for dtype in DTYPES),
    *(Layout(dtype, dtype, True) for dtype in ("float16", "bfloat16")),
    Layout("float16", "float32", True, has_average=True),
]
RULES = {
    "AdamW": adamw.RULE,
    "amsgrad": adamw.AMSGRAD,
    "Lamb": lamb.LambMember.rule,
    "Lion": lion.LionMember.rule,
    "LARS": lars.LarsMember.rule,
    "ScheduleFreeAdamW": schedule_free.ScheduleFreeMember.rule,
}
# The loads and stores are shared, so one rule takes every layout.
PAIRS = [(name, layout) for name in RULES for layout in (LAYOUTS if name == "LARS" else (LAYOUTS[0], LAYOUTS[-1]))]
UNSAID = {"rescale_grad": 1.0, "epsilon": 0.0, "trust_clip": False, "momentum_correction": False, "adapt": True}
GUARD = 8
NOTHING_SHARED = Shared()


@pytest.fixture(scope="module", params=["numba", "cuda on the cpu", "cuda"])
def backend(request, tmp_path_factory):
    host = {"put": np.array, "get": np.array, "address": lambda array: array.ctypes.data}
    if request.param == "numba":
        pytest.importorskip("numba")
        from paddle_lr.optim.kernels import cpu

        return SimpleNamespace(kernels=cpu, flushes=False, large=20_000_000, **host)
    if request.param == "cuda on the cpu":
        probe = shutil.which("g++") and subprocess.run(["g++", "-fsyntax-only", "-x", "c++", "-"], input=b"_Float16 x;")
        if not probe or probe.returncode or (sys.platform, platform.machine()) != ("linux", "x86_64"):
            pytest.skip("needs Linux on x86-64, and a g++ that has _Float16")
        launcher = load_cuda_kernels(tmp_path_factory.mktemp("cuda")).Launcher(0, 0)
        return SimpleNamespace(kernels=launcher, flushes=True, large=1_100_000, **host)
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    from paddle_lr.optim.kernels.cuda import Launcher

    launcher = Launcher(0, cupy.cuda.get_current_stream().ptr)
    return SimpleNamespace(
        kernels=launcher, flushes=True, large=20_000_000, put=cupy.array, get=cupy.asnumpy, address=lambda a: a.data.ptr
    )


class Tensors:
    """Each row maps columns of the table to arrays, which lie between guards."""

    def __init__(self, backend, rows, offset=0):
        self.backend, self._start = backend, GUARD + offset
        self._rows = [
            {
                column: backend.put(np.pad(array, (self._start, GUARD), constant_values=7))
                for column, array in row.items()
            }
            for row in rows
        ]
        self.table = np.zeros((len(rows), columns.COLUMNS), np.int64)
        self.table[:, columns.SIZE] = [len(row[columns.GRADIENT]) for row in rows]
        for entries, row in zip(self.table, self._rows):
            entries[list(row)] = [backend.address(array[self._start :]) for array in row.values()]

    def step(self, formula, layout, coefficients, shared=NOTHING_SHARED):
        self.table[:, columns.ADAPTS] = [bool(formula.trust and entry.adapts) for entry in coefficients]
        with self.backend.kernels.active():
            launch = Launch(formula, layout, self.table, np.array(coefficients, "float64"))
            self.backend.kernels.step(launch, shared)
        return self

    def read(self, column):
        arrays = [self.backend.get(row[column]) for row in self._rows]
        assert all((array[: self._start] == 7).all() and (array[-GUARD:] == 7).all() for array in arrays)
        return [widened(array[self._start : -GUARD]) for array in arrays]


def random_row(random, size, rule, layout, weight=1.0, gradient=1.0):
    parameter = stored(weight * random.normal(size=size), layout.parameter)
    master = stored(widened(parameter), layout.real)
    row = {columns.PARAMETER: parameter, columns.GRADIENT: stored(gradient * random.normal(size=size), layout.gradient)}
    row |= {columns.MASTER: master} if layout.has_master else {}
    row |= {columns.AVERAGED: master} if layout.has_average else {}
    return row | {
        columns.STATES + i: master * (name in rule.formula.copies) for i, name in enumerate(rule.formula.states)
    }


def check_steps(backend, name, layout, rows, offset=0):
    """Every other tensor is clipped to a half, and has no weight decay."""
    rule, case, tensors = RULES[name], CASES[name], Tensors(backend, rows, offset)
    tensors.table[1::2, columns.CLIP_SET] = 2
    weights, gradients = tensors.read(columns.PARAMETER), tensors.read(columns.GRADIENT)
    averages, states, numbers = list(weights), [{} for _ in rows], ()
    arguments = [case.arguments | {"weight_decay": 0.1 * (1 - index % 2)} for index in range(len(rows))]
    for rate in (0.25, 0.5):
        given = {"rate": rate, "real": layout.real, "next_beta1": case.arguments.get("beta1"), "is_idle": False}
        advanced = [rule.advance(numbers, **UNSAID | settings | given) for settings in arguments]
        tensors.step(
            rule.formula, layout, [coefficients for coefficients, _ in advanced], Shared(np.array([9, 0.5]), 0.25)
        )
        numbers = advanced[0][1]
        for i, gradient in enumerate(gradients):
            weights[i] = case.step(weights[i], gradient / (1 + i % 2), states[i], rate, **arguments[i])
            averages[i] = 0.75 * averages[i] + 0.25 * weights[i]
    checks = [(columns.PARAMETER, weights, layout.parameter), (columns.GRADIENT, gradients, "float64")]
    checks += [(columns.MASTER, weights, layout.real)] * layout.has_master
    for column, expected, dtype in checks + [(columns.AVERAGED, averages, layout.real)] * layout.has_average:
        found, tolerance = np.concatenate(tensors.read(column)), TOLERANCES[dtype]
        np.testing.assert_allclose(found, np.concatenate(expected), rtol=tolerance, atol=tolerance)
    return tensors.read(columns.PARAMETER)


@pytest.mark.parametrize(("name", "layout"), PAIRS, ids=str)
@pytest.mark.parametrize("offset", [0, 1])
def test_every_rule_dtype_size_and_alignment(backend, name, layout, offset):
    random, rule = np.random.default_rng(0), RULES[name]
    rows = [random_row(random, 5, rule, layout, weight=0), random_row(random, 5, rule, layout, gradient=0)]
    rows += [random_row(random, size, rule, layout) for size in (1, 3, 4, 1025, 4096, 4097, 9001)]
    check_steps(backend, name, layout, rows, offset)


def test_a_large_tensor_is_exact_and_repeatable(backend):
    rows = [random_row(np.random.default_rng(0), backend.large, RULES["LARS"], LAYOUTS[0])]
    assert np.array_equal(*(check_steps(backend, "LARS", LAYOUTS[0], rows) for _ in range(2)))


def test_the_squares_for_a_split_tensor_change_nothing(backend):
    rule, layout, random = RULES["LARS"], LAYOUTS[0], np.random.default_rng(0)
    tensors = Tensors(backend, [random_row(random, size, rule, layout) for size in (3, 9001)])
    tensors.table[:, columns.ADAPTS] = 1
    before = [tensors.read(column) for column in (columns.PARAMETER, columns.GRADIENT)]
    given = {"rate": 0.5, "real": layout.real, "weight_decay": 0.1, "is_idle": False}
    coefficients, _ = rule.advance((), **UNSAID | CASES["LARS"].arguments | given)
    with backend.kernels.active():
        found = backend.kernels.squares(
            Launch(rule.formula, layout, tensors.table, np.array([coefficients] * 2)), Shared()
        )
    np.testing.assert_allclose(found.T, [[np.sum(array**2) for array in column] for column in before], rtol=1e-6)
    assert all(map(np.array_equal, tensors.read(columns.PARAMETER), before[0]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_squared_gradients_are_added_to_the_totals_of_their_sets(backend, dtype):
    random, scale = np.random.default_rng(0), 1e4 if dtype == "float16" else 1e30
    rows = [{columns.GRADIENT: stored(random.normal(size=size) * scale, dtype)} for size in (1, 9001, 5, 4097)]
    tensors, totals = Tensors(backend, rows), backend.put(np.array([1.0, 2, 3, 4, 5]))
    tensors.table[:, columns.CLIP_SET] = [1, 1, 3, 4]
    with backend.kernels.active():
        backend.kernels.add_gradient_squares(dtype, tensors.table, backend.address(totals))
    first, second, third, fourth = (np.sum(array**2) for array in tensors.read(columns.GRADIENT))
    assert backend.get(totals).tolist() == pytest.approx([1 + first + second, 2, 3 + third, 4 + fourth, 5], rel=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_16_bit_value_converts_both_ways(backend, dtype):
    values = np.arange(2**16, dtype="uint16")
    values = values.view("float16") if dtype == "float16" else values
    wide = widened(values).astype("float32")
    # An average of 0 that goes the whole way becomes the decoded weight. One that stays is encoded from its master.
    tensors = Tensors(backend, [{columns.PARAMETER: np.zeros_like(wide), columns.GRADIENT: values}])
    (decoded,) = tensors.step(AVERAGE, Layout("float32", dtype), [Share(1)]).read(columns.PARAMETER)
    is_flushed = backend.flushes & (np.abs(wide) < np.finfo("float32").tiny)
    np.testing.assert_array_equal(decoded, np.where(is_flushed, 0, wide))
    normal = np.isfinite(wide) & (np.abs(wide) > 1e-37)
    for masters in (np.where(normal, wide, 0), np.where(normal, wide / 2 + np.roll(wide, 1) / 2, 1e30)):
        masters = np.nan_to_num(masters, posinf=1, neginf=1).astype("float32")
        row = {columns.PARAMETER: values, columns.GRADIENT: np.zeros_like(values), columns.MASTER: masters}
        (encoded,) = (
            Tensors(backend, [row]).step(AVERAGE, Layout(dtype, dtype, True), [Share(0)]).read(columns.PARAMETER)
        )
        np.testing.assert_array_equal(encoded, widened(stored(masters, dtype)))


def test_the_kernel_modules_import_without_paddle():
    pytest.importorskip("numba")
    code = (
        "import sys, types; sys.modules.update(paddle=None, cupy=types.ModuleType('cupy'));"
        "import paddle_lr.optim.kernels.cpu, paddle_lr.optim.kernels.cuda"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
