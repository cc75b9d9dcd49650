"""The order of imports that CONTRIBUTING.md gives."""

import ast
import importlib.util
import re
import sys

import pytest

from .support import ROOT, run

PACKAGE = ROOT / "paddle_lr"
_TABLE = re.findall(r"(?m)^\| ((?:`\w+/`,? )+)\|", (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8"))
ROWS = {name: row for row, cell in enumerate(_TABLE) for name in re.findall(r"\w+", cell)}
MODULES = sorted(PACKAGE.glob("*/**/*.py"))
WITHOUT_PADDLE = [
    *(f"{path.parent.name}.{path.stem}" for path in MODULES if path.parent.name in ("config", "suites")),
    *(f"schedules.{name}" for name in ("curves", "user_curves", "phases", "plateau", "analysis", "lint", "plots")),
    "optim.kernels.cpu",
    "cli.main",
]


def imports_of(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_row_and_no_module_is_loose():
    assert {path.relative_to(PACKAGE).parts[0] for path in MODULES} == ROWS.keys()
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("package", ROWS)
def test_a_package_imports_only_from_the_rows_above(package):
    for path in (PACKAGE / package).rglob("*.py"):
        for top, other, *rest in (name.split(".") for name in imports_of(path) if "." in name):
            if top == "paddle_lr" and other != package:
                assert ROWS[other] < ROWS[package], f"{path} imports {other}"
                assert not any(name.startswith("_") for name in rest), f"{path} imports {'.'.join(rest)}"


def test_the_upper_rows_import_without_paddle_and_leave_pyyaml_alone():
    code = (
        "import importlib, sys, yaml;"
        "known = lambda: [dict(dumper.yaml_representers) for dumper in (yaml.Dumper, yaml.SafeDumper)];"
        "before = known(); [importlib.import_module('paddle_lr.' + name) for name in sys.argv[1:]];"
        "print('paddle' in sys.modules, known() == before)"
    )
    assert run(sys.executable, "-c", code, *WITHOUT_PADDLE).split() == ["False", "True"]
