"""`paddle-lr find`."""

import json
import re
import sys

import pytest

from ..support import ROOT, run
from .running import OURS, SCRIPTS, started, trained
from .test_stand_ins import FILES, OCR

pytestmark = pytest.mark.slow
FIND = ("-m", "paddle_lr", "find")


def suggested_option(log):
    return re.search(r"-o (OPTIMIZER.learning_rate=\S+)", log)[1]


@pytest.mark.parametrize("suite", FILES)
def test_the_suggestion_trains_and_nothing_is_saved(tmp_path, monkeypatch, suite):
    monkeypatch.setenv("BATCH_SIZE", "4")
    found = trained(tmp_path, suite, FILES[suite], prefix=FIND)
    assert len(found.moves) > 16 and "rate  1e-07" in found.log
    assert {path.name for path in tmp_path.iterdir()} == {"config.yml", "weights0.json"}
    option = suggested_option(found.log)
    assert 0.005 < float(option.partition("=")[2]) < 0.2
    last = trained(tmp_path, suite, FILES[suite], prefix=(*OURS, "-o", option)).weights[-1]
    assert abs(last - [3, -2]).sum() < 3  # It starts at a distance of 5.


def test_accumulate_and_scale_lr_are_taken_into_account(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    config = {**OCR, "Train": {"loader": {"batch_size_per_card": 1}}}
    monkeypatch.setenv("BATCH_SIZE", "4")
    plain = suggested_option(trained(tmp_path, "ocr", config, prefix=FIND).log)
    monkeypatch.setenv("BATCH_SIZE", "1")
    config["OPTIMIZER"] = {"accumulate": 4, "scale_lr": {"reference_batch_size": 40}}
    scaled = suggested_option(trained(tmp_path, "ocr", config, prefix=(*FIND, "--output", "loss.svg")).log)
    assert float(scaled.partition("=")[2]) == pytest.approx(10 * float(plain.partition("=")[2]))
    assert "Suggestion" in (tmp_path / "loss.svg").read_text()


def test_a_group_with_a_rate_of_its_own_keeps_its_proportion(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCH_SIZE", "4")
    config = {**OCR, "OPTIMIZER": {"groups": {"head": {"params": "head.*", "learning_rate": 0.002}}}}
    default, head = map(float, re.findall(r"-o \S+=(\S+)", trained(tmp_path, "ocr", config, prefix=FIND).log))
    assert head == pytest.approx(default / 10)


def test_a_loss_that_is_never_finite_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("NAN_FROM_BATCH", "1")
    (tmp_path / "config.yml").write_text(json.dumps(OCR))
    result = started(tmp_path, *FIND, SCRIPTS / "train_ocr.py", "config.yml", 0)
    assert result.returncode == 1 and "no finite loss" in result.stdout and "Traceback" not in result.stdout


def test_a_wrong_output_is_refused_before_the_script_starts(tmp_path):
    result = started(tmp_path, *FIND, "--output", "loss.doc", SCRIPTS / "train_ocr.py")
    assert result.returncode == 2 and ".png or .svg" in result.stdout


def test_the_loss_is_seen_without_its_scale():
    script = (
        "from tests.devices import enabled_scaler, paddle;"
        "from paddle_lr.paddle_internals.backward import on_backward;"
        "on_backward(lambda loss: print('loss', loss.item())); x = paddle.to_tensor(3.0, stop_gradient=False);"
        "enabled_scaler(init_loss_scaling=8.0).scale(x * 2).backward(); print('gradient', x.grad.item())"
    )
    assert "loss 6.0\ngradient 16.0" in run(sys.executable, "-c", script, cwd=ROOT)
