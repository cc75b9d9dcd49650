import copy
import math

import pytest

from paddle_lr import ConfigError, build_lr, custom_lr, load_config, schedule_from_config

from ..support import close, rates

HALVING = {"name": "ExponentialDecay", "learning_rate": 1.0, "gamma": 0.5}
COSINE = {
    "name": "CustomWarmupCosineDecay",
    "warmup_start_lr": 0,
    "warmup_epochs": 0,
    "cosine_base_lr": 1,
    "max_epoch": 2,
}
LINEAR = {"name": "LinearDecayWithWarmup", "learning_rate": 1.0, "total_steps": 20, "warmup": 0}


def warmed(inner, **keys):
    return {"name": "LinearWarmup", "warmup_steps": 2, "start_lr": 0, "end_lr": 1, "learning_rate": inner, **keys}


def per_update(cfg, num_iters):
    return schedule_from_config({"OPTIMIZER": {"learning_rate": cfg}}, num_iters)


def test_nests_from_the_inside_out_without_changing_the_config():
    cfg = warmed(warmed(HALVING), iter_step=True)
    before = copy.deepcopy(cfg)
    scheduler = build_lr(cfg, 10)
    assert rates(scheduler, 7) == [0, 0.5, 0, 0.5, 1, 0.5, 0.25]
    assert isinstance(scheduler.learning_rate.learning_rate, custom_lr.ExponentialDecay)
    assert cfg == before


@pytest.mark.parametrize("number", [1, 1.0, "1e0"])
def test_a_number_is_a_constant(number):
    assert rates(build_lr(number, 3), 4) == rates(per_update(number, 3), 4) == [1.0] * 4


@pytest.mark.parametrize(
    ("cfg", "iter_step"),
    [
        (HALVING, False),
        (COSINE, False),
        (COSINE | {"iter_step": True}, True),
        (HALVING | {"iter_step": "False"}, False),
        (LINEAR, True),
        (LINEAR | {"iter_step": False}, False),
        ({"name": "cosine"}, True),
        (warmed(COSINE | {"iter_step": True}), False),
    ],
)
def test_the_outermost_flag_is_the_clock(cfg, iter_step):
    assert build_lr(cfg, 4).iter_step is iter_step
    assert per_update(cfg, 4).iter_step is True


def test_the_outer_flag_sends_num_iters_through_the_tree():
    assert build_lr(warmed(COSINE, iter_step=True), 10).lr_at(2 + 10) == close(0.5)


def test_an_inner_only_flag_is_read_at_whole_epochs():
    assert rates(build_lr(warmed(COSINE | {"iter_step": True}), 10), 5) == close([0, 0.5, 1, 0.5, 0])
    assert rates(build_lr(warmed(LINEAR | {"iter_step": True}), 10), 5) == close([0, 0.5, 1, 0.5, 0])


def test_a_written_false_reaches_classes_that_would_count_updates():
    assert build_lr(warmed(LINEAR, iter_step=False), 10).lr_at(2 + 10) == 0.5


def test_clocks_that_disagree_by_default_warn():
    with pytest.warns(UserWarning, match="set iter_step on the outermost"):
        assert build_lr(warmed(LINEAR), 10).lr_at(2 + 1) == 0.5


def test_an_inner_false_cannot_change_the_clock():
    with pytest.warns(UserWarning, match="iter_step: has no effect"):
        assert build_lr(warmed(HALVING | {"iter_step": False}, iter_step=True), 10).lr_at(3) == 0.5


def test_the_runs_num_iters_outranks_the_configs():
    with pytest.warns(UserWarning, match="3 is replaced by the run's 10"):
        assert build_lr(COSINE | {"iter_step": True, "num_iters": 3}, 10).lr_at(10) == close(0.5)


def test_without_iter_step_a_written_num_iters_is_passed_on():
    scheduler = build_lr(COSINE | {"num_iters": 3}, 10)
    assert (scheduler.lr_at(3), scheduler.iter_step, scheduler.num_iters) == (close(0.5), False, 10)


def test_a_per_epoch_schedule_becomes_a_staircase():
    assert rates(per_update(HALVING, 2), 5) == [1, 1, 0.5, 0.5, 0.25]
    assert rates(per_update(HALVING | {"last_epoch": 0}, 2), 3) == [0.5, 0.5, 0.25]


