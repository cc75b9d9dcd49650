"""The adapters for the suites that are not on PyPI, and the command itself."""

import json

import numpy as np
import pytest

from .running import LARS, OURS, RATES, SCRIPTS, SECTION, about, started, trained

pytestmark = pytest.mark.slow

BY_EPOCH = {"name": "Step", "learning_rate": 0.02, "step_size": 1, "gamma": 0.5, "by_epoch": True}
CLAS = {"Global": {"epochs": 4}, "Optimizer": {"name": "Momentum", "momentum": 0.5, "lr": BY_EPOCH}}
OCR = {"Global": {"epoch_num": 4}, "Optimizer": {"name": "Momentum", "momentum": 0.5, "lr": {"learning_rate": 0.02}}}
FILES = {"clas": CLAS, "ocr": OCR}
PLATEAU = {"name": "ReduceOnPlateau", "learning_rate": 0.016, "factor": 0.5, "patience": 0, "mode": "max"}


@pytest.mark.parametrize("suite", FILES)
def test_a_checkpoint_that_the_suite_wrote_resumes_at_its_epoch(tmp_path, suite):
    stock = trained(tmp_path, suite, FILES[suite], prefix=())
    resumed = trained(tmp_path, suite, FILES[suite], done=2)
    assert resumed.weights == about(stock.weights[8:]) and "resumed at step 8" in resumed.log


def test_a_section_after_a_checkpoint_by_epoch_goes_on_at_its_step_and_tells_of_the_new_rate(tmp_path):
    trained(tmp_path, "clas", CLAS, prefix=())
    resumed = trained(tmp_path, "clas", {**CLAS, "OPTIMIZER": {**SECTION, "name": "Momentum", "momentum": 0}}, done=2)
    assert resumed.moves == about(RATES[8:]) and "saved at the learning rate 0.005" in resumed.log
    assert "[replaced]" not in resumed.log and "head.weight" in resumed.log


@pytest.mark.parametrize("suite", FILES)
def test_lars_with_groups_resumes(tmp_path, suite):
    whole, resumed = (trained(tmp_path, suite, {**FILES[suite], "OPTIMIZER": LARS}, done=done) for done in (0, 2))
    assert np.array_equal(resumed.weights, whole.weights[8:]) and len(resumed.moves) == 8


def test_paddleclas_feeds_a_plateau_across_a_resume(tmp_path):
    config = {
        **CLAS,
        "Global": {"epochs": 4, "eval_during_train": True},
        "OPTIMIZER": {**SECTION, "learning_rate": PLATEAU},
    }
    rates = np.repeat([0.016, 0.016, 0.008, 0.004], 4)[:, None] * [1, 3]
    assert trained(tmp_path, "clas", config).moves == about(rates)
    assert trained(tmp_path, "clas", config, done=2).moves == about(rates[8:])


def test_a_plateau_that_cannot_work_is_reported(tmp_path):
    log = trained(
        tmp_path, "clas", {**CLAS, "OPTIMIZER": {"name": "SGD", "learning_rate": {**PLATEAU, "mode": "min"}}}
    ).log
    assert "gets no metric" in log and "mode: max" in log


@pytest.mark.parametrize(("suite", "key"), [("clas", "`EMA:"), ("ocr", "`Global.use_ema: true`")])
@pytest.mark.parametrize("average", [{"ema": {}}, {"name": "ScheduleFreeAdamW"}], ids=["ema", "schedule-free"])
def test_an_average_that_the_suite_would_never_evaluate_is_refused(tmp_path, suite, key, average):
    section = {"name": "SGD", "learning_rate": 0.01, **average}
    (tmp_path / "config.yml").write_text(json.dumps({**FILES[suite], "OPTIMIZER": section}))
    result = started(tmp_path, *OURS, SCRIPTS / f"train_{suite}.py", "config.yml", 0)
    assert result.returncode == 1 and key in result.stdout and "Traceback" not in result.stdout


