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

from . import arguments as columns
from .arguments import COLUMNS, GRADIENT, MASTER, PARAMETER, SIZE, STATES, Launch, Layout, Shared
from .cpu_storage import STORAGE, encoder, mixed
from .formula import AVERAGE, MOST_STATES, Formula, Program

# Reassociation lets a sum use vector lanes. Its order is still fixed when the code is compiled.
_summing = numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
active = nullcontext
zeros = np.zeros
_NO_NORMS = np.zeros((0, 2))
_NO_FACTORS = np.zeros(0)


def step(launch: Launch, shared: Shared) -> None:
    _run(launch, shared, _NO_NORMS)


def squares(launch: Launch, shared: Shared) -> np.ndarray:
    """Return the squares of the two norms that each tensor's trust ratio needs. Nothing is updated."""
    norms = np.zeros((len(launch.table), 2))
    _run(launch, shared, norms)
    return norms**2


def add_gradient_squares(dtype: str, table: np.ndarray, totals: int) -> None:
    """Add each clip set's squared gradients to its float64 at the address `totals`. The rows are sorted by set."""
    _gradient_squares(dtype)(table, totals)


def address_of(array: np.ndarray) -> int:
    return array.ctypes.data


def _run(launch: Launch, shared: Shared, only_norms: np.ndarray) -> None:
    factors = _NO_FACTORS if shared.clip_factors is None else shared.clip_factors
    kernel = _step(launch.formula, launch.layout)
    kernel(launch.table, launch.coefficients, factors, shared.average_share, shared.update_number, only_norms)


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
    def kernel(table: Any, address: int) -> None:
        totals = numba.carray(_pointer(address), table[-1, columns.CLIP_SET], np.float64)
        for row in table:
            gradients = numba.carray(_pointer(row[GRADIENT]), row[SIZE], stored)
            total = np.float64(0)
            for i in range(row[SIZE]):
                gradient = np.float64(decode(gradients[i]))
                total += gradient * gradient
            totals[row[columns.CLIP_SET] - 1] += total

    return kernel


@cache
def _step(formula: Formula, layout: Layout) -> Any:
    """Numba takes the names of this function as constants, and drops the branches that they rule out."""
    real = STORAGE[layout.real][0]
    has_master = layout.has_master and not layout.output
    has_average = layout.has_average
    parameter_type, _, encode_parameter = STORAGE[layout.parameter]
    gradient_type, decode_gradient, _ = STORAGE[layout.gradient]
    weight_dtype = layout.real if layout.has_master else layout.parameter
    weight_column = MASTER if layout.has_master else PARAMETER
    weight_type, decode_weight, _ = STORAGE[weight_dtype]
    result_column = columns.OUTPUT if layout.output else weight_column
    result_type = STORAGE[layout.output or weight_dtype][0]
    encode_result = encoder(layout.output or weight_dtype, layout.is_compact and not layout.output, 0)
    count = len(formula.states)
    state_dtypes = layout.state_dtypes(formula) + [layout.real] * (MOST_STATES - count)
    first_type, second_type, third_type = (STORAGE[dtype][0] for dtype in state_dtypes)
    decode_first, decode_second, decode_third = (STORAGE[dtype][1] for dtype in state_dtypes)
    encode_first, encode_second, encode_third = (encoder(dtype, True, i) for i, dtype in enumerate(state_dtypes, 1))
    width = formula.width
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
        first = real(decode_first(at(row, STATES, first_type)[i])) if count > 0 else weight
        second = real(decode_second(at(row, STATES + 1, second_type)[i])) if count > 1 else weight
        third = real(decode_third(at(row, STATES + 2, third_type)[i])) if count > 2 else weight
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
    def update_elements(row: Any, start: int, stop: int, seed: int, c: Any, factor: Any, share: Any) -> None:
        for i in range(np.uint64(start), np.uint64(stop)):  # A signed index might count from the end.
            new = update(c, operands(row, i, factor))
            bits = mixed(np.uint32(seed + np.int64(i)))
            stored = encode_result(new[0], bits)
            at(row, result_column, result_type)[i] = stored
            if has_master:
                at(row, PARAMETER, parameter_type)[i] = encode_parameter(new[0])
            if count > 0:
                at(row, STATES, first_type)[i] = encode_first(new[1], bits)
            if count > 1:
                at(row, STATES + 1, second_type)[i] = encode_second(new[2], bits)
            if count > 2:
                at(row, STATES + 2, third_type)[i] = encode_third(new[3], bits)
            if has_average:
                averages = at(row, columns.AVERAGED, real)
                averages[i] = towards((share,), (averages[i], decode_weight(stored)))[0]

    @numba.njit(error_model="numpy")
    def update_tensor(row: Any, c: Any, factor: Any, share: Any, update_number: int) -> None:
        """Update each run of elements that are also neighbours in the whole tensor."""
        seed = np.int64(mixed(np.uint32(row[columns.KEY] + update_number))) + row[columns.OFFSET] + row[columns.START]
        span = row[columns.SPAN] if row[columns.GAP] else row[columns.START] + row[SIZE]
        start = 0
        while start < row[SIZE]:
            run = (row[columns.START] + start) // span
            stop = min(row[SIZE], (run + 1) * span - row[columns.START])
            update_elements(row, start, stop, seed + run * row[columns.GAP], c, factor, share)
            start = stop

    # A tensor is updated right after its norms are taken, while it is still in the cache.
    @numba.njit(nogil=True, error_model="numpy")
    def kernel(table: Any, coefficients: Any, factors: Any, share: float, update_number: int, only_norms: Any) -> None:
        narrow = coefficients.astype(real)
        for index in range(len(table)):
            # As a tuple, the row cannot be what a store changes, so the loops keep it in registers.
            row = to_fixed_tuple(table[index], COLUMNS)
            factor = real(factors[row[columns.CLIP_SET] - 1] if row[columns.CLIP_SET] and len(factors) else 1)
            if adapts:  # noqa: SIM102  Only a test of its own is dropped.
                if row[columns.ADAPTS]:
                    found = norms(row, to_fixed_tuple(narrow[index], width), factor)
                    if len(only_norms):
                        only_norms[index, 0], only_norms[index, 1] = found
                        continue
                    narrow[index, 0] = trust(to_fixed_tuple(coefficients[index], width), found)[0]
            update_tensor(row, to_fixed_tuple(narrow[index], width), factor, real(share), update_number)

    return kernel
