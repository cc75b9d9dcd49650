"""A formula's program as Paddle ops. Each reuses a tensor that nothing needs any more, and none waits for the device.

Plain arithmetic on tensors makes a temporary for every op, and takes many times as long.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import paddle

from ...paddle_internals import ops
from ..kernels.formula import Program, Step

_ON_HOST: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less_equal": operator.le,
    "sqrt": math.sqrt,
    "maximum": max,
}


class _Op(NamedTuple):
    """An op may overwrite its first operand if `is_in_place`. Nothing needs the values of `last_uses` afterwards."""

    position: int
    step: Step
    is_in_place: bool
    last_uses: tuple[int, ...]


# Where the result goes, the function, where its operands are, and which of them nothing needs afterwards.
_Call = tuple[int, Callable[..., Any], tuple[int, ...], tuple[int, ...]]


class Bound:
    """This binds a program to coefficients: floats, or tensors that broadcast. What needs only those is found once.

    A call with `may_overwrite` may leave each result in the weight or the state that it replaces.
    """

    def __init__(self, program: Program, coefficients: Sequence[Any], *, may_overwrite: bool = False) -> None:
        of_coefficients, self._ops = _planned(program, len(coefficients), may_overwrite)
        self._program = program
        self._inputs = slice(len(coefficients), program.inputs)
        self._calls: list[_Call] = []
        # A value's place is its position. Those of the negated factors are negative, and so count from the end.
        self._known: list[Any] = [*coefficients, *[None] * (2 * (program.inputs + len(program.steps)))]
        for position, (op, operands, value), _, _ in of_coefficients:
            self._known[position] = _applied(op, [self._known[operand] for operand in operands]) if operands else value

    def split(self) -> Iterator[Bound]:
        """Yield the program with the first elements of its vector coefficients, then the second, and so on."""
        known = self._known
        used = {operand for op in self._ops for operand in op.step.operands if _is_tensor(known[operand])}
        one = copy.copy(self)
        one._known = list(known)  # noqa: SLF001  It is one of us.
        for elements in zip(*[known[position].unbind() for position in used]):
            for position, element in zip(used, elements):
                one._known[position] = element  # noqa: SLF001
            yield one

    def __call__(self, *tensors: Any) -> list[paddle.Tensor]:
        found = self._known.copy()
        found[self._inputs] = tensors
        calls = self._calls or self._first_calls(found)
        for position, function, operands, last_uses in calls:
            found[position] = function(*[found[operand] for operand in operands])
            for operand in last_uses:
                found[operand] = None
        return [found[output] for output in self._program.outputs]

    def _first_calls(self, found: list[Any]) -> Iterator[_Call]:
        """Choose each op's function once its operands are there. Later tensors have the same dtype and device."""
        for position, (op, operands, _), is_in_place, last_uses in self._ops:
            function = _function_for(op, [found[operand] for operand in operands], is_in_place)
            self._calls.append((position, function, operands, last_uses))
            yield self._calls[-1]


def _function_for(op: str, operands: list[Any], is_in_place: bool) -> Callable[..., Any]:
    """Return the op for operands like these, with as few decisions left in it as can be."""
    factor = operands[-1]
    if op == "multiply" and not _is_tensor(factor):
        return partial(ops.scaled, is_in_place=is_in_place)
    if op != "subtract_multiple":
        if all(map(_is_tensor, operands)):
            return ops.elementwise(op, is_in_place)
        return lambda *given: _applied(op, list(given), is_in_place)
    subtract = ops.elementwise("subtract", is_in_place)
    if _is_tensor(factor):
        if is_in_place and factor.ndim == 0:
            return ops.subtract_multiple
        return lambda tensor, other, factors: subtract(tensor, ops.times_rows(other, factors))
    if not is_in_place:
        return lambda tensor, other, _: subtract(tensor, ops.scaled(other, factor, False))
    if not factor:
        return lambda tensor, *_: tensor
    on_device = ops.filled(operands[0], factor, shape=[])
    return lambda tensor, other, _: ops.subtract_multiple(tensor, other, on_device)