def test_a_stored_run_with_an_average_continues_with_a_warning(tmp_path):
    config = {**OCR, "OPTIMIZER": {**SECTION, "ema": {}}}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    unchecked = (
        "from paddle_lr.integrations.suite_scripts.takeover import Takeover; from paddle_lr.cli.main import main; "
        "Takeover._refuse_average = lambda self: None; main()"
    )
    started(tmp_path, "-c", unchecked, "run", SCRIPTS / "train_ocr.py", "config.yml", 0)
    resumed = trained(tmp_path, "ocr", config, done=2)
    assert resumed.moves == about(RATES[8:]) and "its checkpoint has an average" in resumed.log


def test_each_optimizer_of_a_list_moves_its_scope(tmp_path):
    scopes = {"body": 0.01, "hea.": 0.02, "CenterLoss": 0.03}
    optimizers = [{"SGD": {"scope": scope, "lr": {"learning_rate": rate}}} for scope, rate in scopes.items()]
    result = trained(tmp_path, "clas", {**CLAS, "Loss": {}, "Optimizer": optimizers})
    assert result.moves == about([[0.01, 0.02]] * 16) and "centers [0.52]" in result.log


def test_one_optimizer_may_have_a_scope_too(tmp_path):
    optimizer = {"name": "SGD", "scope": "head", "lr": {"learning_rate": 0.02}}
    assert trained(tmp_path, "clas", {**CLAS, "Optimizer": optimizer}).moves == about([[0, 0.02]] * 16)


@pytest.mark.parametrize("name", ["SGD", "AdamW", "LARS"])
def test_the_checkpoint_of_another_optimizer_is_refused(tmp_path, name):
    trained(tmp_path, "ocr", OCR, prefix=())
    (tmp_path / "config.yml").write_text(json.dumps({**OCR, "OPTIMIZER": {**SECTION, "name": name}}))
    result = started(tmp_path, *OURS, SCRIPTS / "train_ocr.py", "config.yml", 2)
    assert result.returncode == 1 and "as pretrained weights" in result.stdout and "Traceback" not in result.stdout


def test_an_optimizer_that_takes_the_place_of_ours_is_stopped(tmp_path):
    (tmp_path / "config.yml").write_text(json.dumps(OCR))
    result = started(tmp_path, *OURS, SCRIPTS / "train_ocr.py", "config.yml", 0, "--own-optimizer")
    assert result.returncode == 1 and "with its own SGD" in result.stdout


def test_a_section_also_trains_the_parameters_of_the_loss(tmp_path):
    groups = {**SECTION["groups"], "loss": {"params": "Loss.*", "learning_rate": 0.05}}
    result = trained(tmp_path, "clas", {**CLAS, "Loss": {}, "OPTIMIZER": {**SECTION, "groups": groups}})
    assert result.moves == about(RATES) and "centers [0.2]" in result.log


def test_one_line_below_the_imports_of_an_older_paddleocr(tmp_path, monkeypatch):
    monkeypatch.setenv("OLD_PADDLEOCR", "1")
    result = trained(tmp_path, "ocr", {**OCR, "epochs": 9, "OPTIMIZER": SECTION}, "--one-line", prefix=())
    assert result.moves == about(RATES) and "epochs: differs from Global.epoch_num" in result.log


def test_a_loop_that_never_steps_is_reported_although_the_suite_silences_warnings(tmp_path):
    assert "has made 0 steps" in trained(tmp_path, "ocr", {**OCR, "OPTIMIZER": SECTION}, "--never-step").log


def test_a_mistake_in_the_config_ends_the_script(tmp_path):
    (tmp_path / "config.yml").write_text(json.dumps({**OCR, "OPTIMIZER": {**SECTION, "name": "SDG"}}))
    result = started(tmp_path, *OURS, SCRIPTS / "train_ocr.py", "config.yml", 0)
    assert result.returncode == 1 and "OPTIMIZER.name" in result.stdout and "Traceback" not in result.stdout


