"""Rates at 10 updates an epoch, worked out from each suite's rules."""

import math

import pytest

from paddle_lr import ConfigError, ConfigWarning, schedule_from_config

from ..support import any_run_length, close
from .samples import WHOLE_FILES


def clas(epochs=10, /, **lr):
    return {"Global": {"epochs": epochs}, "Optimizer": {"lr": lr}}


def ocr(epochs=10, **lr):
    return {"Global": {"epoch_num": epochs}, "Optimizer": {"lr": lr}}


def detection(*schedulers):
    return {"epoch": 10, "LearningRate": {"base_lr": 1.0, "schedulers": list(schedulers)}}


def seg(**lr):
    return {"iters": 100, "lr_scheduler": lr}


def cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


ONE = {"learning_rate": 1.0}
RAMP = {"name": "LinearWarmup", "steps": 20, "start_factor": 0.5}
CYCLE = {"base_learning_rate": 1, "max_learning_rate": 3, "step_size_up": 4}
SCHEDULES = [
    (clas(**ONE), {0: 1, 99: 1}),
    (clas(name="ConstLR", warmup_epoch=0.25, warmup_start_lr=0.5, **ONE), {1: 0.75, 2: 1}),
    (clas(name="Cosine", warmup_epoch=2, eta_min="1e-1", **ONE), {10: 0.5, 60: 0.55}),
    (clas(name="Cosine", warmup_epoch=20, **ONE), {50: 0.5, 150: 1}),
    (clas(name="Cosine", warmup_epoch=2, by_epoch=True, **ONE), {9: 0, 19: 0.5, 69: 0.5}),
    (clas(name="Linear", warmup_epoch=2, power=2, **ONE), {60: 0.25}),
    (clas(name="Piecewise", decay_epochs=[2.51], values=[1, 0.1], warmup_epoch=1), {35: 1, 36: 0.1}),
    (clas(name="Piecewise", decay_epochs=[3], values=[1, 0.1], by_epoch=True, last_epoch=0), {19: 1, 20: 0.1}),
    (clas(name="Step", step_size=2.48, gamma=0.5, **ONE), {23: 1, 24: 0.5, 48: 0.25}),
    (clas(name="MultiStepDecay", milestones=[3], **ONE), {29: 1, 30: 0.1}),
    (clas(name="Cyclic", **CYCLE), {2: 2, 4: 3, 8: 1}),
    (clas(name="OneCycleLR", max_learning_rate=1), {0: 0.04, 29: 1, 99: 1e-10}),
    (clas(name="CosineFixmatch", num_warmup_steps=20, num_cycles=1, **ONE), {10: 0.5, 40: math.sqrt(0.5), 80: 0}),
    (ocr(warmup_epoch=1, **ONE), {5: 0.5, 50: 1}),
    (ocr(name="Cosine", warmup_epoch=2, **ONE), {70: 0.5}),
    (ocr(name="LinearWarmupCosine", warmup_steps=4, start_lr=0.5, min_lr=0, **ONE), {2: 0.75, 54: 0.5}),
    (ocr(name="Linear", end_lr=0.5, **ONE), {50: 0.75}),
    (ocr(name="DecayLearningRate", factor=2, **ONE), {50: 0.25}),
    (ocr(name="Step", step_size=2, gamma=0.5, warmup_epoch=1, **ONE), {29: 1, 30: 0.5}),
    (ocr(name="OneCycle", max_lr=1), {0: 0.04, 29: 1, 99: 4e-6}),
    (ocr(name="CyclicalCosine", cycle=2, **ONE), {10: 0.5, 20: 1}),
    (ocr(400, name="TwoStepCosine", warmup_epoch=1, **ONE), {2010: 0, 2011: cosine(2001 / 4000)}),
    (ocr(400, name="TwoStepCosine", **ONE), {1000: 0.5, 3000: 0}),
    ({"epoch": 12, "LearningRate": {}}, {0: 0.01 / 3, 499: 0.01 * (1 - 2 / 3 / 500), 500: 1e-4}),
    (detection({"name": "PiecewiseDecay", "gamma": 0.5, "milestones": [1, 4]}, RAMP), {10: 0.75, 20: 0.5, 40: 0.05}),
    (detection({"name": "PiecewiseDecay", "milestones": [3], "values": [2, 3], "use_warmup": False}), {0: 2, 30: 3}),
    (detection({"name": "PiecewiseDecay", "milestones": [0, 4]}, RAMP), {10: 0.75, 20: 0.1}),
    (detection({"name": "CosineDecay", "max_epochs": 6}, RAMP), {40: 0.5, 59: cosine(39 / 40), 99: cosine(39 / 40)}),
    (detection({"name": "CosineDecay", "max_epochs": 4, "use_warmup": False}), {40: 0, 80: 1}),
    (
        detection(
            {"name": "CosineDecay", "max_epochs": 10, "min_lr_ratio": 0.2, "last_plateau_epochs": 2},
            {"name": "ExpWarmup", "epochs": 2},
        ),
        {10: 0.25, 50: 0.6, 80: 0.2},
    ),
    (seg(type="PolynomialDecay", power=1, end_lr=1e-4, **ONE), {50: 0.50005}),
    (seg(type="MultiStepDecay", milestones=[30], warmup_iters=10, warmup_start_lr=0, **ONE), {5: 0.5, 39: 1, 40: 0.1}),
]


@pytest.mark.parametrize(("config", "expected"), SCHEDULES)
@any_run_length
def test_rates(config, expected):
    scheduler = schedule_from_config(config, 10)
    assert [scheduler.lr_at(step) for step in expected] == close(list(expected.values()))