def op_count(program: Program, width: int) -> int:
    """Return how many ops the program takes for each tensor."""
    return len(_planned(program, width, True)[1])


def on_numbers(program: Program, inputs: Sequence[float]) -> list[float]:
    operations: dict[str, Any] = {**_ON_HOST, "constant": np.float64, "where": np.where}
    with np.errstate(all="ignore"):  # A formula also computes the branch that it does not take.
        return list(map(float, program.run(operations, list(map(np.float64, inputs)))))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, paddle.Tensor)  # `paddle.is_tensor` takes eight times as long.


def _applied(op: str, operands: list[Any], is_in_place: bool = False) -> Any:
    first = operands[0]
    if op == "negate":
        return _applied("multiply", [first, -1.0])
    if op == "where" and not _is_tensor(first):
        return operands[1 if first else 2]
    values = operands[1:] if op == "where" else operands
    tensors = [value for value in values if _is_tensor(value)]
    if not tensors:
        return _ON_HOST[op](*operands)
    if op == "multiply" and len(tensors) == 1:
        factor = operands[1] if first is tensors[0] else first
        return ops.scaled(tensors[0], factor, is_in_place)
    shape: Any = None if op == "where" else []
    given = [value if _is_tensor(value) else ops.filled(tensors[0], value, shape=shape) for value in operands]
    return ops.elementwise(op, is_in_place)(*given)


@cache
def _planned(program: Program, width: int, may_overwrite: bool) -> tuple[list[_Op], list[_Op]]:
    """Return the ops on coefficients alone, and those on tensors."""
    steps, is_coefficient = _with_multiples(program, width)
    last_user = dict.fromkeys(program.outputs, math.inf)
    for position in reversed(steps):
        if position in last_user:
            for operand in steps[position].operands:
                last_user.setdefault(operand, position)
    # An input's memory may hold only the steps that lead to its own new value.
    replaced = [width, *range(width + 2, program.inputs)] if may_overwrite else []
    heirs = {source: _first_operands(output, steps) for source, output in zip(replaced, program.outputs)}
    memory_of = {position: position for position in range(program.inputs)}
    on_coefficients: list[_Op] = []
    on_tensors: list[_Op] = []
    for position in filter(last_user.__contains__, steps):
        operands = steps[position].operands
        distinct = dict.fromkeys(operands)
        dying = tuple(operand for operand in distinct if last_user[operand] == position and not is_coefficient[operand])
        is_free = bool(dying) and dying[0] == operands[0] and operands.count(dying[0]) == 1
        home = memory_of.get(operands[0]) if is_free else None
        is_in_place = is_free and (home is None or position in heirs.get(home, ()))
        if is_in_place and home is not None:
            memory_of[position] = home
        planned = on_coefficients if is_coefficient[position] else on_tensors
        planned.append(_Op(position, steps[position], is_in_place, dying))
    return on_coefficients, on_tensors


def _with_multiples(program: Program, width: int) -> tuple[dict[int, Step], dict[int, bool]]:
    """`x - c * y` becomes one step, and so does `x + c * y`, after one for `-c`. In `c * y` the tensor comes first."""
    is_coefficient = {position: position < width for position in range(program.inputs)}
    steps: dict[int, Step] = {}
    multiples = set()
    for position, (op, operands, value) in enumerate(program.steps, program.inputs):
        kinds = [is_coefficient[operand] for operand in operands]
        if op == "multiply" and sum(kinds) == 1:
            operands = operands[::-1] if kinds[0] else operands
            multiples.add(position)
        elif op in ("add", "subtract") and not kinds[0] and operands[1] in multiples:
            other, factor = steps[operands[1]].operands
            if op == "add":
                steps[-position] = Step("negate", (factor,))
                is_coefficient[-position] = True
                factor = -position
            op = "subtract_multiple"
            operands = (operands[0], other, factor)
        steps[position] = Step(op, operands, value)
        is_coefficient[position] = all(kinds)
    return steps, is_coefficient


def _first_operands(position: int, steps: dict[int, Step]) -> set[int]:
    operands = steps[position].operands if position in steps else ()
    if not operands:
        return {position}
    return {position, *_first_operands(operands[0], steps)}
