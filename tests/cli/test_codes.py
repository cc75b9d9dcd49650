"""How `check` names, silences and prints its findings, and what it leaves out."""

import json

import pytest

from paddle_lr.config.codes import CODES

from ..suites.samples import WHOLE_FILES
from ..support import ROOT

CONFIG = """\
epochs: 10
OPTIMIZER:
  name: SGD
  learning_rate:
    name: MultiStepDecay
    learning_rate: 0.1
    milestones: [20]  {comment}
  grad_clip: {{name: ClipGradByNorm, value: 1, per_group: true}}
"""
ARGUMENTS = {"learning_rate": 3e-5, "lr_scheduler_type": "cosin", "num_train_epochs": 3}


def codes(result):
    return [finding["code"] for finding in json.loads(result.out)]


@pytest.mark.parametrize(
    ("comment", "options", "left"),
    [
        ("", (), ["late-boundary", "no-effect"]),
        ("# noqa", (), ["no-effect"]),
        ("# for a longer run  #NOQA:zero-rate , Late-Boundary as planned", (), ["no-effect"]),
        ("# noqa：no-effect", (), ["late-boundary", "no-effect"]),
        ("# noqa:", (), ["late-boundary", "no-effect"]),
        ("# noqa late-boundary", (), ["no-effect"]),
        ("# noqa: no-effect", (), ["late-boundary", "no-effect"]),
        ("# noqa: late-boundry", (), ["late-boundary", "no-effect", "no-effect"]),
        ("", ("--ignore", "no-effect"), ["late-boundary"]),
        ("", ("--ignore", "No-Effect,zero-rate", "--ignore", "late-boundary"), []),
    ],
)
def test_silencing(command, write, comment, options, left):
    result = command("check", *options, write(CONFIG.format(comment=comment)), "--strict", "--format", "json")
    assert (codes(result), result.code) == (left, int(bool(left)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_comment_counts_in_the_included_file_however_that_is_saved(command, write, encoding):
    write(CONFIG.format(comment="# noqa: late-boundary").replace("\n", "\r\n").encode(encoding), "base.yml")
    assert codes(command("check", write("_base_: base.yml"), "--format", "json")) == ["no-effect"]


def test_text_and_json_say_the_same(command, write):
    write(CONFIG.format(comment=""))
    text, data = command("check", "config.yaml"), command("check", "config.yaml", "--format", "json")
    form = "{file}:{line}: {severity}: {key}: {message} [{code}]"
    assert [form.format(**finding) for finding in json.loads(data.out)] + data.err.splitlines() == text.out.splitlines()
    assert text.out.startswith("config.yaml:7: warning: OPTIMIZER.learning_rate.milestones")


def test_an_unknown_code_is_a_wrong_call(command, write):
    result = command("check", write("a: 1"), "--ignore", "late")
    assert result.code == 2 and "did you mean 'late-boundary'" in result.err


def test_a_silenced_error_is_counted(command, write):
    result = command("check", write("a: ["), "--ignore", "not-yaml")
    assert result.code == 0 and "1 silenced error" in result.out


def test_every_code_is_in_the_manual():
    manual = (ROOT / "docs/reference/command.md").read_text(encoding="utf-8")
    assert [code for code in CODES if f"| `{code}` |" not in manual] == []


def test_an_empty_folder(command):
    assert command("check", ".")[:2] == (0, "Nothing was checked: there is no .yaml, .yml or .json file\n")


def test_what_a_folder_leaves_out_is_named_and_is_no_error(command, write):
    write(json.dumps(ARGUMENTS), "sft.json")
    write("runner: {}\nhyper_parameters: {}", "rec.yaml")
    for words in (["."], ["--skip-fragments", "rec.yaml", "sft.json"]):
        code, out, _ = command("check", "--strict", *words)
        assert code == 0 and out.startswith("Nothing was checked; 1 skipped, as not supported (PaddleRec); 1 skipped")
        assert "--trainer-args" in out
    for words in ([".", "--trainer-args"], ["sft.json"]):
        code, out, _ = command("check", *words)
        assert code == 1 and "did you mean 'cosine'" in out


@pytest.mark.parametrize("name", ["Optimizer", "OPTIMISER"])
def test_a_misspelt_section_in_a_suites_file(command, write, name):
    path = write(WHOLE_FILES["PaddleDetection"] + f"{name}: {{name: SGD, learning_rate: 0.1}}")
    assert "did you mean 'OPTIMIZER'?) [misspelt-key]" in command("check", path).out


def test_an_override_of_a_replaced_key_is_refused(command, write):
    path = write(WHOLE_FILES["PaddleDetection"] + "OPTIMIZER: {name: SGD, learning_rate: 0.1}")
    code, out, _ = command("check", path, "-o", "LearningRate.base_lr=0.5")
    assert code == 1 and "as OPTIMIZER replaces this key" in out
