"""The length of the run, and where a resumed scheduler stands."""

import pytest
from paddle import nn

from paddle_lr import (
    ConfigError,
    Scheduler,
    build_lr,
    from_config,
    load_checkpoint,
    save_checkpoint,
    schedule_from_config,
)

from ..suites.samples import WHOLE_FILES
from ..support import any_run_length, close

LINEAR = {"name": "WarmupLinear", "learning_rate": 1}
HALVING = {"name": "StepDecay", "learning_rate": 1, "step_size": 1, "gamma": 0.5}


def whole(rate=LINEAR, **top):
    return {**top, "OPTIMIZER": {"name": "SGD", "learning_rate": rate}}


@pytest.mark.parametrize(
    ("top", "arguments"),
    [
        ({"max_steps": 20}, {}),
        ({"max_steps": "2e1"}, {"num_iters": 3}),
        ({"max_steps": 7, "epochs": 7}, {"max_steps": 20}),
        ({"max_steps": 7}, {"num_iters": 5, "epochs": 4}),
        *(({"max_steps": other, "epochs": 4}, {"num_iters": 5}) for other in (-1, "-1", None)),
        ({"max_steps": "20 steps"}, {}),
    ],
)
def test_the_length_of_the_run(top, arguments):
    scheduler = schedule_from_config(whole(LINEAR | {"warmup": "50%"}, **top), **arguments)
    assert [scheduler.lr_at(step) for step in (5, 10, 15, 20)] == [0.5, 1, 0.5, 0]


@pytest.mark.parametrize("max_steps", [0, -2, "100k", "2 epochs", "10%", 2.5, True, [3]])
def test_a_max_steps_that_is_no_number_of_updates_is_refused(max_steps):
    with pytest.raises(ConfigError, match=r"max_steps: expected a number of updates.*`max_steps: 100000`"):
        schedule_from_config(whole(0.1, max_steps=max_steps), 5)


LENGTHS = {
    "T_max": {"name": "CosineAnnealingDecay", "learning_rate": 1},
    "T_0": {"name": "CosineAnnealingWarmRestarts", "learning_rate": 1},
    "total_steps": {"name": "OneCycleLR", "max_learning_rate": 1},
    "decay_steps": {"name": "PolynomialDecay", "learning_rate": 1},
    "warmup_steps": {"name": "NoamDecay", "d_model": 4},
}


@pytest.mark.parametrize("key", LENGTHS)
@pytest.mark.parametrize("length", [{"epochs": 4}, {"max_steps": 40}])
@any_run_length
def test_a_length_of_five_runs_is_not_taken_for_epochs(key, length):
    rate = LENGTHS[key]
    with pytest.raises(ConfigError, match=f"{key}: .* 20 epochs, but the run has only 4.*`iter_step: true`"):
        schedule_from_config(whole(rate | {key: 20}, **length), 10)
    nested = {"name": "LinearWarmup", "warmup_steps": 1, "start_lr": 0, "end_lr": 1, "learning_rate": rate | {key: 20}}
    with pytest.raises(ConfigError, match=f"learning_rate.learning_rate.{key}"):
        schedule_from_config(whole(nested, **length), 10)
    for meant in ({key: 19}, {key: "20 epochs"}, {key: 20, "iter_step": False}, {key: 20, "iter_step": True}):
        assert schedule_from_config(whole(rate | meant, **length), 10).lr_at(15) > 0


def test_max_steps_beside_epochs_is_refused(write):
    path = write("epochs: 4\nmax_steps: 100\nOPTIMIZER: {learning_rate: {name: WarmupLinear, learning_rate: 1}}")
    with pytest.raises(ConfigError, match="yaml:2: max_steps: gives the length of the run, and so does `epochs`"):
        schedule_from_config(path, 5)
    with pytest.raises(ConfigError, match="only one"):
        schedule_from_config(path, 5, epochs=1, max_steps=5)
    with pytest.raises(ConfigError, match="max_steps: must be a whole number"):
        schedule_from_config(path, max_steps=0)


@pytest.mark.parametrize(
    "rate",
    [0.5, {"name": "ReduceOnPlateau", "learning_rate": 0.5}, HALVING | {"iter_step": True}, LINEAR | {"total": 2}],
)
def test_num_iters_is_not_needed_where_nothing_counts_epochs(rate):
    assert schedule_from_config(whole(rate, epochs=3)).lr_at(1) == build_lr(rate).lr_at(1) == 0.5


@pytest.mark.parametrize(
    "config",
    [
        whole(epochs=3),
        whole(HALVING, max_steps=9),
        whole(LINEAR | {"warmup": "1 epoch"}, max_steps=9),
        whole({"name": "CustomWarmupCosineStepDecay", "iter_step": True, "warmup_iters": 1}, max_steps=9),
    ],
)
def test_what_counts_epochs_asks_for_num_iters(config):
    with pytest.raises(ConfigError, match="pass num_iters"):
        schedule_from_config(config)


@pytest.mark.parametrize("suite", ["PaddleClas", "PaddleOCR", "PaddleDetection", "PaddleSeg"])
@any_run_length
def test_max_steps_sets_the_length_of_a_suites_run(write, suite):
    path = write(WHOLE_FILES[suite])
    by_steps, by_epochs = schedule_from_config(path, 10, max_steps=70), schedule_from_config(path, 10, epochs=7)
    assert list(map(by_steps.lr_at, range(70))) == list(map(by_epochs.lr_at, range(70)))


@pytest.mark.filterwarnings("ignore:the current config", "ignore::paddle_lr.ConfigWarning")
@pytest.mark.parametrize(
    ("top", "num_iters", "rate"),
    [
        ({"max_steps": 20}, 10, 0.75),
        ({"max_steps": 50}, None, 0.9),
        ({"epochs": 4}, 10, 0.75),
        ({"epochs": 8}, 10, 0.875),
    ],
)
def test_a_resume_keeps_the_step_or_the_epoch(tmp_path, top, num_iters, rate):
    model = nn.Linear(1, 1)
    optimizer, scheduler = from_config(whole(**dict.fromkeys(top, 20 if "max_steps" in top else 4)), model, 5)
    scheduler.step(5)
    save_checkpoint(tmp_path, model=model, optimizer=optimizer)
    optimizer, scheduler = from_config(whole(**top), model, num_iters)
    load_checkpoint(tmp_path, model=model, optimizer=optimizer)
    model.bias.sum().backward()
    optimizer.step()
    assert (scheduler.last_epoch, -model.bias.item()) == (5 if "max_steps" in top else 10, pytest.approx(rate))


def test_paddlesegs_iters_keep_the_step(write):
    first, second = (schedule_from_config(write(WHOLE_FILES["PaddleSeg"]), num_iters) for num_iters in (10, 20))
    first.step(15)
    second.set_state_dict(first.state_dict())
    assert second() == close(first())


def test_a_state_that_counts_epochs_goes_on_at_the_same_update():
    first, second = build_lr(HALVING, 5), schedule_from_config(whole(max_steps=20), 8)
    first.step(2)
    second.set_state_dict(first.state_dict())
    assert second.last_epoch == 10


def test_a_scheduler_shows_where_it_stands():
    config = whole(HALVING)
    config["OPTIMIZER"]["groups"] = {"all": {"params": "*"}}
    schedulers = build_lr(HALVING, 2), schedule_from_config(config, 2)
    for scheduler in schedulers:
        assert isinstance(scheduler, Scheduler)
        scheduler.step(2)
    expected = ["<StepDecay at epoch 2: learning rate 0.25>", "<StepDecay at step 2: learning rate 0.5>"]
    assert list(map(repr, schedulers)) == expected
