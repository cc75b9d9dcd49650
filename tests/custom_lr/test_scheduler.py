import copy
import json
import pickle
from pathlib import Path

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ConfigError, build_lr, custom_lr, schedule_from_config

from ..support import close, rates
from .catalogue import ARGUMENTS, config_of

STATE_V1 = json.loads(Path(__file__).with_name("state_v1.json").read_text())
PER_EPOCH = {"name": "ExponentialDecay", "learning_rate": 1.0, "gamma": 0.5}


def warm_plateau(rate=1.0):
    plateau = {"name": "ReduceOnPlateau", "learning_rate": rate, "factor": 0.5, "patience": 1}
    warm_up = {"name": "LinearWarmup", "iter_step": True, "warmup_steps": 5, "start_lr": 0, "end_lr": rate}
    return build_lr({**warm_up, "learning_rate": plateau}, 10)


def observed_rates(scheduler, count):
    seen = []
    for _ in range(count):
        seen += rates(scheduler, 1)
        scheduler.observe(scheduler.last_epoch % 7)
    return seen


def test_the_catalogue_is_complete():
    assert set(ARGUMENTS) == set(custom_lr.__all__)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_lr_at_equals_stepping_and_changes_nothing(name):
    scheduler = build_lr(config_of(name), 5)
    assert isinstance(scheduler, paddle.optimizer.lr.LRScheduler)
    previewed = [scheduler.lr_at(n) for n in reversed(range(60))][::-1]
    assert rates(scheduler, 60) == previewed == [scheduler.lr_at(n) for n in range(60)]
    assert all(type(rate) is float for rate in previewed)


@pytest.mark.parametrize("name", ARGUMENTS)
@given(stop=st.integers(0, 60))
def test_resumes_from_a_state_and_from_a_pickle(name, stop):
    running, restored = build_lr(config_of(name), 5), build_lr(config_of(name), 5)
    observed_rates(running, stop)
    restored.set_state_dict(json.loads(json.dumps(running.state_dict())))
    copies = [restored, pickle.loads(pickle.dumps(running)), copy.deepcopy(running)]
    assert [observed_rates(duplicate, 20) for duplicate in copies] == [observed_rates(running, 20)] * 3


@pytest.mark.parametrize("name", sorted(set(ARGUMENTS) - {"MultiplicativeDecay"}))
def test_a_distant_step_needs_no_replay(name):
    assert 0 <= build_lr(config_of(name), 5).lr_at(10**15) <= 1


def test_last_epoch_moves_the_start_of_lr_at_too():
    scheduler = custom_lr.ExponentialDecay(1.0, 0.5, last_epoch=1)
    assert [scheduler.lr_at(0), scheduler.lr_at(1)] == rates(scheduler, 2) == [0.25, 0.125]


def test_version_1_loads_whole():
    scheduler = warm_plateau()
    scheduler.set_state_dict(STATE_V1)
    assert scheduler.state_dict() == STATE_V1
    scheduler.observe(0.6)
    assert scheduler() == 0.125


def test_a_restored_plateau_follows_a_new_base_rate():
    scheduler = warm_plateau(rate=4.0)
    scheduler.set_state_dict(STATE_V1)
    assert scheduler() == 1.0


def test_the_state_travels_inside_the_optimizers(tmp_path):
    def optimizer():
        return paddle.optimizer.SGD(warm_plateau(), parameters=paddle.nn.Linear(1, 1).parameters())

    old, new = optimizer(), optimizer()
    old.set_state_dict({"LR_Scheduler": STATE_V1})
    paddle.save(old.state_dict(), str(tmp_path / "run.pdopt"))
    new.set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
    assert new.state_dict()["LR_Scheduler"] == STATE_V1


def test_another_num_iters_keeps_the_fractional_epoch():
    old, new = (build_lr(config_of("CustomWarmupCosineDecay"), num_iters) for num_iters in (10, 20))
    rates(old, 35)
    with pytest.warns(UserWarning, match=r"epoch 3\.5 continues at step 70"):
        new.set_state_dict(old.state_dict())
    assert new() == close(old())


def test_another_clock_keeps_the_epoch():
    per_epoch, per_update = (
        build_lr(PER_EPOCH, 10),
        schedule_from_config({"OPTIMIZER": {"learning_rate": PER_EPOCH}}, 10),
    )
    rates(per_epoch, 3)
    with pytest.warns(UserWarning, match="step 30"):
        per_update.set_state_dict(per_epoch.state_dict())
    rates(per_update, 19)
    with pytest.warns(UserWarning, match="step 4"):
        per_epoch.set_state_dict(per_update.state_dict())
    assert per_epoch() == per_update() == 0.5**4


def test_paddles_state_counts_ticks_of_this_clock():
    paddles, ours = paddle.optimizer.lr.ExponentialDecay(1.0, 0.5), build_lr(PER_EPOCH, 10)
    rates(paddles, 3)
    ours.set_dict(paddles.state_dict())
    assert rates(ours, 3) == rates(paddles, 3)
    with pytest.warns(UserWarning, match="counts epochs and the other updates"):
        schedule_from_config({"OPTIMIZER": {"learning_rate": PER_EPOCH}}, 10).set_state_dict(paddles.state_dict())


def test_paddles_plateau_state_keeps_its_history():
    paddles, ours = (module.ReduceOnPlateau(1.0, patience=1) for module in (paddle.optimizer.lr, custom_lr))
    for _ in range(6):
        paddles.step(1.0)
    ours.set_state_dict(paddles.state_dict())
    ours.step(1.0)
    assert ours() == close(1e-3)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "last_epoch: this key is missing"),
        (STATE_V1 | {"version": 2}, "upgrade"),
        (STATE_V1 | {"last_epoch": -4}, "last_epoch"),
        (STATE_V1 | {"plateaus": [{"reductions": 1}]}, "best"),
        ({"last_epoch": 12.000001, "last_lr": 0.1}, "fractional epochs"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(state, message):
    scheduler = warm_plateau()
    before = scheduler.state_dict()
    with pytest.raises(ConfigError, match=message):
        scheduler.set_state_dict(state)
    assert scheduler.state_dict() == before


@pytest.mark.parametrize("attribute", ["base_lr", "T_max"])
def test_an_assignment_that_would_do_nothing_is_refused(attribute):
    scheduler = custom_lr.CosineAnnealingDecay(0.1, 10)
    with pytest.raises(AttributeError, match="fixed"):
        setattr(scheduler, attribute, 1)
    assert (scheduler.base_lr, scheduler.T_max) == (0.1, 10)


def test_an_override_that_would_do_nothing_is_refused():
    with pytest.raises(TypeError, match="get_lr"):
        type("Doubled", (custom_lr.StepDecay,), {"get_lr": lambda self: 2.0})


def test_verbose_reports_each_rate(capsys):
    custom_lr.ExponentialDecay(1.0, 0.5, verbose=True).step()
    assert capsys.readouterr().out.splitlines()[-1] == "ExponentialDecay: the learning rate at step 1 is 0.5"


def test_a_hand_built_schedulers_state_on_another_clock_warns():
    per_epoch = custom_lr.ExponentialDecay(1.0, 0.5, last_epoch=4)
    with pytest.warns(UserWarning, match="counts epochs and the other updates"):
        schedule_from_config({"OPTIMIZER": {"learning_rate": PER_EPOCH}}, 10).set_state_dict(per_epoch.state_dict())


def test_a_metric_is_not_taken_for_a_step():
    with pytest.raises(TypeError, match="observe"):
        build_lr(PER_EPOCH, 10).step(0.37)
