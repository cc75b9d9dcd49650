"""Each test is a case that Paddle's own scheduler gets wrong."""

import math
import pickle

import numpy as np
import paddle
import pytest

from paddle_lr import ConfigError, custom_lr

from ..support import close, rates


def test_a_cosine_that_starts_midway():
    assert custom_lr.CosineAnnealingDecay(0.1, 100, last_epoch=49)() == close(0.05)


def test_a_jump_along_a_line():
    scheduler = custom_lr.LinearLR(0.1, 100)
    scheduler.step(50)
    assert scheduler() == close(0.2 / 3)


def test_restarts_resume_from_a_state():
    running, restored = (custom_lr.CosineAnnealingWarmRestarts(0.1, 4, 2) for _ in range(2))
    rates(running, 7)
    restored.set_state_dict(running.state_dict())
    assert rates(restored, 20) == rates(running, 20)


def test_a_finished_cosine_follows_a_doubled_length():
    finished, longer = custom_lr.CosineAnnealingDecay(0.1, 10), custom_lr.CosineAnnealingDecay(0.1, 20)
    rates(finished, 10)
    longer.set_state_dict(finished.state_dict())
    assert rates(longer, 2) == close([0.05, 0.05 * (1 + math.cos(math.pi * 11 / 20))])


def test_a_restored_schedule_follows_a_new_base_rate():
    old, new = custom_lr.CosineAnnealingDecay(0.1, 10), custom_lr.CosineAnnealingDecay(0.4, 10)
    rates(old, 5)
    new.set_state_dict(old.state_dict())
    assert new() == close(0.2)


def test_a_plateau_under_a_warm_up_sees_metrics_and_not_steps():
    scheduler = custom_lr.LinearWarmup(custom_lr.ReduceOnPlateau(0.1, patience=0), 2, 0, 0.1)
    assert rates(scheduler, 30) == close([0, 0.05] + [0.1] * 28)
    scheduler.observe(paddle.to_tensor([1.0]))
    scheduler.observe(np.array([2.0]))
    assert scheduler() == close(0.01)
    with pytest.raises(TypeError, match="observe"):
        scheduler.step(0.5)


def test_paddles_own_plateau_is_refused_under_a_warm_up():
    with pytest.raises(ConfigError, match=r"custom_lr\.ReduceOnPlateau"):
        custom_lr.LinearWarmup(paddle.optimizer.lr.ReduceOnPlateau(0.1), 2, 0, 0.1)


def test_a_first_metric_of_nan_does_not_become_the_best():
    scheduler = custom_lr.ReduceOnPlateau(0.1, patience=1)
    for metric in (math.nan, 3, 2, 1):
        scheduler.step(metric)
    assert scheduler() == 0.1


def test_a_negative_metric_that_stands_still_is_a_plateau():
    scheduler = custom_lr.ReduceOnPlateau(0.1, patience=1)
    for _ in range(3):
        scheduler.step(-5.0)
    assert scheduler() == close(0.01)


def test_no_warm_up_and_integer_rates():
    for scheduler in (custom_lr.LinearWarmup(1, 0, 0, 1), custom_lr.NoamDecay(1, 0, 1)):
        assert rates(scheduler, 2) == [1.0, 1.0]
        assert type(scheduler()) is float


def test_one_cycle_holds_past_its_end():
    assert rates(custom_lr.OneCycleLR(0.1, 10, anneal_strategy="linear"), 30)[9:] == [1e-4] * 21


@pytest.mark.parametrize(
    ("name", "peak", "key"),
    [
        ("PolynomialDecay", 2e-5, "end_lr"),
        ("PolynomialDecay", 1e-4, "end_lr"),
        ("OneCycleLR", 5e-5, "end_learning_rate"),
        ("PolyDecayWithWarmup", 1e-7, "lr_end"),
    ],
)
def test_an_unwritten_end_must_be_below_the_start(name, peak, key):
    warmup = {"warmup": 0} if "Warmup" in name else {}
    with pytest.raises(ValueError, match=f"{key}: is not written.*write `{key}: 0`"):
        getattr(custom_lr, name)(peak, 100, **warmup)
    assert getattr(custom_lr, name)(peak, 100, **warmup, **{key: 0}).lr_at(100) == 0


def test_a_decay_that_rises_warns_and_keeps_paddles_rates():
    with pytest.warns(UserWarning, match="end_lr: the learning rate rises"):
        scheduler = custom_lr.PolynomialDecay(5e-5, 10, end_lr=1e-4)
    assert rates(scheduler, 12) == close(rates(paddle.optimizer.lr.PolynomialDecay(5e-5, 10), 12))


def test_a_lambda_decay_with_a_warm_up_pickles():
    scheduler = custom_lr.LinearSchedulerWarmup(0.1, 2, 4)
    assert isinstance(scheduler, custom_lr.LambdaDecay)
    assert isinstance(scheduler, paddle.optimizer.lr.LambdaDecay)
    assert rates(pickle.loads(pickle.dumps(scheduler)), 6) == close([0, 0.05, 0.1, 0.05, 0, 0])


def test_a_multiplicative_decay_asks_for_each_factor_once():
    asked = []
    scheduler = custom_lr.MultiplicativeDecay(0.1, lambda step: asked.append(step) or 1.0)
    for _ in range(1000):
        scheduler.step()
        scheduler.lr_at(3)
    assert asked == list(range(1, 1001))


def test_halving_triangles_outlast_a_thousand_cycles():
    assert custom_lr.CyclicLR(0.1, 0.5, 1, mode="triangular2").lr_at(5001) == 0.1