def test_a_metric_takes_effect_in_the_middle_of_a_stair():
    scheduler = per_update({"name": "ReduceOnPlateau", "learning_rate": 1.0, "patience": 0}, 10)
    rates(scheduler, 3)
    scheduler.observe(1)
    scheduler.observe(1)
    assert rates(scheduler, 2) == [0.1, 0.1]


def test_names_are_read_in_any_letter_case():
    assert type(build_lr(HALVING | {"name": "exponentialDECAY"}, 1)) is custom_lr.ExponentialDecay


FILE = """
base: &base
  gamma: 0.5
OPTIMIZER:
  name: SGD
  learning_rate:
    name: LinearWarmup
    warmup_steps: 2
    start_lr: 0
    end_lr: 1e-1
    learning_rate:
      name: PiecewiseDecay
      boundaries:
        - 3
        - 6
      values: [1e-1, 1e-2, 1e-3]
"""
OUTER, INNER = "OPTIMIZER.learning_rate", "OPTIMIZER.learning_rate.learning_rate"


@pytest.mark.parametrize(
    ("old", "new", "line", "key_path", "problem"),
    [
        ("PiecewiseDecay", "PiecewizeDecay", 11, f"{INNER}.name", "did you mean 'PiecewiseDecay'"),
        ("PiecewiseDecay", "[1]", 11, f"{INNER}.name", "unknown scheduler"),
        ("warmup_steps", "warmup_step", 7, f"{OUTER}.warmup_step", "did you mean 'warmup_steps'"),
        ("name: Linear", "Name: Linear", 6, f"{OUTER}.Name", "did you mean 'name'"),
        ("start_lr: 0", "<<: *base", 2, f"{OUTER}.gamma", "unknown key"),
        ("start_lr: 0", "", 5, f"{OUTER}.start_lr", "missing"),
        ("start_lr: 0", "start_lr:", 8, f"{OUTER}.start_lr", "expected a number"),
        ("start_lr: 0", "start_lr: true", 8, f"{OUTER}.start_lr", "expected a number"),
        ("start_lr: 0", "start_lr: {name: default}", 8, f"{OUTER}.start_lr", "expected a number"),
        ("end_lr: 1e-1", "end_lr: -1e-1", 9, f"{OUTER}.end_lr", "negative"),
        ("end_lr: 1e-1", "end_lr: .inf", 9, f"{OUTER}.end_lr", "finite"),
        ("1e-2", ".nan", 15, f"{INNER}.values[1]", "finite"),
        ("- 6", "- 2", 14, f"{INNER}.boundaries[1]", "increasing"),
        (", 1e-3", "", 15, f"{INNER}.values", "2 boundaries need 3 values"),
        (", 1e-3", ", 1e-3, 1e-4", 15, f"{INNER}.values", "2 boundaries need 3 values"),
        ("name: SGD", "name: SGD\n  iter_step: true", 5, "OPTIMIZER.iter_step", "unknown key"),
        ("OPTIMIZER", "Optimiser", 3, "Optimiser", "did you mean 'OPTIMIZER'"),
    ],
)
def test_mistakes_are_located(write, old, new, line, key_path, problem):
    path = write(FILE.replace(old, new))
    with pytest.raises(ConfigError) as caught:
        schedule_from_config(path, 10)
    assert str(caught.value).startswith(f"{path}:{line}: {key_path}: ")
    assert problem in caught.value.problem


@pytest.mark.parametrize("num_iters", [0, -1, 2.5, True, math.nan])
def test_num_iters_must_count_updates(write, num_iters):
    path = write(FILE)
    with pytest.raises(ConfigError) as caught:
        build_lr(load_config(path)["OPTIMIZER"]["learning_rate"], num_iters)
    assert str(caught.value).startswith(f"{path}:5: {OUTER}.num_iters: ")


def test_a_mapping_that_contains_itself():
    cfg = warmed(None)
    cfg["learning_rate"] = cfg
    with pytest.raises(ConfigError, match="contains itself"):
        build_lr(cfg, 1)


def test_a_users_text_reaches_the_terminal_as_text():
    with pytest.raises(ConfigError) as caught:
        build_lr(HALVING | {"\x1b[2J" + "x" * 10**6: 1}, 1)
    assert "\x1b" not in str(caught.value)
    assert len(str(caught.value)) < 500


def test_a_whole_section_is_told_apart_from_its_schedule(write):
    with pytest.raises(ConfigError, match="takes the learning_rate"):
        build_lr(load_config(write(FILE))["OPTIMIZER"], 1)
