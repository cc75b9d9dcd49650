"""The CUDA source of each kernel: the files beside this one, and the formulas as C functions."""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from typing import Any

from .arguments import DRAW_FACTORS, Layout
from .formula import AVERAGE, MOST_STATES, Formula, Program

THREADS = 256
CHUNK = 4096
OPTIONS = ("--std=c++14",)
_EXPRESSIONS = {
    "constant": "(T){0!r}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "less_equal": "{0} <= {1}",
    "where": "{0} ? {1} : {2}",
    "sqrt": "sqrt({0})",
    "sign": "0 < {0} ? (T)1 : {0} < 0 ? (T)-1 : {0}",
    "maximum": "{0} < {1} ? {1} : {0}",
}


def norm_source(dtype: str) -> str:
    return _shared(Layout(dtype, dtype)) + _file("norm.cu")


def step_source(formula: Formula, layout: Layout) -> str:
    macros = {
        "WIDTH": formula.width,
        "STATES": len(formula.states),
        "ADAPTS": int(bool(formula.trust)),
        "IS_COMPACT": int(layout.is_compact),
        "COMPACT_STATES": sum(1 << i for i, dtype in enumerate(layout.state_dtypes(formula)) if dtype == "bfloat16"),
        "DRAW_FACTORS": ", ".join(f"{factor}u" for factor in DRAW_FACTORS),
    }
    programs = {**formula.programs, "towards": AVERAGE.programs["update"]}
    functions = "".join(_function(name, program) for name, program in programs.items())
    return _shared(layout, **macros) + functions + _file("step.cu")


def _shared(layout: Layout, **macros: Any) -> str:
    macros |= {"Real": layout.real, "Parameter": layout.parameter, "Gradient": layout.gradient}
    macros |= {"HAS_MASTER": int(layout.has_master), "HAS_AVERAGE": int(layout.has_average)}
    macros |= {"Output": layout.output or layout.real, "HAS_OUTPUT": int(bool(layout.output))}
    macros |= {"THREADS": THREADS, "CHUNK": CHUNK, "MOST_STATES": MOST_STATES}
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + _file("chunks.cu")


def _file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _function(name: str, program: Program) -> str:
    lines: list[str] = []

    def writer(expression: str) -> Callable[..., str]:
        def write(*operands: Any) -> str:
            lines.append(f"const auto v{len(lines)} = {expression.format(*operands)};")
            return f"v{len(lines) - 1}"

        return write

    writers = {op: writer(expression) for op, expression in _EXPRESSIONS.items()}
    outputs = program.run(writers, [f"x[{index}]" for index in range(program.inputs)])
    lines += [f"y[{index}] = {output};" for index, output in enumerate(outputs)]
    body = "".join(f"  {line}\n" for line in lines)
    return f"template <typename T> __device__ inline void {name}(const T* x, T* y) {{\n{body}}}\n"
