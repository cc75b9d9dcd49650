import json
import shlex

import pytest
import yaml

from ..suites.samples import WHOLE_FILES
from ..support import REFERENCE, ROOT

COSINE = {"name": "CosineAnnealingDecay", "learning_rate": 1}
WARMUP = {"name": "LinearWarmup", "learning_rate": 1, "start_lr": 0, "end_lr": 1}
LEVELS = {"name": "PiecewiseDecay", "boundaries": [3, 6]}
TRIANGLE = {"name": "LinearSchedulerWarmup", "learning_rate": 1, "warmup_steps": 2}
WAVE = {"name": "CosineDecayWithWarmup", "learning_rate": 1, "total_steps": "100%", "warmup": 0}


@pytest.fixture
def check(command, write):
    def run(rate, *options, **keys):
        write(json.dumps({"epochs": 10, "OPTIMIZER": {"name": "SGD", "learning_rate": rate, **keys}}))
        return command("check", "config.yaml", *options).out.splitlines()[:-1]

    return run


@pytest.mark.parametrize("options", [(), ("--iters-per-epoch", 10)])
@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ({**WARMUP, "warmup_steps": 10}, "warmup_steps: the warm-up lasts until epoch 10 and"),
        ({"name": "MultiStepDecay", "learning_rate": 1, "milestones": [5, 10]}, "boundary at epoch 10 is never"),
        ({"name": "StepDecay", "learning_rate": 1, "step_size": 30}, "step_size: the boundary at epoch 30"),
        (
            {**WARMUP, "start_lr": 0.1, "warmup_steps": 5, "learning_rate": {**LEVELS, "values": [3, 2, 1]}},
            "at epoch 11",
        ),
        ({**TRIANGLE, "max_steps": "50%"}, "max_steps: the learning rate stays at 0 from epoch 5 to epoch 10"),
        ({**WARMUP, "warmup_steps": 2}, "stays at 0 from epoch 0 to epoch 1;"),
        ({"name": "OneCycleLR", "max_learning_rate": 1, "total_steps": 40}, "the warm-up lasts until epoch 11"),
        (0, "stays at 0 from epoch 0 to epoch 10"),
        ({**COSINE, "T_max": 5, "eta_min": 0.1}, "T_max: the learning rate climbs after its decay"),
        ({**LEVELS, "values": [1, 0.1, 1]}, "values: the learning rate climbs after its decay, from 0.1 to 1"),
        (WAVE, "write num_cycles: 0.5"),
        ({**COSINE, "T_max": 20}, "with 50% of the fall still to come"),
    ],
)
def test_warnings(check, rate, expected, options):
    (line,) = check(rate, *options)
    assert line.startswith("config.yaml:1: warning: OPTIMIZER.learning_rate") and expected in line


@pytest.mark.parametrize(
    "rate",
    [
        {**COSINE, "T_max": 10},
        {**COSINE, "T_max": 12},
        {**TRIANGLE, "max_steps": 99},
        {**WAVE, "num_cycles": 3},
        {**WAVE, "num_cycles": 3, "with_hard_restarts": True},
        {**LEVELS, "values": [0.1, 1, 0.1]},
        {"name": "CosineAnnealingWarmRestarts", "learning_rate": 1, "T_0": 3, "T_mult": 2},
        {"name": "CosineAnnealingWarmRestarts", "learning_rate": 1, "T_0": 4},
        {"name": "CyclicLR", "base_learning_rate": 0, "max_learning_rate": 1, "step_size_up": 7, "iter_step": True},
        {"name": "OneCycleLR", "max_learning_rate": 1, "total_steps": 10},
        {"name": "PolynomialDecay", "learning_rate": 1, "decay_steps": 3, "end_lr": 0, "cycle": True},
        {"name": "Phases", "learning_rate": 1, "phases": [{"shape": "cosine"}], "repeat": {"times": 2}},
        {"name": "InverseSqrt", "learning_rate": 1, "warmup": 5},
        {"name": "ReduceOnPlateau", "learning_rate": 1},
    ],
)
def test_sound_schedules_cycles_and_restarts_pass(check, rate):
    assert check(rate, "--iters-per-epoch", 10) == []


def test_groups_are_checked_where_they_have_their_own_schedule(check):
    groups = {
        "late": {"params": "a", "learning_rate": {"ref": "default", "delay": "5 epochs"}},
        "still": {"params": "b", "frozen": True},
        "own": {"params": "c", "learning_rate": {**COSINE, "T_max": 40}},
    }
    (line,) = check(1, groups=groups, scale_lr={"reference_batch_size": 8})
    assert "groups.own.learning_rate.T_max" in line


