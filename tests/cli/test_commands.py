import csv
import io
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddle_lr import custom_lr, load_config, schedule_from_config
from paddle_lr.config.timeline import Timeline
from paddle_lr.suites.plans import plan_of

from ..suites.samples import WHOLE_FILES
from ..suites.test_schedules import SCHEDULES
from ..support import any_run_length, close, reference_cases, run

TEN = ("--iters-per-epoch", 10)
NAMES = ["=SUM(A1)", "\x1b[2J$\\x{$", "step"]
NAMED = json.dumps({"epochs": 1, "OPTIMIZER": {"learning_rate": 1, "groups": {n: {"params": "*"} for n in NAMES}}})
TWO = "Global: {epochs: 1}\nOptimizer: [{SGD: {lr: {learning_rate: 1}}}, {Adam: {lr: {learning_rate: 2}}}]"


def test_the_chart(command, write):
    write(WHOLE_FILES["PaddleDetection"])
    code, out, err = command("show", "config.yaml", *TEN)
    lines = out.splitlines()
    assert (code, err, max(map(len, lines))) == (0, "", 80)
    assert [line.split()[:5] for line in lines[-5:]] == [
        ["peak", "0.1", "at", "step", "10"],
        ["boundary", "0.1", "at", "step", "10"],
        ["boundary", "0.01", "at", "step", "60"],
        ["boundary", "0.001", "at", "step", "80"],
        ["last", "0.001", "at", "step", "99"],
    ]
    assert lines[2].startswith("      0.1 ┤") and lines[2].count("⠉") in range(32, 36)  # Half of the run is at the top.
    assert "\x1b" not in out


def test_a_quick_cycle_in_a_long_run_keeps_its_peak(command, write):
    write("OPTIMIZER: {learning_rate: {name: clr, lr: 0, max_lr: 2, decay_steps: 501}}")
    assert (
        "peak  2            at step 501"
        in command("show", "config.yaml", "--iters-per-epoch", 10**6, "--epochs", 10).out
    )


def test_rows(command, write):
    scheduler = schedule_from_config(write(WHOLE_FILES["ours"]), 10)
    header, *rows = csv.reader(io.StringIO(command("show", "config.yaml", "--format", "csv", *TEN).out))
    expected = [[step, step // 10, scheduler.lr_at(step), 10 * scheduler.lr_at(step)] for step in range(100)]
    assert (header, [list(map(float, row)) for row in rows]) == (["step", "epoch", "default", "head"], expected)
    objects = json.loads(command("show", "config.yaml", "--format", "json", *TEN).out)
    assert objects == [dict(zip(header, row)) for row in expected]


def test_a_list_of_optimizers(command, write):
    write(TWO)
    assert command("show", "config.yaml", *TEN).out.count("peak") == 2
    assert command("show", "config.yaml", "--format", "csv", *TEN).out.splitlines()[1] == "0,0,1.0,2.0"
    assert len(list(yaml.safe_load_all(command("convert", "config.yaml").out))) == 2
    assert yaml.safe_load(command("convert", "config.yaml", "--optimizer", 2).out)["OPTIMIZER"]["name"] == "Adam"


def test_a_mapping_merges_into_paddledetections(command, write):
    write(WHOLE_FILES["PaddleDetection"])
    whole, one = (
        command("convert", "config.yaml", "-o", f"LearningRate{override}")
        for override in ("={base_lr: 2}", ".base_lr=2")
    )
    assert whole == one and "2.0" in one.out


def test_overrides(command, write):
    write(WHOLE_FILES["PaddleDetection"])
    changes = ("-o", "epoch=1", "LearningRate.base_lr=2e-1", "-o", "LearningRate.schedulers.1.start_factor=0.25")
    rows = json.loads(command("show", *changes, "config.yaml", "--format", "json", "--iters-per-epoch", 20).out)
    assert (len(rows), rows[0]["default"]) == (20, 0.05)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("epochs=1", "did you mean 'epoch'"),
        ("LearningRate.base_lr=x", "<command line>:1: error: LearningRate.base_lr"),
        ("epoch.x=1", "has no keys"),
        ("LearningRate.schedulers.2.x=1", "below 2"),
    ],
)
def test_an_override_that_leads_nowhere_is_an_error(command, write, change, message):
    write(WHOLE_FILES["PaddleDetection"])
    code, _, err = command("show", "config.yaml", "-o", change, *TEN)
    assert code == 1 and message in err


@pytest.mark.parametrize(
    "words",
    [
        (),
        ("check", "gone.yaml"),
        ("check", "config.yaml", "--samples", 5, "--iters-per-epoch", 5),
        ("check", "config.yaml", "--epochs", "nan"),
        ("check", "config.yaml", "-o", "epochs"),
        ("show", "config.yaml"),
        ("show", ".", *TEN),
        ("show", "config.yaml", "--iters-per-epoch", 0),
        ("show", "config.yaml", "--optimizer", 2, *TEN),
        ("plot", "config.yaml", "--output", "a.gif", *TEN),
        ("list", "Cosinus"),
    ],
)
def test_usage_errors(command, write, words):
    write(WHOLE_FILES["ours"])
    code, out, err = command(*words)
    assert (code, out) == (2, "") and ": error: " in err


