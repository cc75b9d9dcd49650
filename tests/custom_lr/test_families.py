import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ConfigError, build_lr, custom_lr

from ..support import close, rates
from .catalogue import PADDLENLP, config_of

lengths = st.integers(0, 20) | st.floats(0, 20)


@pytest.mark.filterwarnings("ignore:warmup_steps")
@given(lengths, lengths)
def test_linear_scheduler_warmup_follows_its_formula(warmup, total):
    def factor(step):
        return step / max(1, warmup) if step < warmup else max(0, (total - step) / max(1, total - warmup))

    assert rates(custom_lr.LinearSchedulerWarmup(0.3, warmup, total), 25) == close([0.3 * factor(s) for s in range(25)])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CustomWarmupCosineDecay", {0: 0.1, 5: 0.05 + 0.125 * (1 + math.sqrt(0.5)), 20: 0.25, 40: 0, 60: 0.25}),
        ("CustomWarmupPiecewiseDecay", {0: 0.1, 5: 0.3, 24: 0.5, 25: 0.05}),
        ("CustomPiecewiseDecay", {8: 0.5, 9: 0.1}),
        ("CustomWarmupCosineStepDecay", {0: 3e-6, 3: 3e-5 * 0.46, 20: 1.5e-5, 24: 1.5e-5}),
        ("CustomWarmupAdjustDecay", {0: 0.25, 9: 0.7, 10: 0.5, 20: 0.05, 30: 0.005}),
        ("default", {0: 0.5, 999: 0.5}),
        ("warmup_linear", {0: 0, 3: 0.5 / 3, 99: 0.5}),
        ("clr", {0: 0.1, 4: 0.5, 6: 0.3, 8: 0.1}),
        ("sgdr", {2: 0.5, 4: 1, 8: 0.5, 12: 1}),
        ("composite", {4: 0.8, 5: 1, 7: 0.5, 9: 1}),
        ("piecewise", {9: 0.5, 10: 0.1}),
        ("zaremba", {3: 1, 4: 0.5, 10: 0.25}),
        ("cosine", {10: 0.55, 99: 0.1}),
        ("invtime", {2: 1, 5: 1 / 1.05}),
        ("exponential", {1: 0.5 ** (1 / 3), 6: 0.25}),
    ],
)
def test_rates_at_landmarks(name, expected):
    scheduler = build_lr(config_of(name), num_iters=5)
    assert {step: scheduler.lr_at(step) for step in expected} == close(expected)


def test_boundaries_are_exact_where_floats_are_not():
    assert custom_lr.CustomWarmupAdjustDecay(1.0, 0, 0.5, [0.07], num_iters=100).lr_at(7) == 0.5
    assert custom_lr.ConstScheduleWithWarmup(1.0, 0.29, 100).lr_at(28) == close(28 / 29)
    assert custom_lr.ConstScheduleWithWarmup(1.0, 1 / 3, 300).lr_at(99) == close(0.99)
    assert custom_lr.CosineDecayWithWarmup(1.0, 49, 0, True, 49.0).lr_at(1) == 1.0


@pytest.mark.nlp
@pytest.mark.filterwarnings("ignore:.*leaves nothing")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *[(name, {}) for name in PADDLENLP],
        ("CosineDecayWithWarmup", {"num_cycles": 2}),
        ("CosineDecayWithWarmup", {"with_hard_restarts": True}),
        ("CosineDecayWithWarmup", {"with_hard_restarts": True, "num_cycles": 2.5}),
        ("LinearDecayWithWarmup", {"warmup": 35}),
        ("LinearAnnealingWithWarmupDecay", {"warmup_step": 30}),
        ("CosineAnnealingWithWarmupDecay", {"warmup_step": 0}),
    ],
)
def test_same_rates_as_the_installed_paddlenlp(name, changes):
    from paddlenlp.transformers import optimization

    ours, theirs = (getattr(module, name)(**PADDLENLP[name] | changes) for module in (custom_lr, optimization))
    assert rates(ours, 50) == close(rates(theirs, 50))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("LinearDecayWithWarmup", {"warmup": 100.0}, "warmup: .*share"),
        ("ConstScheduleWithWarmup", {"warmup": 0.1}, "total_steps: .*missing"),
        ("CustomWarmupPiecewiseDecay", {"steps": [2, 5]}, "steps: .*starting with 0"),
        ("CustomWarmupPiecewiseDecay", {"lrs": [1]}, "lrs: 2 steps need 2"),
        ("zaremba", {"decay_rate": None}, "decay_rate: .*missing"),
        ("composite", {"warm": {"name": "cosine"}}, "warm: .*warmup_steps"),
        ("OneCycleLR", {"three_phase": True, "phase_pct": 0.5}, "phase_pct"),
        ("LambdaDecay", {"lr_lambda": "lambda step: 1"}, "lr_lambda: expected a Python function"),
    ],
)
def test_arguments_that_contradict_each_other(name, changes, message):
    with pytest.raises(ConfigError, match=message):
        build_lr(config_of(name) | changes, 5)


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("CustomWarmupPiecewiseDecay", {"gamma": 0.1}, "gamma"),
        ("CustomWarmupPiecewiseDecay", {"lrs": [1, 0.1, 0.01]}, "lrs"),
        ("CustomWarmupPiecewiseDecay", {"max_epoch": 4}, "steps"),
        ("CustomPiecewiseDecay", {"iter_step": False}, "boundaries"),
        ("default", {"eta": 0.1}, "eta"),
        ("OneCycleLR", {"max_learning_rate": 2e-5, "end_learning_rate": 1e-4}, "end_learning_rate"),
        ("CosineAnnealingDecay", {"eta_min": 1}, "eta_min"),
        ("LinearSchedulerWarmup", {"warmup_steps": 0.1}, "warmup_steps"),
        ("LinearDecayWithWarmup", {"warmup": 500}, "warmup"),
        ("CyclicLR", {"exp_gamma": 0.9}, "exp_gamma"),
        ("LinearWarmup", {"learning_rate": {"name": "cosine", "last_epoch": 3}}, "learning_rate.last_epoch"),
    ],
)
def test_a_key_without_its_expected_effect_warns(name, changes, key):
    with pytest.warns(UserWarning, match=f"^learning_rate.{key}: "):
        build_lr(config_of(name) | changes, 5)
