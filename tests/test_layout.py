"""Which modules import without Paddle. `make lint` checks the order of the packages."""

import sys

from .support import ROOT, run

PACKAGE = ROOT / "paddle_lr"
MODULES = sorted(PACKAGE.glob("*/**/*.py"))
WITHOUT_PADDLE = [
    *(f"{path.parent.name}.{path.stem}" for path in MODULES if path.parent.name in ("config", "suites")),
    *(f"schedules.{name}" for name in ("curves", "user_curves", "phases", "plateau", "analysis", "lint", "plots")),
    "optim.kernels.cpu",
    "cli.main",
]


def test_the_upper_rows_import_without_paddle_and_leave_pyyaml_alone():
    code = (
        "import importlib, sys, yaml;"
        "known = lambda: [dict(dumper.yaml_representers) for dumper in (yaml.Dumper, yaml.SafeDumper)];"
        "before = known(); [importlib.import_module('paddle_lr.' + name) for name in sys.argv[1:]];"
        "print('paddle' in sys.modules, known() == before)"
    )
    assert run(sys.executable, "-c", code, *WITHOUT_PADDLE).split() == ["False", "True"]
