"""`paddle-lr doctor`."""

import os
import sys

import pytest

from paddle_lr.doctor import checks
from paddle_lr.doctor.training import Case, in_plain_loop
from paddle_lr.optim.engine import backends
from paddle_lr.optim.kernels import cpu
from paddle_lr.optim.kernels.arguments import SIZE

from ..devices import SECOND
from ..support import ROOT, launch_two_ranks

pytestmark = pytest.mark.slow


def lines_of(output, verdict):
    return [line[8:] for line in output.splitlines() if line.startswith(verdict)]


@pytest.fixture
def few_checks(monkeypatch):
    monkeypatch.setattr(checks, "_FUSED", ("Lion",))
    monkeypatch.setattr(checks, "_OTHERS", ())


def test_it_passes(command, device):
    code, out, _ = command("doctor")
    assert code == 0 and f"on {device}" in out and not lines_of(out, "FAILED"), out
    assert {"Muon", "AdamW, a save and an exact resume"} < {*lines_of(out, "ok")}
    assert ("AdamW, a GradScaler and an overflow" in lines_of(out, "ok")) == (device != "cpu")
    assert ("of Paddle's time" in out) == (device != SECOND)
    assert os.listdir() == []


def test_it_fails_on_a_kernel_that_is_wrong_only_for_large_tensors(command, few_checks, monkeypatch):
    def step_without_the_tail(launch, shared):
        table = launch.table.copy()
        table[table[:, SIZE] > 10_000, SIZE] -= 500
        step(launch._replace(table=table), shared)

    step = cpu.step
    monkeypatch.setattr(cpu, "step", step_without_the_tail)
    code, out, _ = command("doctor")
    failure = lines_of(out, "FAILED")[0]
    assert code == 1 and "Lion" in lines_of(out, "ok")
    assert failure.startswith("Lion, fused: the weights differ") and "Paddle " in failure


@pytest.mark.parametrize(
    ("name", "dtype", "wrong"),
    [
        *((name, "float32", {"weight_decay": 0}) for name in (*checks._FUSED, *checks._OTHERS)),
        *((name, "float32", {"grad_clip": None}) for name in (*checks._FUSED, *checks._OTHERS)),
        *((name, "float32", {"beta2": 0.5}) for name in ("Adam", "AdamW", "Lamb", "Lion", "ScheduleFreeAdamW")),
        *((name, "float32", {"momentum": 0.5}) for name in ("Momentum", "LARS", "Muon")),
        *(("AdamW", dtype, {"beta1": 0.5}) for dtype in ("float16", "bfloat16")),
        *(("AdamW", dtype, {"weight_decay": 0}) for dtype in ("float16", "bfloat16")),
    ],
)
def test_each_part_of_a_rule_shows_in_the_weights(name, dtype, wrong):
    right = checks._case(name)
    with pytest.raises(checks.WrongResult):
        checks._compare(Case(right.keys | wrong, dtype), in_plain_loop(right))


def test_it_names_the_missing_extra(command, few_checks, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "paddle_lr.optim.kernels.cpu", raising=False)
    monkeypatch.setattr(backends, "_kernels", backends._kernels.__wrapped__)
    code, out, _ = command("doctor")
    assert code == 0 and 'pip install ".[fused]"' in lines_of(out, "skipped")[0]


@pytest.mark.once
def test_under_the_launcher_it_checks_the_ranks(tmp_path):
    output = launch_two_ranks(tmp_path, ROOT / "paddle_lr/__main__.py", "doctor")
    assert "2 ranks on cpu" in output and "0 failed, and 0 skipped" in output


BAD_CARD = """
import paddle
from paddle_lr.cli.main import main
from paddle_lr.doctor import checks

checks._FUSED, checks._OTHERS = ("SGD",), ()
if paddle.distributed.get_rank() == 1:
    checks.in_run = lambda *_: 1 / 0
raise SystemExit(main(["doctor"]))
"""


@pytest.mark.once
def test_a_rank_that_fails_alone_says_why(tmp_path, write):
    with pytest.raises(AssertionError, match="FAILED  SGD, on rank 1: ZeroDivisionError"):
        launch_two_ranks(tmp_path, write(BAD_CARD, "doctor.py"))
