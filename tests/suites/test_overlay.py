"""A section without `name`, in a suite's file."""

import paddle
import pytest
import yaml
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning, describe, from_config, group_lrs, load_config, schedule_from_config
from paddle_lr.cli.main import main

from .samples import WHOLE_FILES

SUITES = [suite for suite in WHOLE_FILES if suite != "ours"]
SEG = {
    "iters": 10,
    "optimizer": {
        "type": "SGD",
        "weight_decay": 0.5,
        "custom_cfg": [{"name": "norm", "weight_decay_mult": 0}, {"name": "backbone", "lr_mult": 0.1}],
    },
    "lr_scheduler": {"type": "ExponentialDecay", "learning_rate": 0.1, "gamma": 1},
}


def model():
    backbone = nn.LayerDict({"conv": nn.Linear(1, 1, bias_attr=False), "norm": nn.Linear(1, 1, bias_attr=False)})
    return nn.LayerDict({"backbone": backbone, "head": nn.Linear(1, 1, bias_attr=False)})


def moves(config):
    """How far one update moves each weight, from 1 and with a gradient of 1."""
    net = model()
    optimizer, _ = from_config(config, net, 10)
    for parameter in net.parameters():
        parameter.set_value(paddle.ones([1, 1]))
    sum(parameter.sum() for parameter in net.parameters()).backward()
    optimizer.step()
    return pytest.approx([1 - parameter.item() for parameter in net.parameters()], abs=1e-6)


@pytest.mark.parametrize("suite", SUITES)
def test_a_number_sets_the_peak_and_keeps_the_shape(write, suite):
    config = load_config(write(WHOLE_FILES[suite]))
    plain = schedule_from_config(config, 10)
    optimizer, lowered = from_config({**config, "OPTIMIZER": {"learning_rate": 0.003, "fused": True}}, model(), 10)
    assert list(map(lowered.lr_at, range(100))) == pytest.approx([0.03 * plain.lr_at(step) for step in range(100)])
    assert type(optimizer).__module__.startswith("paddle_lr.optim.rules")


@pytest.mark.parametrize("suite", SUITES)
def test_a_key_replaces_the_hosts_and_check_has_no_finding(write, suite, capsys):
    path = write(
        WHOLE_FILES[suite] + "OPTIMIZER: {weight_decay: 0.25, learning_rate: {name: WarmupLinear, learning_rate: 1}}"
    )
    optimizer, scheduler = from_config(path, model(), 10)
    assert (describe(optimizer)["head.weight"].weight_decay, scheduler.lr_at(25)) == (0.25, 0.75)
    assert main(["check", "--strict", str(path)]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ({}, [0.015, 0.1, 0.15]),
        ({"new": {"params": "*"}}, [0.015, 0.1, 0.15]),
        ({"new": {"params": "*", "weight_decay": 1}}, [0.02, 0.2, 0.2]),
        ({"new": {"params": "backbone.*", "learning_rate": 0.2}}, [0.3, 0.2, 0.15]),
        ({"new": {"params": "*", "optimizer": "Momentum"}}, [0.015, 0.1, 0.15]),
        ({"backbone": {"params": "backbone.*", "frozen": True}}, [0, 0, 0.15]),
        ({"backbone": {"weight_decay": 1}}, [0.02, 0.1, 0.15]),
    ],
)
def test_a_parameter_keeps_what_its_new_group_does_not_write(write, capsys, groups, expected):
    config = {**SEG, "OPTIMIZER": {"groups": groups}}
    assert moves(config) == expected
    main(["convert", str(write(yaml.safe_dump(config, sort_keys=False)))])
    assert moves(yaml.safe_load(capsys.readouterr().out)) == expected


def test_a_new_group_does_not_change_which_gradients_share_a_norm():
    clip = {"grad_clip_cfg": {"name": "ClipGradByGlobalNorm", "clip_norm": 0.5}}
    config = {**SEG, "optimizer": SEG["optimizer"] | clip}
    for fused in (False, True):
        assert moves({**config, "OPTIMIZER": {"fused": fused, "groups": {"new": {"params": "*"}}}}) == [0.01, 0.05, 0.1]