@pytest.mark.parametrize(
    "rate", [{**TRIANGLE, "max_steps": 40}, {"name": "WarmupCosine", "learning_rate": 1, "warmup": 50_000}]
)
def test_what_depends_on_the_length_of_an_epoch_waits_for_it(check, rate):
    assert (len(check(rate)), len(check(rate, "--samples", 99, "--global-batch-size", 10))) == (0, 1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"name": "Momentum", "momentum": 9}, "momentum: must be between 0 and 1"),
        ({"grad_clip": [1]}, "grad_clip: expected a number above 0"),
        (
            {"name": "AdamW", "groups": {"a": {"params": "a", "weight_decay": {"name": "L1", "value": 1}}}},
            "cannot be L1",
        ),
    ],
)
def test_the_optimizer_is_checked_without_a_model(check, keys, expected):
    (line,) = check(1, **keys)
    assert ": error: " in line and expected in line


def test_a_run_whose_length_comes_from_a_trainer_is_checked_as_far_as_it_can_be(command, write):
    write("OPTIMIZER:\n  learning_rate: {name: WarmupCosine, learning_rate: 1, warmup: 5%}\n  name: Adam\n  beta1: 2")
    first, second, _ = command("check", "config.yaml").out.splitlines()
    assert "2: warning: " in first and "--epochs" in first and "4: error: OPTIMIZER.beta1" in second


def test_exit_codes(command, write):
    write(WHOLE_FILES["PaddleClas"])
    calls = [(), ("-o", "Optimizer.lr.tail=1"), ("-o", "Optimizer.lr.tail=1", "--strict"), ("-o", "Optimizer.name=X")]
    assert [command("check", "config.yaml", *options).code for options in calls] == [0, 0, 1, 1]


def test_a_list_of_optimizers_is_checked_one_by_one(command, write):
    write("Global: {epochs: 1}\nOptimizer:\n- SGD: {lr: {}}\n- SGD: &fine {lr: {learning_rate: 1}}\n- Adm: *fine")
    first, second, _ = command("check", "config.yaml").out.splitlines()
    assert first.startswith("config.yaml:3: error: Optimizer[0].SGD.lr.learning_rate")
    assert second.startswith("config.yaml:5: error: Optimizer[2].Adm") and "'Adam'" in second


def test_a_folder(command, write, tmp_path):
    for name in ("_base_", ".hidden"):
        (tmp_path / name).mkdir()
        write(WHOLE_FILES["PaddleSeg"].replace("end_lr: 0", "end_lr: x"), f"{name}/base.yml")
    for name, text in WHOLE_FILES.items():
        write(text, f"{name}.YML")
    for name in "ab":
        write("_base_: _base_/base.yml", f"{name}.yaml")
    others = {"c.yml": "name: ci", "d.yml": "- a list", "e.yml": "", "f.json": "// a note", "g.yml": "LearningRate: {}"}
    for name, text in {**others, "broken.yml": "a: [", "notes.txt": "["}.items():
        write(text, name)
    code, out, _ = command("check", ".")
    assert [line.partition(": ")[0] for line in out.splitlines()[:-1]] == ["_base_/base.yml:8", "broken.yml:2"]
    assert (code, out.splitlines()[-1][:48]) == (1, "8 files checked: 2 errors, 0 warnings; 6 skipped")


@pytest.mark.parametrize(
    ("suite", "key"),
    [("ours", "OPTIMIZER"), ("PaddleClas", "Global"), ("PaddleDetection", "LearningRate"), ("PaddleSeg", "iters")],
)
def test_a_typo_does_not_get_a_file_skipped(command, write, suite, key):
    write(WHOLE_FILES[suite].replace(key, key[:-1]))
    code, out, _ = command("check", ".")
    assert code == 1 and f"did you mean {key!r}" in out


def test_a_suites_file_needs_its_optimizer(command, write):
    write("iters: 5\nlr_scheduler: {type: PolynomialDecay, learning_rate: 1}")
    assert "error: optimizer.type: this key is missing" in command("check", "config.yaml").out


def test_the_hook_skips_other_files_that_a_plain_call_refuses(command, write):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    write("name: ci")
    assert [command(*words, "config.yaml").code for words in (shlex.split(hook["entry"])[1:], ["check"])] == [0, 1]


@pytest.mark.parametrize("folder", [ROOT / "examples", REFERENCE / "schedules" / "files"])
def test_real_files_have_no_error(command, folder):
    if not folder.exists():
        pytest.skip("the reference files are absent")
    code, out, _ = command("check", folder)
    assert code == 0 and not out.startswith("0 files")
