"""The fused passes on the CPU, with Numba."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numba.np.unsafe.ndarray import to_fixed_tuple

from .arguments import ADAPTS, AVERAGED, CLIPS, COLUMNS, GRADIENT, MASTER, PARAMETER, SIZE, STATES, Launch, Layout
from .cpu_storage import STORAGE
from .formula import AVERAGE, Formula, Program

# Reassociation lets a sum use vector lanes. Its order is still fixed when the code is compiled.
_summing = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
active = nullcontext
_NO_NORMS = np.zeros((0, 2))


def step(launch: Launch, clip_factor: float, average_share: float) -> None:
    _step(launch.formula, launch.layout)(
        launch.table, launch.coefficients, float(clip_factor), average_share, _NO_NORMS
    )


def squares(launch: Launch) -> np.ndarray:
    """Return the squares of the two norms that each tensor's trust ratio needs. Nothing is updated."""
    norms = np.zeros((len(launch.table), 2))
    _step(launch.formula, launch.layout)(launch.table, launch.coefficients, 1.0, 0.0, norms)
    return norms**2


def gradient_squares(dtype: str, table: np.ndarray) -> float:
    return _gradient_squares(dtype)(table)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


def _inlined(program: Program) -> Any:
    """Return a function for Numba, from a tuple of coefficients and one of operands, to one of results."""

    @intrinsic
    def function(_: Any, coefficients: Any, operands: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            inputs = [value for packed in arguments for value in numba.core.cgutils.unpack_tuple(builder, packed)]
            outputs = program.run(_instructions(builder, inputs[0].type), inputs)
            return context.make_tuple(builder, signature.return_type, outputs)

        return numba.types.UniTuple(operands.dtype, len(program.outputs))(coefficients, operands), generate

    return function


def _instructions(builder: Any, real: Any) -> dict[str, Callable[..., Any]]:
    less = partial(builder.fcmp_ordered, "<")
    select = builder.select
    return {
        "constant": lambda value: real(float(value)),
        "add": builder.fadd,
        "subtract": builder.fsub,
        "multiply": builder.fmul,
        "divide": builder.fdiv,
        "less_equal": partial(builder.fcmp_ordered, "<="),
        "where": select,
        "sqrt": lambda x: builder.call(builder.module.declare_intrinsic("llvm.sqrt", [real]), [x]),
        "sign": lambda x: select(less(real(0.0), x), real(1.0), select(less(x, real(0.0)), real(-1.0), x)),
        "maximum": lambda x, y: select(less(x, y), y, x),
    }


@cache
def _gradient_squares(dtype: str) -> Any:
    stored, decode, _ = STORAGE[dtype]

    @_summing
    def kernel(table: Any) -> Any:
        total = np.float64(0)
        for row in table:
            gradients = numba.carray(_pointer(row[GRADIENT]), row[SIZE], stored)
            for i in range(row[SIZE]):
                gradient = np.float64(decode(gradients[i]))
                total += gradient * gradient
        return total

    return kernel


@cache
def _step(formula: Formula, layout: Layout) -> Any:
    """Numba takes the names of this function as constants, and drops the branches that they rule out."""
    real = STORAGE[layout.real][0]
    has_master = layout.has_master
    has_average = layout.has_average
    parameter_type, _, encode_parameter = STORAGE[layout.parameter]
    weight_type, decode_weight, encode_weight = STORAGE[layout.real if has_master else layout.parameter]
    gradient_type, decode_gradient, _ = STORAGE[layout.gradient]
    weight_column = MASTER if has_master else PARAMETER
    width = formula.width
    count = len(formula.states)
    inlined: Any = {name: _inlined(program) for name, program in formula.programs.items()}
    update, measure, trust = map(inlined.get, ("update", "measure", "trust"))
    adapts = bool(trust)
    towards = _inlined(AVERAGE.programs["update"])

    @numba.njit(inline="always")
    def at(row: Any, column: int, stored: Any) -> Any:
        return numba.carray(_pointer(row[column]), row[SIZE], stored)

    @numba.njit(inline="always")
    def operands(row: Any, i: int, factor: Any) -> Any:
        weight = decode_weight(at(row, weight_column, weight_type)[i])
        gradient = real(decode_gradient(at(row, GRADIENT, gradient_type)[i])) * factor
        first = at(row, STATES, real)[i] if count > 0 else weight
        second = at(row, STATES + 1, real)[i] if count > 1 else weight
        third = at(row, STATES + 2, real)[i] if count > 2 else weight
        return weight, gradient, first, second, third

    @_summing
    def add_square(total: float, value: Any) -> Any:
        return total + np.float64(value) * np.float64(value)

    @numba.njit(error_model="numpy")
    def norms(row: Any, c: Any, factor: Any) -> tuple[float, float]:
        weights = others = 0.0
        for i in range(row[SIZE]):
            given = operands(row, i, factor)
            weights = add_square(weights, given[0])
            others = add_square(others, measure(c, given)[0])
        return math.sqrt(weights), math.sqrt(others)

    @numba.njit(error_model="numpy")
    def update_tensor(row: Any, c: Any, factor: Any, share: Any) -> None:
        for i in range(row[SIZE]):
            new = update(c, operands(row, i, factor))
            stored = encode_weight(new[0])
            at(row, weight_column, weight_type)[i] = stored
            if has_master:
                at(row, PARAMETER, parameter_type)[i] = encode_parameter(new[0])
            if count > 0:
                at(row, STATES, real)[i] = new[1]
            if count > 1:
                at(row, STATES + 1, real)[i] = new[2]
            if count > 2:
                at(row, STATES + 2, real)[i] = new[3]
            if has_average:
                averages = at(row, AVERAGED, real)
                averages[i] = towards((share,), (averages[i], decode_weight(stored)))[0]

    # A tensor is updated right after its norms are taken, while it is still in the cache.
    @numba.njit(nogil=True, error_model="numpy")
    def kernel(table: Any, coefficients: Any, clip_factor: float, share: float, only_norms: Any) -> None:
        narrow = coefficients.astype(real)
        for index in range(len(table)):
            # As a tuple, the row cannot be what a store changes, so the loops keep it in registers.
            row = to_fixed_tuple(table[index], COLUMNS)
            factor = real(clip_factor if row[CLIPS] else 1)
            if adapts:  # noqa: SIM102  Only a test of its own is dropped.
                if row[ADAPTS]:
                    found = norms(row, to_fixed_tuple(narrow[index], width), factor)
                    if len(only_norms):
                        only_norms[index, 0], only_norms[index, 1] = found
                        continue
                    narrow[index, 0] = trust(to_fixed_tuple(coefficients[index], width), found)[0]
            update_tensor(row, to_fixed_tuple(narrow[index], width), factor, real(share))

    return kernel