@pytest.mark.parametrize(
    ("config", "message", "expected"),
    [
        (
            clas(70, name="Piecewise", decay_epochs=[1], values=[3, 2], **ONE),
            "ignores decay_epochs",
            {299: 1, 600: 0.01},
        ),
        (clas(name="Linear", warmup_epoch=0.4, by_epoch=True, **ONE), "warms up for 4 epochs", {20: 0.5}),
        (clas(name="Cosine", epochs=99, **ONE), r"lr\.epochs: PaddleClas ignores", {50: 0.5}),
        (clas(name="Cosine", warmup_epochs=2, **ONE), "did you mean 'warmup_epoch'", {0: 1}),
        (clas(name="Constant", warmup_epoch=2, **ONE), "warmup_epoch: PaddleClas ignores", {0: 1}),
        (
            {**clas(name="Cosine", **ONE), "Global": {"epochs": 2, "iter_per_epoch": 8, "update_freq": 2}},
            "to 4",
            {4: 0.5},
        ),
        (ocr(name="Cosine", eta_min=0.5, **ONE), "eta_min: PaddleOCR ignores", {50: 0.5}),
        (ocr(name="Piecewise", decay_epochs=[1], values=[3, 2, 1]), "Paddle skips some", {10: 1}),
        (detection({"name": "CosineDecay", "use_warmup": False}, RAMP), r"schedulers\[1\]: .* ignores", {0: 1}),
        (detection({"name": "PiecewiseDecay", "milestones": [3]}, RAMP), "takes the last; give 1", {29: 1, 30: 0.01}),
        (detection({"name": "CosineDecay"}, {**RAMP, "epochs": 1}), "steps: .* beside epochs", {10: 1}),
        (detection({"name": "CosineDecay"}, {**RAMP, "epochs": 1, "epochs_first": False}), "epochs: ", {10: 0.75}),
    ],
)
@any_run_length
def test_quirks_are_kept_and_reported(config, message, expected):
    with pytest.warns(ConfigWarning, match=message):
        scheduler = schedule_from_config(config, 10)
    assert [scheduler.lr_at(step) for step in expected] == close(list(expected.values()))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (clas(name="Cosin", **ONE), r"Optimizer\.lr\.name: unknown PaddleClas schedule .*'Cosine'"),
        (clas(name="Piecewise", decay_epochs=[1, 2], values=[1, 0.1]), r"Optimizer\.lr\.values: 2 boundaries need 3"),
        (
            clas(name="Piecewise", decay_epochs=[2, 1], values=[3, 2, 1]),
            r"lr\.decay_epochs\[1\]: must be in increasing",
        ),
        (clas(name="Cyclic", size=3, **CYCLE), r"lr\.size: unknown key"),
        (ocr(name="Cosine", learning_rate=-1), r"Optimizer\.lr\.learning_rate: must not be negative"),
        ({"Global": {}, "Optimizer": {"lr": ONE}}, r"Global\.epochs: this key is missing"),
        ({"Global": {"epochs": 1, "epoch_num": 1}, "Optimizer": {}}, "both PaddleClas and PaddleOCR"),
        ({"Global": {"epochs": 1}, "Optimizer": [{"SGD": {"lr": ONE}}] * 2}, "building needs a list of one"),
        (detection({"name": "CosineDecay"}), "a decay and then a warm-up"),
        (detection({"name": "PiecewiseDecay", "values": [3, 2, 1]}, RAMP), "cannot combine values with a warm-up"),
        (detection({"name": "CosineDecay", "max_epoch": 3}, RAMP), r"schedulers\[0\]\.max_epoch: unknown key"),
        (seg(type="StepDecay", **ONE), r"lr_scheduler\.step_size: this key is missing"),
        (seg(type="PolynomialDecay", warmup_iters=5, **ONE), "warmup_start_lr: this key is missing"),
        (seg(type="PolynomialDecay", iter_step=False, **ONE), "iter_step: PaddleSeg has no such key"),
        ({"_base_": "other.yml", **seg()}, "pass its path"),
    ],
)
def test_errors_name_the_suites_own_key(config, message):
    with pytest.raises(ConfigError, match=message):
        schedule_from_config(config, 10)


@pytest.mark.parametrize("suite", ["PaddleClas", "PaddleSeg"])
def test_the_callers_epochs_outrank_the_files(write, suite):
    scheduler = schedule_from_config(write(WHOLE_FILES[suite]), 10, epochs=20)
    assert scheduler.lr_at(110) == close(0.05)


def test_a_plateau_follows_metrics():
    scheduler = schedule_from_config(clas(name="ReduceOnPlateau", mode="max", patience=0, by_epoch=True, **ONE), 10)
    for metric in (2, 1):
        scheduler.observe(metric)
    assert scheduler() == 0.1


def test_a_key_that_is_written_twice_warns(write):
    with pytest.warns(ConfigWarning, match=r"config\.yaml:10: .* ignores the one on line 9"):
        schedule_from_config(
            write(WHOLE_FILES["PaddleClas"].replace("    warmup", "    warmup_epoch: 1\n    warmup")), 10
        )


def test_paddleseg_keeps_its_default_end_even_above_the_start():
    with pytest.warns(ConfigWarning, match="rises|release 2.7"):
        scheduler = schedule_from_config(seg(type="PolynomialDecay", learning_rate=2e-5, power=1))
    assert scheduler.lr_at(50) == pytest.approx(6e-5)
