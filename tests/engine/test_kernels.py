"""The kernels alone. They also run on a GPU where CuPy sees one, with any build of Paddle."""

import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from paddle_lr.optim.kernels import arguments as columns
from paddle_lr.optim.kernels.adjustments import add_l1, add_l2, adjusted, clip_by_value
from paddle_lr.optim.kernels.arguments import DTYPES, Launch, Layout, Rounding, Shared
from paddle_lr.optim.kernels.formula import AVERAGE, Share
from paddle_lr.optim.rules import adam, adamw, lamb, lars, lion, orthogonal, schedule_free, sgd

from .cuda_on_cpu import load_cuda_kernels
from .oracle import TOLERANCES, stored, widened
from .rules import CASES

LAYOUTS = [
    *(Layout(dtype, dtype, False) for dtype in DTYPES),
    *(Layout(dtype, dtype, True) for dtype in ("float16", "bfloat16")),
    Layout("float16", "float32", True, has_average=True),
]
COMPACT_LAYOUTS = [
    Layout("bfloat16", "bfloat16", has_average=True, is_compact=True),
    Layout("float16", "float32", True, is_compact=True),
]
OUTPUT_LAYOUTS = [Layout("float32", "float32", output="float32"), Layout("float16", "float32", True, output="bfloat16")]
MOMENTUM = sgd.MomentumMember.rule.formula
ADJUSTED_SGD = adjusted(adjusted(adjusted(sgd.SgdMember.rule.formula, add_l2), add_l1), clip_by_value)


def with_l2(rule):
    """These rules get their weight decay as a member adds it."""
    formula = adjusted(rule.formula, add_l2)

    def advance(numbers, **given):
        coefficients, numbers = rule.advance(numbers, **given)
        return formula.coefficients(*coefficients, given["weight_decay"]), numbers

    return replace(rule, formula=formula, advance=advance)


RULES = {
    "SGD": with_l2(sgd.SgdMember.rule),
    "Nesterov": with_l2(sgd.MomentumMember.rule),
    "Adam": with_l2(adam.AdamMember.rule),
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
    for column, name, dtype in zip(count(columns.STATES), rule.formula.states, layout.state_dtypes(rule.formula)):
        row[column] = stored(master * (name in rule.formula.copies), dtype)
    return row


def check_steps(backend, name, layout, rows, offset=0, least_tolerance=0.0, outliers=0.0):
    """Every other tensor is clipped to a half, and has no weight decay. A share of `outliers` may be wrong."""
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
        found, tolerance = np.concatenate(tensors.read(column)), max(TOLERANCES[dtype], least_tolerance)
        assert np.mean(~np.isclose(found, np.concatenate(expected), tolerance, tolerance)) <= outliers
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


def mixed(bits):
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
        bits = (bits ^ (bits >> shift)) * factor % 2**32
    return bits


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("rounding", [Rounding(7), Rounding(2**32 - 1, 2**31), Rounding(9, 5, 21, 21, 42)], ids=str)
def test_compact_rounding_depends_only_on_the_key_the_place_and_the_update(backend, rounding, offset):
    """With these coefficients, nothing is rounded before it is stored."""
    random, size, number = np.random.default_rng(0), 4501, 12345
    weight, gradient, velocity = (stored(random.uniform(1, 2, size), "bfloat16") for _ in range(3))
    row = {columns.PARAMETER: weight, columns.GRADIENT: gradient, columns.STATES: velocity}
    tensors = Tensors(backend, [row], offset)
    tensors.table[:, columns.KEY : columns.GAP + 1] = rounding
    layout = Layout("bfloat16", "bfloat16", is_compact=True)
    tensors.step(MOMENTUM, layout, [MOMENTUM.coefficients(2**-5, 2**-4, 1, 1, 0)], Shared(update_number=number))
    new_velocity = widened(velocity) / 16 + widened(gradient)
    key, start, first, span, gap = rounding
    places = [first + j + (gap and j // span * gap) for j in range(start, start + size)]
    bits = [mixed((mixed((key + number) % 2**32) + place) % 2**32) for place in places]
    exact = {columns.PARAMETER: widened(weight) - new_velocity / 32, columns.STATES: new_velocity}
    for factor, (column, values) in zip((1, 0x9E3779B1), exact.items()):
        nudges = np.array([each * factor % 2**32 >> 16 for each in bits], "uint32")
        expected = ((values.astype("float32").view("uint32") + nudges) >> 16).astype("uint16")
        np.testing.assert_array_equal(tensors.read(column)[0], widened(expected))


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("layout", COMPACT_LAYOUTS, ids=str)
def test_every_rule_with_compact_state(backend, name, layout):
    random = np.random.default_rng(0)
    rows = [random_row(random, size, RULES[name], layout) for size in (3, 4097)]
    check_steps(backend, name, layout, rows, least_tolerance=TOLERANCES["bfloat16"], outliers=0.01 * (name == "Lion"))


def test_a_gradient_is_scaled_then_clipped_then_regularized(backend):
    w, g = np.float32([2, -2, 0, 2, 2]), np.float32([8, -8, 1, np.inf, np.nan])
    tensors = Tensors(backend, [{columns.PARAMETER: w, columns.GRADIENT: g}])
    tensors.table[:, columns.CLIP_SET] = 1
    coefficients = ADJUSTED_SGD.coefficients(rate=1, l2=0.25, l1=0.125, low=-3, high=1)
    tensors.step(ADJUSTED_SGD, LAYOUTS[0], [coefficients], Shared(np.array([0.5])))
    expected = w - (np.clip(g / 2, -3, 1) + 0.25 * w + 0.125 * np.sign(w))
    np.testing.assert_array_equal(tensors.read(columns.PARAMETER)[0], expected)


@pytest.mark.parametrize("layout", OUTPUT_LAYOUTS, ids=str)
def test_muons_direction_goes_to_its_output_with_a_norm_of_1(backend, layout):
    random = np.random.default_rng(0)
    w, g, m = stored(random.normal(size=4099), layout.parameter), *random.normal(size=(2, 4099)).astype("float32")
    row = {columns.PARAMETER: w, columns.GRADIENT: g, columns.STATES: m, columns.OUTPUT: stored(0 * g, layout.output)}
    tensors = Tensors(backend, [row | {columns.MASTER: np.float32(widened(w))}])
    tensors.step(orthogonal.DIRECTION, layout, [orthogonal.Coefficients(1, 0.75, 0.75, 0.25, True, 5, False, 0, 0)])
    m = 0.75 * m + 0.25 * g
    x = 0.75 * m + 0.25 * g
    np.testing.assert_allclose(tensors.read(columns.STATES)[0], m, atol=1e-6)
    np.testing.assert_allclose(tensors.read(columns.OUTPUT)[0], x / np.linalg.norm(x), TOLERANCES[layout.output], 1e-7)
    assert np.array_equal(tensors.read(columns.PARAMETER)[0], widened(w))


def test_the_kernel_modules_import_without_paddle():
    pytest.importorskip("numba")
    code = (
        "import sys, types; sys.modules.update(paddle=None, cupy=types.ModuleType('cupy'));"
        "import paddle_lr.optim.kernels.cpu, paddle_lr.optim.kernels.cuda"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