def test_names_stay_text(command, write):
    write(NAMED)
    header = command("show", "config.yaml", "--format", "csv", *TEN).out.splitlines()[0]
    assert header == "step,epoch,default,'=SUM(A1),\\x1b[2J$\\x{$,groups.step"
    chart, converted = command("show", "config.yaml", *TEN).out, command("convert", "config.yaml").out
    assert "\\x1b[2J" in chart and "\x1b" not in chart + converted
    assert list(yaml.safe_load(converted)["OPTIMIZER"]["groups"]) == NAMES


def test_plots(command, write, tmp_path):
    pytest.importorskip("matplotlib")
    write(NAMED, "named.yml")
    write(WHOLE_FILES["PaddleOCR"], "ocr.yml")
    for picture in ("a.svg", "a.PNG"):
        assert command("plot", "named.yml", "ocr.yml", "--output", picture, *TEN) == (0, "", "")
    texts = "\n".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert all(text in texts for text in ("ocr", "Epoch", "named: \\x1b[2J$\\x{$"))
    assert (tmp_path / "a.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("suite", WHOLE_FILES)
def test_convert_needs_no_epoch_length_and_keeps_the_optimizer(command, write, suite):
    original = load_config(write(WHOLE_FILES[suite]))
    converted = load_config(write(command("convert", "config.yaml").out))
    translated = plan_of(original, Timeline(7)).section.written
    assert converted["OPTIMIZER"] | {"learning_rate": None} == translated | {"learning_rate": None}
    assert converted["max_steps" if suite == "PaddleSeg" else "epochs"]


@pytest.mark.parametrize(("config", "expected"), SCHEDULES)
@any_run_length
def test_convert_keeps_the_rates(command, write, config, expected):
    write(json.dumps(config))
    scheduler = schedule_from_config(write(command("convert", "config.yaml", *TEN).out), 10)
    assert [scheduler.lr_at(step) for step in expected] == close(list(expected.values()))


@pytest.mark.filterwarnings("ignore::paddle_lr.config.errors.ConfigWarning")
@pytest.mark.parametrize(
    "case", [case for s in ("video", "clas", "ocr", "detection", "seg") for case in reference_cases(f"paddle{s}")]
)
def test_convert_keeps_the_reference_rates(command, write, case):
    write(json.dumps(case["config"]))
    code, out, _ = command("convert", "config.yaml", "--iters-per-epoch", case["num_iters"])
    assert code == bool(case.get("refused"))
    if not code:
        converted, original = (
            schedule_from_config(source, case["num_iters"]) for source in (write(out), case["config"])
        )
        assert all(converted.lr_at(step) == original.lr_at(step) for step, _ in case["lr"])


def test_list(command):
    everything, one = command("list").out, command("list", "stepdecay").out
    assert all(f"  {name}(" in everything for name in custom_lr.__all__)
    assert "StepDecay(learning_rate, step_size, gamma=0.1)" in one and "gamma ** floor(t / step_size)" in one


def _paths(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, child in children for found in [(*path, key), *_paths(child, (*path, key))]]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(WHOLE_FILES)), st.data())
def test_any_value_anywhere_gets_an_answer_of_ours(command, write, suite, data):
    path = data.draw(st.sampled_from(_paths(load_config(write(WHOLE_FILES[suite])))))
    value = data.draw(
        st.sampled_from(["", "0", "-1", "1e300", ".nan", "x", "[]", "[[]]", "{}", "{1: 2}", "true", "0.5"])
    )
    verb = data.draw(st.sampled_from(["check", "show", "convert"]))
    _, out, err = command(verb, "config.yaml", "-o", f"{'.'.join(map(str, path))}={value}", *TEN)
    assert "Error" not in out + err and "paddle-lr: error" not in out + err


def test_help_does_not_import_paddle():
    code = "import sys, runpy\ntry: runpy.run_module('paddle_lr', run_name='__main__')\nfinally: print(*sys.modules)"
    words = run(sys.executable, "-c", code, "--help").split()
    assert "convert" in words and not {"paddle", "numpy"}.intersection(words)


