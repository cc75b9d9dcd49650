"""The trainers of paddledet, paddleseg and ppvideo."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from ..support import launch_two_ranks
from .running import LARS, RATES, SCRIPTS, SECTION, about, started, trained

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ppdet"), reason="run `make test-suites`")
MOMENTUM = {"momentum": 0.5, "weight_decay": 0.1}
VIDEO_COSINE = {"name": "CustomWarmupCosineDecay", "iter_step": True, "max_epoch": 4, "cosine_base_lr": 0.02}
VIDEO = {"epochs": 4, "OPTIMIZER": {"name": "Momentum", **MOMENTUM}}
ACCUMULATION = {"GRADIENT_ACCUMULATION": {"global_batch_size": 2}}
DETECTION = {
    "epoch": 4,
    "use_ema": True,
    "LearningRate": {
        "base_lr": 0.02,
        "schedulers": [{"name": "CosineDecay", "max_epochs": 4}, {"name": "LinearWarmup", "epochs": 1}],
    },
    "OptimizerBuilder": {
        "optimizer": {"type": "Momentum", "param_groups": [{"params": ["head"], "learning_rate": 2.0}]}
    },
}
SEG = {
    "iters": 16,
    "optimizer": {"type": "SGD", **MOMENTUM},
    "lr_scheduler": {"type": "PolynomialDecay", "learning_rate": 0.02, "end_lr": 0, "power": 0.9},
}
SEG_PLATEAU = {"type": "ReduceOnPlateau", "learning_rate": 0.02, "patience": 2, "factor": 0.5}


def video(rate, **keys):
    return {**VIDEO, "OPTIMIZER": {**VIDEO["OPTIMIZER"], "learning_rate": rate}, **keys}


VIDEO_BY_EPOCH = video({"name": "MultiStepDecay", "learning_rate": 0.02, "milestones": [1, 3]})
FILES = {"detection": DETECTION, "seg": SEG, "video": VIDEO_BY_EPOCH}


@pytest.mark.parametrize(
    ("suite", "config"),
    [
        *FILES.items(),
        ("seg", {**SEG, "lr_scheduler": SEG_PLATEAU}),
        ("video", video({**VIDEO_COSINE, "warmup_epochs": 1, "warmup_start_lr": 0.001}, **ACCUMULATION)),
    ],
)
def test_the_same_file_gives_the_same_weights_and_resumes_from_the_suites_checkpoint(tmp_path, suite, config):
    stock = trained(tmp_path, suite, config, prefix=())
    resumed, whole = trained(tmp_path, suite, config, done=2), trained(tmp_path, suite, config)
    assert len(stock.moves) == 16 and "paddle_lr" not in stock.log and "first parameter" in whole.log
    assert whole.weights == about(stock.weights) and resumed.weights == about(stock.weights[8:])
    assert "checkpoint was saved at" not in resumed.log


@pytest.mark.parametrize(("suite", "keys"), [*((suite, {}) for suite in FILES), ("video", ACCUMULATION)])
def test_a_section_gives_each_group_its_rate(tmp_path, suite, keys):
    result = trained(tmp_path, suite, {**FILES[suite], **keys, "OPTIMIZER": SECTION})
    assert result.moves == about(RATES) and "[replaced]" not in result.log


@pytest.mark.parametrize("suite", FILES)
def test_lars_with_groups_resumes(tmp_path, suite):
    whole, resumed = (trained(tmp_path, suite, {**FILES[suite], "OPTIMIZER": LARS}, done=done) for done in (0, 2))
    assert np.array_equal(resumed.weights, whole.weights[8:]) and len(resumed.moves) == 8
    assert suite != "detection" or "EMA step 8" in resumed.log


def test_paddleyolos_momentum_holds_for_its_own_keys_and_not_for_a_section(tmp_path):
    config = {**DETECTION, "architecture": "YOLOv5", "OptimizerBuilder": {"regularizer": False}}
    config["LearningRate"] = {"schedulers": [{"name": "PiecewiseDecay", "use_warmup": False}]}
    velocities = trained(tmp_path, "detection", config).moves[:, 0] / 0.01
    momenta = np.interp(range(1, 16), [0, 12], [0.8, 0.937])
    assert (velocities[1:] - 1) / velocities[:-1] == pytest.approx(momenta, abs=1e-4)
    section = {"name": "Momentum", "momentum": 0, "learning_rate": 0.01}
    assert trained(tmp_path, "detection", {**config, "OPTIMIZER": section}).moves == about([[0.01, 0.01]] * 16)


def test_paddleseg_has_no_epochs(tmp_path):
    section = {"name": "SGD", "learning_rate": {"name": "StepDecay", "learning_rate": 0.1, "step_size": 2}}
    (tmp_path / "config.yml").write_text(json.dumps({**SEG, "OPTIMIZER": section}))
    result = started(tmp_path, "-m", "paddle_lr", "run", SCRIPTS / "train_seg.py", "config.yml", 0)
    assert result.returncode == 1 and "PaddleSeg has no epochs" in result.stdout


def test_under_the_launcher_the_rate_scales_with_the_ranks(tmp_path):
    section = {**SECTION, "scale_lr": {"reference_batch_size": 1}}
    (tmp_path / "config.yml").write_text(json.dumps({**SEG, "OPTIMIZER": section}))
    launch_two_ranks(
        tmp_path, Path(sys.executable).with_name("paddle-lr"), "run", SCRIPTS / "train_seg.py", "config.yml", 0
    )
    for rank in range(2):
        assert -np.diff(json.loads((tmp_path / f"weights{rank}.json").read_text()), axis=0) == about(2 * RATES)


def test_from_config_takes_the_suites_config_objects(tmp_path):
    from paddleseg.cvlibs import Config
    from paddleseg.cvlibs.config_checker import ConfigChecker
    from ppdet.core.workspace import load_config

    from paddle_lr import schedule_from_config

    tagged = "epoch: 4\nLearningRate:\n  schedulers:\n  - !PiecewiseDecay {gamma: 0.5, milestones: [2, 3]}\n"
    (tmp_path / "det.yml").write_text(tagged + "  - !LinearWarmup {epochs: 1}\n")
    (tmp_path / "seg.yml").write_text(json.dumps(SEG))
    for name, read in (("det.yml", load_config), ("seg.yml", lambda path: Config(path, checker=ConfigChecker([])))):
        ours, theirs = (schedule_from_config(source, 4) for source in (tmp_path / name, read(str(tmp_path / name))))
        assert list(map(theirs.lr_at, range(16))) == pytest.approx(list(map(ours.lr_at, range(16))))


def in_batches(suite, batch_size):
    """A file whose lengths in batches fit this batch size."""
    count = 4 // batch_size
    if suite == "seg":
        warmup = {"warmup_iters": 3 * count, "warmup_start_lr": 0.001}
        return {**SEG, "iters": 16 * count, "lr_scheduler": {**SEG["lr_scheduler"], **warmup}}
    schedulers = [{"name": "CosineDecay", "max_epochs": 4}, {"name": "LinearWarmup", "steps": 3 * count}]
    return {**DETECTION, "LearningRate": {"base_lr": 0.02, "schedulers": schedulers}}


@pytest.mark.parametrize(
    ("suite", "keys", "average"),
    [
        ("detection", {}, "out/config/model_final.pdparams"),
        ("detection", {"architecture": "YOLOv5"}, "out/config/model_final.pdparams"),
        ("seg", {}, "out/iter_{}/ema_model.pdparams"),
    ],
)
def test_accumulate_gives_the_weights_and_the_average_of_a_larger_batch(tmp_path, monkeypatch, suite, keys, average):
    def averaged(batches):
        return [float(value) for value in paddle.load(str(tmp_path / average.format(batches))).values()]

    monkeypatch.setenv("BATCH_SIZE", "4")
    large = trained(tmp_path, suite, in_batches(suite, 4) | keys, "--use_ema")
    expected_average = averaged(16)
    monkeypatch.setenv("BATCH_SIZE", "1")
    config = in_batches(suite, 1) | keys | {"OPTIMIZER": {"accumulate": 4}}
    whole = trained(tmp_path, suite, config, "--use_ema")
    assert len(whole.moves) == 16 and whole.weights == pytest.approx(large.weights, abs=1e-5)
    assert averaged(64) == pytest.approx(expected_average, abs=1e-5)
    resumed = trained(tmp_path, suite, config, done=8 if suite == "seg" else 2)
    assert np.array_equal(resumed.weights, whole.weights[8:]) and "checkpoint was saved at" not in resumed.log


def test_paddleseg_ends_a_window_before_a_save(tmp_path):
    section = {"name": "SGD", "accumulate": 3, "learning_rate": {"name": "WarmupLinear", "learning_rate": 0.06}}
    whole, resumed = (trained(tmp_path, "seg", {**SEG, "OPTIMIZER": section}, done=done) for done in (0, 2))
    assert whole.moves[:, 0] == about([0.06, 0.05, 0.04, 0.04, 0.03, 0.02, 0.01])
    assert np.array_equal(resumed.weights, whole.weights[3:])


def test_two_ranks_accumulate_to_the_same_weights(tmp_path):
    section = {**SECTION, "accumulate": 2}
    (tmp_path / "config.yml").write_text(json.dumps({**SEG, "iters": 32, "OPTIMIZER": section}))
    launch_two_ranks(
        tmp_path, Path(sys.executable).with_name("paddle-lr"), "run", SCRIPTS / "train_seg.py", "config.yml", 0
    )
    for rank in range(2):
        assert -np.diff(json.loads((tmp_path / f"weights{rank}.json").read_text()), axis=0) == about(RATES)


@pytest.mark.parametrize("suite", ["detection", "seg"])
def test_a_resume_across_a_thaw_is_exact(tmp_path, suite):
    config = {**FILES[suite], "OPTIMIZER": {"groups": {"late": {"params": "body.*", "frozen": "75%"}}}}
    whole, resumed = (trained(tmp_path, suite, config, done=done) for done in (0, 2))
    assert (whole.moves[:, 0] > 0).tolist() == [False] * 12 + [True] * 4
    assert np.array_equal(resumed.weights, whole.weights[8:])


def test_a_resume_with_another_group_frozen_trains_on_with_fresh_state(tmp_path):
    def frozen(part):
        groups = {"still": {"params": f"{part}.*", "frozen": True}}
        return {
            **DETECTION,
            "OPTIMIZER": {"name": "Momentum", "momentum": 0.5, "learning_rate": 0.01, "groups": groups},
        }

    trained(tmp_path, "detection", frozen("body"))
    assert trained(tmp_path, "detection", frozen("head"), done=2).moves[:2] == about([[0.01, 0], [0.015, 0]])


@pytest.mark.parametrize("suite", FILES)
def test_find_outlasts_a_short_run_and_saves_nothing(tmp_path, monkeypatch, suite):
    monkeypatch.setenv("BATCH_SIZE", "4")
    result = trained(tmp_path, suite, FILES[suite], prefix=("-m", "paddle_lr", "find"))
    assert len(result.moves) > 16 and "-o OPTIMIZER.learning_rate=0.0" in result.log
    files = {path.name for path in tmp_path.rglob("*") if path.is_file()}
    assert files - {".log.txt"} == {"config.yml", "weights0.json"}
