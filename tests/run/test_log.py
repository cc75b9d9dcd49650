"""A run's `config.yaml` and `metrics.jsonl`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
import yaml
from paddle import nn

import paddle_lr

from .small import config, finished, log_in, loss_of, started

STORED = Path(__file__).with_name("stored")
BIAS = {"bias": {"params": "bias", "learning_rate": {"ref": "default", "scale": 2}}}


def test_each_update_has_a_line_with_the_rates_that_it_applied(tmp_path):
    run, model = started(config(name="SGD", groups=BIAS), output_dir=tmp_path, accumulate=2)
    expected = []
    for batch in run:
        rate = run.scheduler()
        run.backward(loss_of(model, batch))
        if run.updated:
            figures = {"train/loss": run.loss, "train/grad_norm": run.grad_norm}
            rates = {"learning_rate/default": rate, "learning_rate/bias": 2 * rate}
            expected.append({"step": run.step, "epoch": run.epoch, **figures, **rates})
            assert log_in(tmp_path) == expected  # A reader sees it at once.
    assert [line["step"] for line in expected] == [1, 2, 3, 4, 5, 6]


def test_the_config_has_the_section_in_force_and_nothing_else(tmp_path, write):
    path = write(yaml.safe_dump({**config(), "token": "secret"}))
    whole = paddle_lr.load_config(path, ["OPTIMIZER.learning_rate=0.05", "epochs=3"])
    weights = finished(*started(whole, output_dir=tmp_path / "out"))
    saved = paddle_lr.load_config(tmp_path / "out/config.yaml")
    assert list(saved) == ["epochs", "OPTIMIZER"] and "secret" not in (tmp_path / "out/config.yaml").read_text()
    assert finished(*started(saved)) == weights


def test_a_section_from_python_is_written_as_far_as_yaml_can(tmp_path):
    rate = {"name": "LambdaDecay", "learning_rate": np.float32(0.5), "lr_lambda": abs, "iter_step": True}
    started(config(name="AdamW", learning_rate=rate, betas=(0.5, 0.75)), output_dir=tmp_path)
    section = paddle_lr.load_config(tmp_path / "config.yaml")["OPTIMIZER"]
    assert section["learning_rate"] == {**rate, "lr_lambda": "abs"} and section["beta2"] == 0.75


def eventful(folder, stop=None):
    """Some updates are skipped, and there are observations within a window."""
    run, model = started(config({"epochs": 4}), output_dir=folder, accumulate=2, save_every=3, keep=None)
    for batch in run:
        run.backward(loss_of(model, batch) * (np.nan if run.step == 3 and run.epoch == 1 else 1))
        run.observe({"a": model.bias.item(), "b": np.inf})
        if run.step == stop:
            run.stop()


@pytest.mark.filterwarnings("ignore:.* is skipped")
@pytest.mark.parametrize("damage", [b"", b'{"step": 9, "ep', b"\0\0\0"])
def test_a_rollback_drops_the_later_lines_and_a_torn_one(tmp_path, damage):
    eventful(tmp_path / "whole")
    whole = log_in(tmp_path / "whole")
    assert {"step": 3, "epoch": 1, "skipped": "not finite"} in whole and whole[0]["eval/b"] is None
    eventful(tmp_path / "cut", stop=5)
    shutil.rmtree(tmp_path / "cut/step-5")
    with open(tmp_path / "cut/metrics.jsonl", "ab") as stream:
        stream.write(damage)
    eventful(tmp_path / "cut")
    assert log_in(tmp_path / "cut") == whole
    seconds = [json.loads(line)["seconds"] for line in (tmp_path / "cut/metrics.jsonl").read_text().splitlines()]
    assert seconds == sorted(seconds)


def test_a_run_without_a_checkpoint_starts_its_log_anew(tmp_path):
    finished(*started(output_dir=tmp_path, keep=1))
    whole = log_in(tmp_path)
    shutil.rmtree(tmp_path / "step-12")
    finished(*started(output_dir=tmp_path))
    finished(*started(output_dir=tmp_path))
    assert log_in(tmp_path) == whole
    assert len((tmp_path / "metrics.earlier-1.jsonl").read_text().splitlines()) == len(whole)


def test_an_observation_after_the_loop_stays(tmp_path):
    run, model = started(output_dir=tmp_path)
    finished(run, model)
    run.observe({"test": 1})
    started(output_dir=tmp_path)
    assert log_in(tmp_path)[-1]["eval/test"] == 1


def test_a_log_that_an_editor_has_saved_continues(tmp_path):
    finished(*started(config({"max_steps": 3}, learning_rate=0.1), output_dir=tmp_path))
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(path.read_text().strip().replace("\n", "\r\n").encode("utf-8-sig"))
    finished(*started(config({"max_steps": 5}, learning_rate=0.1), output_dir=tmp_path))
    assert [json.loads(line)["step"] for line in path.read_text("utf-8-sig").splitlines()] == [1, 2, 3, 4, 5]


def test_an_edited_config_stays(tmp_path):
    started(output_dir=tmp_path)
    started(config({"epochs": 7}), output_dir=tmp_path)
    path = tmp_path / "config.yaml"
    edited = path.read_text() + "DATA: mine\n"
    path.write_text(edited)
    started(path, output_dir=tmp_path)
    assert path.read_text() == edited and "epochs: 7" in edited


@pytest.mark.parametrize("text", ['{"step": 99, "train/loss": 1}\n', "step,loss\n", "notes", '{"step": 1}\r' * 2])
def test_a_users_own_files_stay_as_they_are(tmp_path, text, capsys):
    for name in ("metrics.jsonl", "config.yaml"):
        (tmp_path / name).write_text(text)
    with pytest.warns(UserWarning, match="is not a run's log") as caught:
        finished(*started(output_dir=tmp_path))
    assert len(caught) == 1 and "config.yaml in the run's folder is yours" in capsys.readouterr().out
    assert [(tmp_path / name).read_bytes().decode() for name in ("metrics.jsonl", "config.yaml")] == [text, text]


@pytest.mark.parametrize("obstacle", ["folder", "full disk"])
def test_a_log_that_cannot_be_written_warns_once(tmp_path, obstacle):
    def run_in_spite_of_it():
        run, model = started(output_dir=tmp_path)
        if obstacle == "folder":
            (tmp_path / "metrics.jsonl").mkdir()
        else:
            (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
        return finished(run, model)

    if obstacle == "full disk" and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    with pytest.warns(UserWarning, match="metrics.jsonl cannot be written") as caught:
        assert run_in_spite_of_it() == finished(*started())
    assert len(caught) == 1 and (tmp_path / "step-12").exists()


def test_the_log_of_format_1_continues(tmp_path):
    folder = shutil.copytree(STORED / "log_v1", tmp_path / "run")
    before = log_in(folder)
    run, model = started(config({"max_steps": 104}, groups=BIAS), output_dir=folder)
    finished(run, model)
    assert log_in(folder)[:-4] == before and [line["step"] for line in log_in(folder)[-5:]] == [100, 101, 102, 103, 104]


class Wide(nn.Layer):
    def __init__(self, dtype):
        super().__init__()
        self.wide, self.small = nn.Linear(64, 64), nn.Linear(2, 2)
        self.to(dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["Momentum", "Lion"])
def test_the_update_ratio_is_close_to_that_of_all_weights(tmp_path, dtype, name):
    model = Wide(dtype)
    groups = {"small": {"params": "small.*", "learning_rate": 1e-3}}
    run, _ = started(
        config({"max_steps": 101}, name=name, learning_rate=1e-5, groups=groups), model, output_dir=tmp_path
    )
    factors = [paddle.rand(parameter.shape) for parameter in model.parameters()]

    def exact(layer):
        masters = (run.optimizer.updater.master_of(parameter) for parameter in layer.parameters())
        weights = (own if master is None else master for own, master in zip(layer.parameters(), masters))
        return np.concatenate([weight.astype("float64").numpy().ravel() for weight in weights])

    for _ in run:
        before = {"default": exact(model.wide), "small": exact(model.small)}
        run.backward(sum((own.astype("float32") * factor).sum() for own, factor in zip(model.parameters(), factors)))
        if run.step == 100:
            after = {"default": exact(model.wide), "small": exact(model.small)}
            expected = [np.linalg.norm(after[key] - before[key]) / np.linalg.norm(before[key]) for key in after]
    (line,) = (line for line in log_in(tmp_path) if "update_ratio/default" in line)
    assert line["step"] == 100
    assert [line["update_ratio/default"], line["update_ratio/small"]] == pytest.approx(expected, rel=0.1)


def test_without_a_terminal_a_plain_line_comes_now_and_then(capsys):
    finished(*started(progress=True))
    first, last = capsys.readouterr().err.split("\n")[:-1]
    assert first.startswith("step 1 of 12 after 00:0") and "step 12 of 12" in last and "\r" not in first + last


def test_a_folder_of_an_earlier_release_gets_a_log_from_there_on(tmp_path):
    from .test_stored import run_of

    finished(*run_of("without_masters", shutil.copytree(STORED / "without_masters", tmp_path / "run")))
    assert [line["step"] for line in log_in(tmp_path / "run")] == [4, 5, 6]
