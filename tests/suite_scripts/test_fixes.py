"""Under a script, a finding ends with the options that fix it."""

import json
import logging

import pytest

from paddle_lr import load_config
from paddle_lr.cli.main import _override
from paddle_lr.config.timeline import Timeline
from paddle_lr.integrations.suite_scripts.guard import Takeovers
from paddle_lr.integrations.suite_scripts.script_config import with_overrides
from paddle_lr.integrations.suite_scripts.takeover import Host, Takeover

from .running import OURS, RATES, SCRIPTS, SECTION, about, options_in, started, trained
from .test_stand_ins import OCR

COSINE = {"name": "CosineDecay", "max_epochs": 300}
WARMUP = {"name": "LinearWarmup", "steps": 300}
SHORT_WARMUP = {"name": "LinearWarmup", "steps": 2}


def detection(*schedulers, **keys):
    return {"epoch": 6, "LearningRate": {"base_lr": 0.1, "schedulers": list(schedulers)}, **keys}


def clas(**lr):
    return {"Global": {"epochs": 6}, "Optimizer": {"name": "SGD", "lr": {"learning_rate": 0.1, **lr}}}


def ocr(**lr):
    return {"Global": {"epoch_num": 6}, "Optimizer": {"name": "Adam", "lr": {"learning_rate": 0.1, **lr}}}


def seg(**lr):
    return {"iters": 60, "optimizer": {"type": "SGD"}, "lr_scheduler": {"learning_rate": 0.1, **lr}}


def ours(rate=0.1, **keys):
    return {**ocr(), "OPTIMIZER": {"name": "SGD", "learning_rate": rate, **keys}}


def log_of(config, caplog, options=()):
    caplog.clear()
    run = Timeline.given(max_steps=60) if "iters" in config else Timeline.given(10, 6)
    overridden = with_overrides(config, list(map(_override, options[1::2])))
    Takeover(Takeovers(), overridden, Host(run, 2, logging.getLogger("suite"), None))
    return caplog.text


@pytest.mark.parametrize(
    ("config", "code", "expected"),
    [
        (detection(COSINE, WARMUP), "long-warmup", ["1.steps=6", "0.max_epochs=6"]),
        (detection(COSINE, WARMUP, OPTIMIZER={"accumulate": 5}), "long-warmup", ["1.steps=6", "0.max_epochs=6"]),
        (detection(COSINE, SHORT_WARMUP), "unfinished-decay", ["0.max_epochs=6"]),
        (detection({**COSINE, "max_epochs": 3, "use_warmup": False}), "rising-rate", ["0.max_epochs=6"]),
        (detection({"name": "PiecewiseDecay"}, SHORT_WARMUP), "late-boundary", ["0.milestones=[4,5]"]),
        (clas(name="Cosine", warmup_epoch=20), "long-warmup", ["warmup_epoch=1"]),
        (clas(name="Step", step_size=30, gamma=0.1), "late-boundary", ["step_size=2"]),
        (ocr(name="Cosine", warmup_epoch=5), "unfinished-decay", ["warmup_epoch=1"]),
        (ocr(name="Cosine", colour="red"), "ignored-key", ["~Optimizer.lr.colour"]),
        (seg(type="PolynomialDecay", power=1, end_lr=0, warmup_iters=1500, warmup_start_lr=0), "long-warmup", ["=6"]),
        (seg(type="MultiStepDecay", milestones=[1000]), "late-boundary", ["milestones=[40]"]),
        (ours({"name": "ConstScheduleWithWarmup", "learning_rate": 1, "warmup": 99}), "long-warmup", ["warmup=10%"]),
        (ours(groups={"a": {"params": "*", "frozen": "9 epochs"}}), "zero-rate", ["a.frozen=10%"]),
        (ocr(name="TwoStepCosine"), "unfinished-decay", ["learning_rate: 0.1, warmup: 10%}"]),
    ],
)
def test_the_offered_options_leave_no_finding(caplog, config, code, expected):
    options = options_in(log_of(config, caplog), code)
    assert len(options) == 2 * len(expected) and all(map(str.endswith, options[1::2], expected)), options
    assert log_of(config, caplog, options) == ""


def test_a_name_that_a_shell_would_obey_gets_no_option(caplog):
    log = log_of(ours(groups={"$(reboot)": {"params": "*", "frozen": "9 epochs"}}), caplog)
    assert "[zero-rate]" in log and " -o " not in log


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """Write a file among a suite's configs, and make it the script's argument."""

    def write(package, name, config, comment=""):
        (tmp_path / package).mkdir(exist_ok=True)
        path = tmp_path / "configs" / name
        path.parent.mkdir(parents=True)
        path.write_text(f"{comment}\n{json.dumps(config)}")
        monkeypatch.setattr("sys.argv", ["train.py", "-c", str(path)])
        return path

    return write