def test_layer_decay_counts_the_layers_that_a_new_group_takes():
    net = nn.LayerDict({"blocks": nn.LayerList(nn.Linear(1, 1, bias_attr=False) for _ in range(3))})
    layers = {"params": "*", "layer_decay": {"rate": 0.5, "numbered": "blocks"}}
    new = {"params": "blocks.2.*", "inherit": True, "weight_decay": 0.1}

    def rates(groups):
        optimizer, _ = from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 1, "groups": groups}}, net)
        return [row.learning_rate for row in describe(optimizer).values()]

    assert rates({"new": new, "layers": layers}) == rates({"layers": layers}) == [0.125, 0.25, 0.5]


def test_a_mistake_in_the_section_is_an_error_at_its_line(write):
    path = write(WHOLE_FILES["PaddleOCR"] + "OPTIMIZER:\n  fussed: true\n")
    with pytest.raises(ConfigError, match=r"config.yaml:12: OPTIMIZER.fussed: unknown key .*'fused'"):
        schedule_from_config(path, 10)


def test_a_schedule_of_the_section_needs_nothing_that_the_host_cannot_give():
    config = {**SEG, "lr_scheduler": {}, "OPTIMIZER": {"learning_rate": {"name": "WarmupLinear", "learning_rate": 1}}}
    with pytest.warns(ConfigWarning, match="only the schedule is translated"):
        assert schedule_from_config(config).lr_at(5) == 0.5


def test_a_number_in_an_option_sets_the_peak_of_a_sections_own_schedule(write, capsys):
    words = ["--iters-per-epoch", "10", "--format", "csv", "-o", "OPTIMIZER.learning_rate=0.5"]
    main(["show", str(write(WHOLE_FILES["ours"])), *words])
    rows = capsys.readouterr().out.splitlines()
    assert (rows[1], rows[11]) == ("0,0,0.0,0.0", "10,1,0.5,5.0")


@pytest.mark.parametrize(
    "rate",
    [
        {"type": "ExponentialDecay", "gamma": 0.9},
        {"type": "NaturalExpDecay", "gamma": 0.1},
        {"type": "StepDecay", "step_size": 8},
        {"type": "MultiStepDecay", "milestones": [8, 20]},
        {"type": "CosineAnnealingDecay", "T_max": 36, "warmup_iters": 4, "warmup_start_lr": 0},
    ],
    ids=lambda rate: rate["type"],
)
def test_with_accumulate_paddlesegs_schedule_keeps_its_course_over_the_batches(rate):
    config = {**SEG, "iters": 40, "lr_scheduler": {"learning_rate": 0.1, **rate}}
    by_batch, by_update = (schedule_from_config(config | keys) for keys in ({}, {"OPTIMIZER": {"accumulate": 4}}))
    assert list(map(by_update.lr_at, range(10))) == pytest.approx(list(map(by_batch.lr_at, range(0, 40, 4))))


def test_an_inherited_rate_is_the_one_that_is_logged_and_none_can_follow_it():
    groups = {"late": {"params": "backbone.conv.*", "frozen": "2 steps"}}
    optimizer, scheduler = from_config({**SEG, "OPTIMIZER": {"groups": groups}}, model())
    assert group_lrs(optimizer)["late"] == 0
    scheduler.step(2)
    assert group_lrs(optimizer)["late"] == pytest.approx(0.01)
    groups["head"] = {"params": "head.*", "learning_rate": {"ref": "late"}}
    with pytest.raises(ConfigError, match="no one rate to follow"):
        from_config({**SEG, "OPTIMIZER": {"groups": groups}}, model())


@pytest.mark.parametrize("text", [WHOLE_FILES["PaddleOCR"], WHOLE_FILES["ours"]], ids=["added", "named"])
def test_of_two_options_for_the_rate_the_later_wins(write, text):
    options = ["OPTIMIZER.learning_rate=0.001", "OPTIMIZER.learning_rate={name: WarmupLinear, learning_rate: 0.5}"]
    for order, rate in ((options, 0.5), (options[::-1], 0.001)):
        assert schedule_from_config(load_config(write(text), order), 10)() == pytest.approx(rate)


def test_an_option_that_the_section_hides_is_refused(write):
    path = write(WHOLE_FILES["PaddleClas"] + "OPTIMIZER: {learning_rate: 0.5}")
    assert load_config(path, ["Optimizer.lr.warmup_epoch=1"])
    with pytest.raises(ConfigError, match="would have no effect"):
        load_config(path, ["Optimizer.lr.learning_rate=1"])
