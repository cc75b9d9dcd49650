"""Keys of other releases and forks, files that we name as not supported, and a section in a suite's file."""

import json
import math

import pytest
from paddle import nn
from paddle.optimizer.lr import LRScheduler

import paddle_lr
from paddle_lr import ConfigError, ConfigWarning, apply_update, describe, from_config, schedule_from_config
from paddle_lr.cli.main import main

from ..support import any_run_length, close
from . import test_optimizers as whole
from .test_schedules import clas, detection, seg

LEVELS = {"name": "PiecewiseDecay", "milestones": [8], "gamma": 0.1}
LINE = {"name": "SGD", "learning_rate": {"name": "WarmupLinear", "learning_rate": 1}}


def model():
    return nn.LayerDict({"backbone": nn.Linear(1, 1), "head": nn.Linear(1, 1)})


@pytest.mark.parametrize("warmup", [3, 10, 35])
def test_yolov5(warmup):
    decay = {"name": "YOLOv5LRDecay", "max_epochs": 8, "min_lr_ratio": 0.1}
    scheduler = schedule_from_config(detection(decay, {"name": "ExpWarmup", "steps": warmup}), 10)
    lagging = [-1, 0, 1, 3, 3, 4, 5, 6, 6, 6]
    expected = [(t / warmup) ** 2 if t <= warmup else 1 - 0.9 * lagging[t // 10] / 8 for t in range(100)]
    assert list(map(scheduler.lr_at, range(100))) == close(expected)


def test_a_users_class_cannot_take_one_of_our_names():
    class YOLOv5LRDecay(LRScheduler):
        def get_lr(self):
            return 0.25

    with pytest.raises(ValueError, match="already registered"):
        paddle_lr.register_lr_scheduler(YOLOv5LRDecay)


@pytest.mark.parametrize(("steps", "rate"), [(8, 1 / 16), (1000, 0.4**4)])
def test_a_burn_in_ends_with_the_first_epoch(steps, rate):
    assert schedule_from_config(detection(LEVELS, {"name": "BurninWarmup", "steps": steps}), 10).lr_at(4) == close(rate)


def test_cosine_l2_decay():
    regularizer = {"name": "CosineL2Decay", "factor": 0.5, "end_factor": 0.1, "warmup_epoch": 0.2}
    layer = nn.Linear(1, 1, nn.initializer.Constant(1), False)
    optimizer, _ = from_config(whole.ocr(name="Momentum", momentum=0, regularizer=regularizer), layer, 10)
    for step in range(10):
        before = layer.weight.item()
        (0 * layer.weight).sum().backward()
        apply_update(optimizer)
        expected = 0.3 + 0.2 * math.cos(math.pi * max(0, step - 2) / 8)
        assert (1 - layer.weight.item() / before) / whole.RATE == pytest.approx(expected, abs=1e-5)


@any_run_length
def test_names_without_weight_decay_are_text():
    optimizer = {"type": "AdamW", "weight_decay": 0.5, "without_weight_decay_params": ["d.b"]}
    rows = describe(
        from_config(
            whole.detection(optimizer=optimizer), nn.LayerDict({"d": nn.Linear(1, 1), "d_b": nn.Linear(1, 1)}), 1
        )[0]
    )
    assert [name for name, row in rows.items() if not row.weight_decay] == ["d.bias"]


def test_a_backbone_lr_mult_shows_that_the_file_is_of_paddleseg_2_7():
    config = {**seg(type="PolynomialDecay", learning_rate=1), "optimizer": {"type": "sgd", "backbone_lr_mult": 0.1}}
    optimizer, scheduler = from_config(config, model())
    assert {name: row.learning_rate for name, row in describe(optimizer).items() if "bias" in name} == close(
        {"backbone.bias": 0.1, "head.bias": 1}
    )
    assert (optimizer._momentum, scheduler.lr_at(50)) == close((0.9, 0.5**0.9))


def piecewise(epochs, boundaries, rates, **keys):
    config = clas(epochs, name="Piecewise", learning_rate=0.1, decay_epochs=boundaries, values=rates, **keys)
    return {**config, "Optimizer": {**config["Optimizer"], "name": "SGD"}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (whole.seg(type="sgd"), "2.7.* `momentum`"),
        ({**whole.seg(type="SGD"), **seg(type="PolynomialDecay", learning_rate=1, power=1)}, "2.7.* write end_lr to"),
        (detection(LEVELS, {"name": "ExpWarmup"}), "2.4.* `steps`"),
        (piecewise(121, [30, 60, 90], [0.1, 0.01, 0.001, 0.0001]), "2.4 and 2.5"),
        (piecewise(50, [30], [0.1, 0.05]), "2.4 and 2.5"),
        (piecewise(20, [10], [0.1, 0.01]), "2.4 and 2.5"),
        (piecewise(20, [30], [0.2, 0.02]), "2.4 and 2.5"),
    ],
)
@any_run_length
def test_a_file_that_meant_something_else_names_the_release(config, message):
    with pytest.warns(ConfigWarning, match=message) as caught:
        from_config(config, model(), 10)
    assert [warning.message.code for warning in caught].count("old-release") == 1


@pytest.mark.parametrize(
    ("config", "first"),
    [
        (whole.seg(type="SGD"), 0.1),
        (whole.seg(type="sgd", momentum=0.9), 0.1),
        ({**whole.seg(type="sgd", custom_cfg=[]), **seg(type="PolynomialDecay", learning_rate=0.1)}, 0.1),
        (piecewise(120, [30, 60, 90], [0.1, 0.01, 0.001, 0.0001]), 0.1),
        (piecewise(125, [30, 60, 90], [0.1, 0.01, 0.001, 0.0001], warmup_epoch=5), 0),
        (piecewise(20, [25], [0.1, 0.05]), 0.1),
    ],
)
@any_run_length
def test_no_warning_where_the_releases_agree_or_the_file_tells(config, first):
    assert from_config(config, model(), 10)[1]() == first


def test_paddleclas_momentum_exempts_one_dim_only_beside_names():
    with pytest.warns(ConfigWarning, match="unless there is a no_weight_decay_name"):
        config = whole.clas(name="Momentum", weight_decay=0.5, one_dim_param_no_weight_decay=True)
        assert describe(from_config(config, model(), 1)[0])["head.bias"].weight_decay == 0.5


TYPED = {"optimizer": {"type": "Adam"}, "lr_scheduler": {"type": "StepDecay"}, "model": {}}
NAMED = {"optimizer": {"name": "Adam"}, "lr_scheduler": {"name": "Cosine"}, "epochs": 3}


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("PaddleClas before", {"LEARNING_RATE": {}, "OPTIMIZER": {"function": "Momentum"}}),
        ("PaddleOCR before", {"Global": {"epoch_num": 1}, "Optimizer": {"function": "a,b"}}),
        ("PaddleSeg before", {"iters": 9, "optimizer": {}, "learning_rate": {"value": 0.1}}),
        ("PaddleDetection's static", {"max_iters": 9, "LearningRate": {}}),
        ("PASSL or PLSC", {"Global": {"epochs": 1}, "Optimizer": {"name": "AdamW"}, "LRScheduler": {}}),
        ("PASSL,", {**NAMED, "dataloader": {}}),
        ("PaddleGAN", {**NAMED, "snapshot_config": {}}),
        ("Paddle3D", {**TYPED, "iters": 9, "train_dataset": {"type": "KittiMonoDataset"}}),
        ("Paddle3D", {**TYPED, "epochs": 9, "train_dataset": {}}),
        ("PaddleSpeech", {"optim": "adam", "optim_conf": {}, "n_epoch": 3}),
        ("PaddleSpeech", {"optimizer": {"optim": "adam", "learning_rate": 0.1}}),
        ("PaddleX", {"Global": {"model": "PP-LCNet_x1_0", "mode": "train"}, "Train": {"learning_rate": 0.1}}),
        ("PaddleRec", {"runner": {}, "hyper_parameters": {}}),
    ],
)
def test_other_forms_are_named(name, config):
    with pytest.raises(ConfigError, match=f"{name}.* (not supported|--dry-run)") as caught:
        schedule_from_config(config, 10, epochs=1)
    assert caught.value.code == "not-supported"