FITTING = detection({**COSINE, "max_epochs": 6}, SHORT_WARMUP, TrainReader={"batch_size": 2})
OCR_OF_TWO = {**ocr(), "Train": {"loader": {"batch_size_per_card": 2}}}


@pytest.mark.parametrize(
    ("package", "name", "config", "comment", "rate"),
    [
        ("ppdet", "yolov3/a.yml", FITTING, "", "0.013"),
        ("ppdet", "picodet/a.yml", FITTING, "", "0.025"),
        ("ppdet", "mot/a.yml", FITTING, "# total 32 for 16 GPUs", "0.0063"),
        ("paddleseg", "unet/a.yml", {**seg(type="StepDecay", step_size=9), "batch_size": 2}, "", "0.025"),
        ("ppocr", "rec/a.yml", OCR_OF_TWO, "", "0.035"),
    ],
)
def test_a_shipped_config_on_a_small_batch_gets_a_lower_rate(caplog, shipped, package, name, config, comment, rate):
    shipped(package, name, config, comment)
    options = options_in(log_of(config, caplog), "small-batch")
    assert options == ["-o", f"OPTIMIZER.learning_rate={rate}"]
    assert log_of(config, caplog, options) == "" == log_of(config, caplog, ["-o", "OPTIMIZER.accumulate=5"])


@pytest.mark.parametrize(
    ("package", "name", "comment"),
    [("ppdet", "mot/a.yml", ""), ("ppdet", "x/a.yml", "# 2 GPUs"), ("mine", "x/a.yml", "")],
)
def test_nothing_is_said_if_the_cards_are_few_or_unknown(caplog, shipped, package, name, comment):
    shipped(package, name, FITTING, comment)
    assert log_of(FITTING, caplog) == ""


def test_a_file_that_includes_a_shipped_one_is_compared_with_that(caplog, shipped, write, monkeypatch):
    shipped("ppdet", "picodet/a.yml", {**FITTING, "TrainReader": {"batch_size": 64}})
    write("use_gpu: true", "configs/runtime.yml")
    write("_BASE_: [configs/runtime.yml, configs/picodet/a.yml]", "first.yml")
    path = write("_BASE_: [first.yml]\nTrainReader: {batch_size: 2}")
    monkeypatch.setattr("sys.argv", ["train.py", f"--config={path}"])
    assert "a global batch of 256 (4 x 64), and this run has 2" in log_of(load_config(path), caplog)


@pytest.mark.slow
def test_options_before_the_script_change_one_thing(tmp_path):
    config = {**OCR, "Optimizer": {"name": "Momentum", "momentum": 0.5, "lr": {"name": "Linear", "learning_rate": 1}}}
    options = ["-o", "Optimizer.momentum=0", "OPTIMIZER.learning_rate=0.016", "-o", "OPTIMIZER.fused=true"]
    options += ["-o", f"OPTIMIZER.groups={json.dumps(SECTION['groups'])}"]
    result = trained(tmp_path, "ocr", config, prefix=(*OURS, *options))
    assert result.moves == about(RATES)
    assert "0.048          0.048" in result.log  # The first rate, and the peak.


@pytest.mark.slow
def test_a_key_that_only_the_script_reads_is_refused(tmp_path):
    result = started(tmp_path, *OURS, "-o", "Global.epoch_num=1", SCRIPTS / "train_ocr.py", "config.yml", 0)
    assert result.returncode == 1 and "write it after the script" in result.stdout


@pytest.mark.parametrize("architecture", ["YOLOv5", "YOLOv6"])
def test_a_loss_that_grows_with_the_cards_needs_no_lower_rate(caplog, shipped, architecture):
    config = {**FITTING, "architecture": architecture, "OptimizerBuilder": {"optimizer": {"type": "Momentum"}}}
    shipped("ppdet", "yolo/a.yml", config)
    assert log_of(config, caplog) == ""


@pytest.mark.parametrize("config", [{**ours(), "epochs": 3}, ocr(name="Cosine", warmup_epochs=1)])
def test_no_option_is_offered_that_we_would_refuse_or_that_hides_a_typo(caplog, config):
    assert "paddle_lr:" in log_of(config, caplog) and " -o " not in caplog.text


@pytest.mark.slow
def test_our_option_in_the_scripts_place_gets_a_hint(tmp_path, write):
    script = write("import sys; assert False, f'Can not update {sys.argv[2]}'", "train.py")
    result = started(tmp_path, *OURS, script, "--opts", "OPTIMIZER.fused=true")
    assert result.returncode == 1 and "before the script" in result.stdout and "Traceback" not in result.stdout
