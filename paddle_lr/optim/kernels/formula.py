"""A rule's arithmetic. It is written once, in Python, and recorded as programs for Paddle, Numba and CUDA."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

MOST_STATES = 3


class Step(NamedTuple):
    """`operands` are positions among the inputs and the earlier steps. Only the op `constant` has a `value`."""

    op: str
    operands: tuple[int, ...]
    value: float = 0.0


class Program(NamedTuple):
    inputs: int
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    def reads(self, position: int) -> bool:
        return any(position in step.operands for step in self.steps)

    def run(self, operations: Mapping[str, Callable[..., Any]], inputs: Sequence[Any]) -> list[Any]:
        """Surplus inputs are left out, so a kernel may always pass `MOST_STATES` states."""
        found = list(inputs[: self.inputs])
        for op, operands, value in self.steps:
            arguments = [found[index] for index in operands] if operands else [value]
            found.append(operations[op](*arguments))
        return [found[index] for index in self.outputs]


def _recording(op: str, is_reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *others: Value | float) -> Value:
        operands = [other if isinstance(other, Value) else self._after(Step("constant", (), other)) for other in others]
        operands = [*operands, self] if is_reflected else [self, *operands]
        return self._after(Step(op, tuple(operand.position for operand in operands)))

    return method


class Value:
    """This stands for a tensor's element or a coefficient while a formula is recorded. It has all the ops there are."""

    def __init__(self, record: list[Any], step: Step | None = None) -> None:
        self._record = record
        self.position = len(record)
        record.append(step)

    def _after(self, step: Step) -> Value:
        return Value(self._record, step)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch; write (a <= b).where(x, y)")

    __add__ = _recording("add")
    __radd__ = _recording("add", is_reflected=True)
    __sub__ = _recording("subtract")
    __rsub__ = _recording("subtract", is_reflected=True)
    __mul__ = _recording("multiply")
    __rmul__ = _recording("multiply", is_reflected=True)
    __truediv__ = _recording("divide")
    __rtruediv__ = _recording("divide", is_reflected=True)
    __le__ = _recording("less_equal")
    where = _recording("where")
    sqrt = _recording("sqrt")
    sign = _recording("sign")
    maximum = _recording("maximum")


@dataclass(frozen=True, eq=False)
class Formula:
    """Each function takes `c` first: the `coefficients`, a named tuple of numbers whose first field is `rate`.

    Attributes:
        states: The names of the tensors that are kept for each weight.
        update: From `c`, a weight, its gradient and its states, to the new weight and the new states.
        measure: From the same, to a value whose norm over the tensor `trust` needs.
        trust: From `c`, the weight's norm and that norm, to the `rate` that `update` gets. It applies to the tensors
            whose coefficient `adapts` is not 0.
        copies: The states that start as a copy of the weight. The others start at 0.
    """

    coefficients: Any
    states: tuple[str, ...]
    update: Callable[..., tuple[Value, ...]]
    measure: Callable[..., Value] | None = None
    trust: Callable[..., Value] | None = None
    copies: tuple[str, ...] = ()

    def __deepcopy__(self, _: Any) -> Formula:
        return self  # Kernels are compiled for each object.

    @property
    def width(self) -> int:
        return len(self.coefficients._fields)

    @cached_property
    def programs(self) -> Mapping[str, Program]:
        functions = {"update": self.update, "measure": self.measure, "trust": self.trust}
        return {
            name: self._recorded(function, 2 if name == "trust" else 2 + len(self.states))
            for name, function in functions.items()
            if function
        }

    def _recorded(self, function: Callable[..., Any], operands: int) -> Program:
        record: list[Any] = []
        inputs = [Value(record) for _ in range(self.width + operands)]
        result = function(self.coefficients(*inputs[: self.width]), *inputs[self.width :])
        outputs = result if isinstance(result, tuple) else (result,)
        return Program(len(inputs), tuple(record[len(inputs) :]), tuple(output.position for output in outputs))


class Share(NamedTuple):
    rate: Any


def _towards(c: Share, average: Value, weight: Value) -> tuple[Value]:
    # In float32, `decay` and `1 - decay` would not add up to 1, and the average would settle beside the weight.
    return (average + c.rate * (weight - average),)


# A moving average is a rule whose gradient is the weight. The kernels can also run it within another rule's pass.
AVERAGE = Formula(Share, (), _towards)