@pytest.mark.parametrize(
    ("keys", "replaced"),
    [
        ({"Global": {"epochs": 1, "iter_per_epoch": 20, "update_freq": 2}, "Optimizer": {}}, "Clas's Optimizer"),
        ({"Global": {"epoch_num": 1}, "Optimizer": {}}, "OCR's Optimizer"),
        ({"epoch": 1, "LearningRate": {}, "OptimizerBuilder": {}}, "Detection's LearningRate and OptimizerBuilder"),
        ({"iters": 10, "optimizer": {}}, "Seg's optimizer"),
    ],
)
def test_a_section_replaces_the_suites_keys_and_takes_its_length(keys, replaced, write, capsys):
    config = {**keys, "OPTIMIZER": LINE}
    assert schedule_from_config(config, 10).lr_at(5) == 0.5
    main(["check", str(write(json.dumps(config)))])
    assert f"replaces Paddle{replaced}" in capsys.readouterr().out


def test_the_suites_length_wins_over_one_beside_the_section():
    with pytest.warns(ConfigWarning, match="epochs: differs from epoch,"):
        assert (
            schedule_from_config({"epochs": 2, "epoch": 1, "architecture": "A", "OPTIMIZER": LINE}, 10).lr_at(5) == 0.5
        )
    with pytest.raises(ConfigError, match="needs the length"):
        schedule_from_config({"epoch": 1, "OPTIMIZER": LINE}, 10)
