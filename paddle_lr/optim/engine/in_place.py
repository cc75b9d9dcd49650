"""A formula's program as Paddle ops. Each reuses a tensor that nothing needs any more, and none waits for the device.

Plain arithmetic on tensors makes a temporary for every op, and takes many times as long.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import cache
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
    """It may overwrite its first operand if `is_in_place`. Nothing needs the values of `last_uses` afterwards."""

    position: int
    step: Step
    is_in_place: bool
    last_uses: tuple[int, ...]


class Bound:
    """A program with its coefficients: floats, or tensors that broadcast. What depends on those alone is found once.

    A call with `may_overwrite` may leave each result in the weight or the state that it replaces.
    """

    def __init__(self, program: Program, coefficients: Sequence[Any], *, may_overwrite: bool = False) -> None:
        of_coefficients, self._ops = _planned(program, len(coefficients), may_overwrite)
        self._program, self._first, self._filled = program, len(coefficients), dict[float, paddle.Tensor]()
        self._known = dict(enumerate(coefficients))
        for position, (op, operands, value), _, _ in of_coefficients:
            self._known[position] = _applied(op, [self._known[own] for own in operands]) if operands else value

    def split(self) -> Iterator[Bound]:
        """For coefficients that are vectors: the program with their first elements, then their second, and so on."""
        used = {own for op in self._ops for own in op.step.operands if _is_tensor(self._known.get(own))}
        one = copy.copy(self)
        for elements in zip(*[self._known[own].unbind() for own in used]):
            one._known = self._known | dict(zip(used, elements))
            yield one

    def __call__(self, *tensors: paddle.Tensor) -> list[paddle.Tensor]:
        found = self._known | dict(enumerate(tensors, self._first))
        for position, (op, operands, _), is_in_place, last_uses in self._ops:
            given = [found[own] for own in operands]
            is_multiple = op == "subtract_multiple"
            found[position] = (
                self._less_multiple(is_in_place, *given) if is_multiple else _applied(op, given, is_in_place)
            )
            for own in last_uses:
                del found[own]
        return [found[own] for own in self._program.outputs]

    def _less_multiple(self, is_in_place: bool, tensor: Any, other: Any, factor: Any) -> paddle.Tensor:
        is_number = not _is_tensor(factor)
        if not is_in_place or not (is_number or factor.ndim == 0):
            product = ops.scaled(other, factor, False) if is_number else ops.times_rows(other, factor)
            return ops.elementwise("subtract", is_in_place)(tensor, product)
        if not is_number:
            ops.subtract_multiple(tensor, factor, other)
        elif factor:
            if factor not in self._filled:
                self._filled[factor] = ops.filled(tensor, factor, shape=[])
            ops.subtract_multiple(tensor, self._filled[factor], other)
        return tensor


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
    tensors = [own for own in operands[op == "where" :] if _is_tensor(own)]
    if not tensors:
        return _ON_HOST[op](*operands)
    if op == "multiply" and len(tensors) == 1:
        return ops.scaled(tensors[0], operands[first is tensors[0]], is_in_place)
    shape: Any = None if op == "where" else []
    given = [own if _is_tensor(own) else ops.filled(tensors[0], own, shape=shape) for own in operands]
    return ops.elementwise(op, is_in_place)(*given)


@cache
def _planned(program: Program, width: int, may_overwrite: bool) -> tuple[list[_Op], list[_Op]]:
    """The ops on coefficients alone, and those on tensors."""
    steps, is_coefficient = _with_multiples(program, width)
    last_user = dict.fromkeys(program.outputs, math.inf)
    for position in reversed(steps):
        for operand in steps[position].operands if position in last_user else ():
            last_user.setdefault(operand, position)
    # An input's memory may hold only the steps that lead to its own new value.
    replaced = [width, *range(width + 2, program.inputs)] if may_overwrite else []
    heirs = {own: _first_operands(output, steps) for own, output in zip(replaced, program.outputs)}
    memory_of = {own: own for own in range(program.inputs)}
    planned: tuple[list[_Op], list[_Op]] = [], []
    for position in filter(last_user.__contains__, steps):
        operands = steps[position].operands
        dying = tuple({own: 0 for own in operands if last_user[own] == position and not is_coefficient[own]})
        is_free = bool(dying) and dying[0] == operands[0] and operands.count(dying[0]) == 1
        home = memory_of.get(operands[0]) if is_free else None
        is_in_place = is_free and (home is None or position in heirs.get(home, ()))
        if is_in_place and home is not None:
            memory_of[position] = home
        planned[not is_coefficient[position]].append(_Op(position, steps[position], is_in_place, dying))
    return planned


def _with_multiples(program: Program, width: int) -> tuple[dict[int, Step], dict[int, bool]]:
    """`x - c * y` becomes one step, and so does `x + c * y`, after one for `-c`. In `c * y` the tensor comes first."""
    is_coefficient = {position: position < width for position in range(program.inputs)}
    steps: dict[int, Step] = {}
    multiples = set()
    for position, (op, operands, value) in enumerate(program.steps, program.inputs):
        kinds = [is_coefficient[own] for own in operands]
        if op == "multiply" and sum(kinds) == 1:
            operands = operands[::-1] if kinds[0] else operands
            multiples.add(position)
        elif op in ("add", "subtract") and not kinds[0] and operands[1] in multiples:
            other, factor = steps[operands[1]].operands
            if op == "add":
                steps[-position], is_coefficient[-position], factor = Step("negate", (factor,)), True, -position
            op, operands = "subtract_multiple", (operands[0], other, factor)
        steps[position], is_coefficient[position] = Step(op, operands, value), all(kinds)
    return steps, is_coefficient


def _first_operands(position: int, steps: dict[int, Step]) -> set[int]:
    operands = steps[position].operands if position in steps else ()
    return {position, *(_first_operands(operands[0], steps) if operands else ())}