@pytest.mark.parametrize(("prefix", "line"), [(OURS, ""), ((), "import paddle_lr; paddle_lr.configure_suite()")])
def test_another_optimizer_is_stopped_before_its_first_update(tmp_path, write, prefix, line):
    script = f"""
        import paddle
        model = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1))
        optimizer = paddle.optimizer.SGD(0.5, model.parameters())
        {line}
        model.weight.sum().backward()
        try:
            optimizer.step()
        finally:
            print("weight", model.weight.item(), paddle.nn.Linear(1, 1).weight.name)
    """
    result = started(tmp_path, *prefix, write(script, "train.py"))
    assert (
        result.returncode == 1 and "did not let paddle_lr" in result.stdout and "weight 1.0 linear_1" in result.stdout
    )


@pytest.mark.parametrize(("last", "code"), [("0", 1), ("3", 3), ("--help", 0)])
def test_the_script_gets_its_words_before_paddle_is_imported_and_keeps_its_exit_code(tmp_path, write, last, code):
    script = "import sys; print(sys.argv[1:], 'paddle' in sys.modules); sys.exit(int(sys.argv[-1].strip('-help') or 0))"
    result = started(tmp_path, *OURS, write(script, "train.py"), "-o", "a=1", "b=2", "--", last)
    assert result.returncode == code and f"['-o', 'a=1', 'b=2', '--', '{last}'] False" in result.stdout
    assert ("did not let paddle_lr" in result.stdout) == (code == 1)


def test_a_missing_script(tmp_path):
    result = started(tmp_path, *OURS, "train.py")
    assert result.returncode == 2 and "there is no script train.py" in result.stdout


@pytest.mark.parametrize("suite", FILES)
def test_a_dry_run_says_what_is_wrong_and_neither_trains_nor_saves(tmp_path, suite):
    section = {"name": "SGD", "learning_rate": {"name": "ConstScheduleWithWarmup", "learning_rate": 1, "warmup": 300}}
    result = trained(tmp_path, suite, {**FILES[suite], "OPTIMIZER": section}, prefix=(*OURS, "--dry-run"))
    assert "[long-warmup]" in result.log and "4 x 4 = 16 updates" in result.log and "peak  0.05 " in result.log
    assert result.weights.tolist() == [[1, 1]]
    assert {path.name for path in tmp_path.iterdir()} == {"config.yml", "weights0.json"}


def test_a_dry_run_shows_each_optimizer_of_a_list(tmp_path):
    optimizers = [{"SGD": {"scope": scope, "lr": {"learning_rate": 0.1}}} for scope in ("body", "head")]
    result = trained(tmp_path, "clas", {**CLAS, "Optimizer": optimizers}, prefix=(*OURS, "--dry-run"))
    assert "optimizer 2, SGD" in result.log and len(result.moves) == 0


def test_a_misplaced_dry_run_does_not_train(tmp_path):
    result = started(tmp_path, *OURS, SCRIPTS / "train_ocr.py", "config.yml", 0, "--dry-run")
    assert result.returncode == 2 and "before the script" in result.stdout


def test_scale_lr_takes_the_batch_of_paddleocrs_sampler(tmp_path):
    sampler = {"scales": [[320, 32], [320, 48], [320, 64]], "first_bs": 12, "fix_bs": False}  # 12, 8 and 6
    section = {"name": "SGD", "learning_rate": 0.001, "scale_lr": {"reference_batch_size": 1}}
    config = {**OCR, "Train": {"sampler": sampler, "loader": {"batch_size_per_card": 128}}, "OPTIMIZER": section}
    result = trained(tmp_path, "ocr", config)
    assert result.moves == about([[0.009, 0.009]] * 16) and "a global batch of 9" in result.log


@pytest.mark.parametrize("keys", [{}, {"OPTIMIZER": {"name": "LARS", "learning_rate": 0.1}}])
def test_weights_that_have_become_nan_end_the_run(tmp_path, monkeypatch, keys):
    monkeypatch.setenv("NAN_FROM_BATCH", "30")
    (tmp_path / "config.yml").write_text(json.dumps({**OCR, "Global": {"epoch_num": 100}, **keys}))
    result = started(tmp_path, *OURS, SCRIPTS / "train_ocr.py", "config.yml", 0)
    assert result.returncode == 1 and "head.weight has become NaN" in result.stdout and "Traceback" not in result.stdout
    assert len(list(tmp_path.glob("epoch_*"))) == 12
