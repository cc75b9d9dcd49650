import inspect

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from paddle.optimizer import lr

from paddle_lr import custom_lr

from ..support import close, rates
from .catalogue import PADDLE, shrinking

rate = st.floats(1e-3, 1)
share = st.floats(0.05, 0.95)
length = st.integers(1, 40)
points = st.lists(st.integers(0, 60), min_size=3, max_size=3, unique=True).map(sorted)
function = st.just(shrinking)

STRATEGIES = {
    "NoamDecay": (st.integers(1, 1024), length, rate),
    "PiecewiseDecay": (points, st.lists(rate, min_size=4, max_size=4)),
    "NaturalExpDecay": (rate, share),
    "InverseTimeDecay": (rate, share),
    "PolynomialDecay": (rate, length, st.floats(0, 1e-3), st.floats(0.5, 3), st.booleans()),
    "LinearWarmup": (rate, length, st.floats(0, 9e-4), rate),
    "ExponentialDecay": (rate, share),
    "MultiStepDecay": (rate, points, share),
    "StepDecay": (rate, length, share),
    "LambdaDecay": (rate, function),
    "MultiplicativeDecay": (rate, function),
    "CosineAnnealingDecay": (rate, length, st.floats(0, 1e-3)),
    "CosineAnnealingWarmRestarts": (rate, length, st.integers(1, 3), st.floats(0, 1e-3)),
    "LinearLR": (rate, length, share, share),
}


def assert_same_rates(name, *arguments, count=100, **keywords):
    ours, paddles = (getattr(module, name)(*arguments, **keywords) for module in (custom_lr, lr))
    assert rates(ours, count) == close(rates(paddles, count))


def test_all_of_paddles_names_are_covered():
    assert set(PADDLE) == set(lr.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("name", PADDLE)
def test_same_arguments_and_an_instance_of_paddles_class(name):
    def arguments(module):
        return [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]

    assert arguments(custom_lr) == arguments(lr)
    assert isinstance(getattr(custom_lr, name)(**PADDLE[name]), getattr(lr, name))


@pytest.mark.parametrize("name", STRATEGIES)
@given(data=st.data())
def test_same_rates(name, data):
    assert_same_rates(name, *data.draw(st.tuples(*STRATEGIES[name])))


@given(rate, st.integers(2, 60), st.integers(0, 99), st.sampled_from(["cos", "linear"]), st.booleans())
def test_one_cycle(peak, total, percent, strategy, three_phase):
    assume(percent * total != 100 and not (three_phase and percent >= 50))
    assert_same_rates("OneCycleLR", peak, total, 10.0, 1e-4, percent / 100, strategy, three_phase, count=total)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "triangular2"},
        {"mode": "exp_range", "exp_gamma": 0.97},
        {"scale_fn": shrinking},
        {"scale_fn": shrinking, "scale_mode": "iterations"},
    ],
)
@given(rate, length, st.none() | length)
def test_cyclic(options, base, up, down):
    assert_same_rates("CyclicLR", base, 2.0, up, down, **options)


@given(
    st.tuples(
        st.sampled_from(["min", "max"]), share, st.integers(0, 3), st.floats(0, 0.2), st.sampled_from(["rel", "abs"])
    ),
    st.integers(0, 2),
    st.floats(0, 0.01),
    st.lists(st.floats(0, 2), min_size=30, max_size=30),
)
def test_plateau(options, cooldown, floor, metrics):
    ours, paddles = (module.ReduceOnPlateau(0.5, *options, cooldown, floor) for module in (custom_lr, lr))
    for metric in metrics:
        ours.step(metric)
        paddles.step(metric)
        assert (ours(), ours.last_epoch) == (paddles(), paddles.last_epoch)


@pytest.mark.parametrize("last_epoch", [-1, 7])
@pytest.mark.parametrize("inner", [custom_lr, lr])
def test_a_warm_up_around_ours_or_paddles(inner, last_epoch):
    ours = custom_lr.LinearWarmup(inner.CosineAnnealingDecay(0.5, 20, last_epoch=last_epoch), 5, 0, 0.5, last_epoch)
    paddles = lr.LinearWarmup(lr.CosineAnnealingDecay(0.5, 20, last_epoch=last_epoch), 5, 0, 0.5, last_epoch)
    assert rates(ours, 30) == close(rates(paddles, 30))


def test_ours_inside_paddles_warm_up():
    mixed, paddles = (lr.LinearWarmup(module.StepDecay(0.5, 3), 5, 0, 0.5) for module in (custom_lr, lr))
    assert rates(mixed, 20) == close(rates(paddles, 20))


def test_a_fractional_epoch_as_in_paddle():
    ours, paddles = (module.CosineAnnealingWarmRestarts(0.5, 4, 2) for module in (custom_lr, lr))
    ours.step(5.25)
    paddles.step(5.25)
    assert (ours(), ours.last_epoch) == (close(paddles()), paddles.last_epoch)