def test_a_closed_pipe_ends_it_quietly(write):
    words = ["-m", "paddle_lr", "show", write(WHOLE_FILES["ours"]), "--format", "csv", "--iters-per-epoch", "1000000"]
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"step,epoch,default,head\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@pytest.mark.parametrize(("no_color", "is_coloured"), [("", True), ("1", False)])
def test_colour_is_for_terminals_that_want_it(command, write, monkeypatch, no_color, is_coloured):
    write("a: 1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(os, "environ", {"NO_COLOR": no_color})
    assert ("\x1b[" in command("check", "config.yaml").out) == is_coloured


SETTINGS = """
max_steps: 4
OPTIMIZER:
  name: AdamW
  learning_rate: {name: WarmupLinear, learning_rate: 1}
  weight_decay: {phases: [{shape: linear, from: 0, to: 4}]}
  groups:
    head: {params: "head.*", beta1: {phases: [{shape: linear, from: 0.5, to: 0}]}}
"""


def test_scheduled_settings_are_shown_without_an_epoch_length(command, write):
    lines = command("show", path := write(SETTINGS), "--format", "csv").out.splitlines()
    assert (lines[0], lines[3]) == ("step,epoch,default,head,weight_decay,head.beta1", "2,0,0.5,0.5,2.0,0.25")
    assert command("show", path, "--format", "csv", "--max-steps", 8).out.splitlines()[3] == "2,0,0.75,0.75,1.0,0.375"
    assert {"weight_decay", "head.beta1"} <= set(command("show", path).out.splitlines())
    assert command("check", "--strict", path).code == 0
    assert command("convert", path, "--max-steps", 8).out.splitlines()[1] == "max_steps: 8"
    assert command("show", path, "--max-steps", 8, "--epochs", 2).code == 2
    assert "--iters-per-epoch" in command("show", path, "--epochs", 2).err


def test_each_scheduled_setting_gets_a_panel(command, write, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("plot", write(SETTINGS), "--output", "run.svg").code == 0
    assert all(
        f">{label}<" in (tmp_path / "run.svg").read_text() for label in ("Learning rate", "Weight decay", "Beta1")
    )


def test_convert_prints_no_half_section(command, write):
    write("learning_rate: 0.1\nmax_steps: 9\nlr_scheduler_type: linear\noptim: adamw_mini\n")
    code, out, err = command("convert", "config.yaml")
    assert (code, out) == (1, "") and "config.yaml:4: error: optim" in err


@pytest.mark.parametrize(
    ("keys", "options", "updates"),
    [
        ({"TrainReader": {"batch_size": 4}}, [], 25),
        ({"TrainReader": {"batch_size": 4, "drop_last": False}}, [], 26),
        ({"TrainReader": {"batch_size": 4}}, ["--global-batch-size", 32], 3),
        ({"DataLoader": {"Train": {"sampler": {"batch_size": 4}}}, "Global": {"update_freq": 3}}, [], 8),
        ({"Train": {"loader": {"batch_size_per_card": 10, "drop_last": True}}}, [], 10),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, [], 13),
        ({}, ["--global-batch-size", 10], 11),
        ({}, [], "does not tell"),
        ({"Train": {"loader": {"batch_size_per_card": 10}, "sampler": {"first_bs": 8}}}, [], "does not tell"),
        ({"TrainReader": {"batch_size": 200}}, [], "do not fill one batch"),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8}, [], 3),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, "optim": "adamw_torch"}, [], 4),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 64}, [], 1),
    ],
)
def test_samples_follow_the_files_batches(command, write, keys, options, updates):
    write(json.dumps({"epochs": 1, "OPTIMIZER": {"learning_rate": 0.1}, **keys}))
    code, out, err = command("show", "config.yaml", "--format", "csv", "--samples", 103, *options)
    if isinstance(updates, str):
        assert code == 1 and updates in err
    else:
        assert len(out.splitlines()) == 1 + updates


def test_a_file_whose_batches_are_unknown_does_not_stop_the_check_of_others(command, write):
    config = {"epochs": 1, "OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}
    write(json.dumps(config), "a.yaml")
    write(json.dumps({**config, "TrainReader": {"batch_size": 4}}), "b.yaml")
    code, out, _ = command("check", ".", "--samples", 8)
    assert code == 1 and out.startswith("a.yaml:1: error") and "2 files checked: 1 error" in out


DETECTION_COSINE = "epoch: 10\nLearningRate: {schedulers: [!CosineDecay {max_epochs: 10}, !LinearWarmup {steps: 4}]}\n"
OCR_COSINE = "Global: {epoch_num: 10}\nOptimizer: {name: Adam, lr: {name: Cosine, learning_rate: 0.1}}\n"


@pytest.mark.parametrize(
    "text",
    [
        WHOLE_FILES["PaddleClas"],
        WHOLE_FILES["PaddleClas"].replace("name: Cosine", "name: Linear").replace("warmup_epoch: 2", "by_epoch: true"),
        WHOLE_FILES["PaddleSeg"],
        DETECTION_COSINE,
        OCR_COSINE,
    ],
)
def test_a_converted_decay_follows_the_length_of_the_suites_run(command, write, text):
    def rates(content):
        return command("show", write(content), "--format", "csv", *TEN).out.splitlines()

    write(text)
    converted = command("convert", "config.yaml").out
    assert rates(converted) == rates(text)
    longer = re.sub(r"(epochs?|epoch_num|iters): 10(0?)\b", r"\1: 30\2", text)
    assert len(rates(longer)) == 301
    assert rates(longer + converted) == rates(longer)
