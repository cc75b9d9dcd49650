import math
import pickle
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ConfigError, build_lr, custom_lr
from paddle_lr.schedules.phases import SHAPES

from ..support import close, rates

RAMP = {"shape": "linear", "from": 0, "to": 1, "length": "4 steps"}
PLATEAU = {"name": "ReduceOnPlateau", "learning_rate": 2, "patience": 0, "factor": 0.5}


def phased(*phases, epochs=None, num_iters=10, **more):
    base = {"learning_rate": 2} if any("schedule" not in phase for phase in phases) else {}
    return build_lr({"name": "Phases", "phases": list(phases), **base, **more}, num_iters, epochs=epochs)


def worsen(scheduler):
    for metric in (1, 2):
        scheduler.observe(metric)


@pytest.mark.parametrize(
    ("phase", "formula"),
    [
        ({"shape": "linear"}, lambda p: 1 - 0.75 * p),
        ({"shape": "Cosine"}, lambda p: 0.25 + 0.75 * (1 + math.cos(math.pi * p)) / 2),
        ({"shape": "polynomial", "power": 3}, lambda p: 0.25 + 0.75 * (1 - p) ** 3),
        ({"shape": "exponential"}, lambda p: 0.25**p),
        ({"shape": "sqrt"}, lambda p: 1 - 0.75 * math.sqrt(p)),
        ({"shape": "inverse_sqrt"}, lambda p: 1 / math.sqrt(1 + 15 * p)),
    ],
)
def test_shapes(phase, formula):
    scheduler = phased(phase | {"to": 0.25, "length": "8 steps"})
    assert rates(scheduler, 12) == close([2 * formula(min(1, step / 8)) for step in range(12)])


def test_an_open_inverse_square_root_is_that_of_the_step():
    assert rates(phased(RAMP, {"shape": "inverse_sqrt"}), 20)[4:] == close([4 / math.sqrt(t) for t in range(4, 20)])
    assert phased({"shape": "inverse_sqrt", "timescale": "1 epoch"}).lr_at(30) == close(1)


def test_one_phase_takes_the_rest():
    cosine = {"shape": "cosine", "to": 0.1, "length": "2 epochs"}
    scheduler = phased(RAMP | {"length": "5%"}, {"shape": "constant"}, cosine, epochs=10, num_iters=20)
    assert [scheduler.lr_at(step) for step in (0, 5, 10, 160, 180, 200, 999)] == close([0, 1, 2, 2, 1.1, 0.2, 0.2])


def test_boundaries_are_rounded_once():
    steps = [{"shape": "constant", "from": level, "length": "14%"} for level in range(7)]
    assert rates(phased(*steps, epochs=1), 10) == [0, 2, 2, 4, 6, 6, 8, 10, 12, 12]


LEVELS = st.sampled_from([0.01, 0.3, 1, 2])
PHASES = st.lists(st.tuples(st.sampled_from(SHAPES), LEVELS, st.integers(0, 12)), min_size=1, max_size=6)


def written(drawn):
    ends = [{} if shape == "constant" else {"to": to} for shape, to, _ in drawn]
    return [{"shape": shape, "length": f"{length} steps", **end} for (shape, _, length), end in zip(drawn, ends)]


@given(PHASES)
def test_phases_meet_at_their_boundaries(drawn):
    # On a finer clock, the step before a boundary is as close to the end of its phase as one likes.
    drawn = [(shape, to, (1 + length) * 10**12) for shape, to, length in drawn]
    scheduler, level = phased(*written(drawn)), 1
    for (shape, to, _), boundary in zip(drawn, accumulate(length for _, _, length in drawn)):
        level = level if shape == "constant" else to
        assert [scheduler.lr_at(boundary - 1), scheduler.lr_at(boundary)] == pytest.approx([2 * level] * 2, rel=1e-6)


@given(PHASES, st.integers(1, 3), st.sampled_from([0.5, 1, 1.5]))
def test_lr_at_equals_stepping(drawn, times, factor):
    scheduler = phased(*written(drawn), repeat={"times": times, "length_factor": factor, "peak_factor": 0.5})
    previews = [scheduler.lr_at(step) for step in range(120)]
    assert rates(pickle.loads(pickle.dumps(scheduler)), 120) == previews


def test_repeat_gives_restarts():
    scheduler = phased({"shape": "cosine", "length": "3 steps"}, repeat={"times": 3, "length_factor": 2})
    assert rates(scheduler, 23) == close([*rates(custom_lr.CosineAnnealingWarmRestarts(2, 3, 2), 21), 0, 0])


def test_repeats_share_the_rest_of_the_run():
    repeat = {"times": 2, "length_factor": 2, "peak_factor": 0.5}
    whole = phased(RAMP | {"length": "1 step"}, {"shape": "linear"}, repeat=repeat, epochs=1, num_iters=9)
    assert rates(whole, 10) == [0, 2, 1, 0, 0.5, 1, 0.75, 0.5, 0.25, 0]
    one = phased(RAMP, {"shape": "linear", "to": 0.5, "repeat": repeat}, epochs=1)
    assert rates(one, 12) == [0, 0.5, 1, 1.5, 2, 1.5, 1, 0.875, 0.75, 0.625, 0.5, 0.5]


def test_a_phase_may_be_any_schedule_and_the_next_goes_on_from_its_end():
    halving = {"schedule": {"name": "ExponentialDecay", "learning_rate": 8, "gamma": 0.5}, "length": "2 steps"}
    scheduler = phased(RAMP, halving, {"shape": "linear", "length": "2 steps"})
    assert rates(scheduler, 10)[4:] == [8, 4, 2, 1, 0, 0]


def test_a_nested_schedule_takes_what_is_left_for_it():
    inner = {"name": "WarmupLinear", "learning_rate": 6}
    outer = {"name": "LinearWarmup", "iter_step": True, "warmup_steps": 4, "start_lr": 0, "end_lr": 6}
    assert rates(build_lr(outer | {"learning_rate": inner}, 10, epochs=1), 11)[4:] == close([6, 5, 4, 3, 2, 1, 0])
    assert rates(phased({"schedule": inner, "length": "3 steps"}), 4) == close([6, 4, 2, 0])


def test_a_plateau_in_a_phase_sets_where_the_next_starts_and_then_stops_listening():
    scheduler = phased(RAMP, {"schedule": PLATEAU, "length": "4 steps"}, {"shape": "linear", "length": "4 steps"})
    rates(scheduler, 5)
    worsen(scheduler)
    assert rates(scheduler, 4) == [1, 1, 1, 1]
    worsen(scheduler)
    restored = pickle.loads(pickle.dumps(scheduler))
    assert rates(scheduler, 4) == rates(restored, 4) == [0.75, 0.5, 0.25, 0]


def test_a_plateau_listens_to_the_end_of_its_phase_under_a_warm_up():
    inner = {"name": "Phases", "phases": [{"schedule": PLATEAU, "length": "2 steps"}]}
    outer = {"name": "LinearWarmup", "iter_step": True, "warmup_steps": 4, "start_lr": 0, "end_lr": 2}
    scheduler = build_lr(outer | {"learning_rate": inner}, 10)
    for step in (5, 6):
        scheduler.step(step)
        worsen(scheduler)
        assert scheduler() == 1


@pytest.mark.parametrize(
    ("cfg", "expected"),
    [
        ({"name": "WarmupLinear", "min_lr": 1}, [0, 1, 2, 1.75, 1.5, 1.25, 1, 1]),
        ({"name": "WarmupCosine", "total": "4 steps"}, [0, 1, 2, 1, 0, 0, 0, 0]),
        ({"name": "WarmupStableDecay", "decay": "2 steps"}, [0, 1, 2, 2, 2, 1, 0, 0]),
        ({"name": "InverseSqrt"}, [0, 1, *(math.sqrt(8 / step) for step in range(2, 8))]),
    ],
)
def test_presets(cfg, expected):
    assert rates(build_lr(cfg | {"learning_rate": 2, "warmup": "1 epoch"}, 2, epochs=3), 8) == close(expected)


def test_constructed_by_hand():
    scheduler = custom_lr.Phases(2, [RAMP, {"schedule": custom_lr.StepDecay(1, 1, 0.5)}])
    assert rates(scheduler, 6) == [0, 0.5, 1, 1.5, 1, 0.5]
    with pytest.raises(ConfigError, match="build_lr"):
        custom_lr.WarmupCosine(1, "1 epoch", total=100)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([RAMP | {"length": "60%"}, RAMP | {"length": "1 epoch"}], "take 22 steps, but the run has 20 steps"),
        ([RAMP | {"length": 4}], r"phases\[0\]\.length: 4 needs a unit"),
        ([{"shape": "constant"}, {"shape": "cosine"}], r"phases\[1\]: only one phase"),
        ([{"shape": "cosin"}], "did you mean 'cosine'"),
        ([{"shap": "cosine"}], "did you mean 'shape'"),
        ([{"shape": "cosine", "power": 2}], "unknown key 'power'"),
        ([{"shape": "linear", "from": 0}], r"\.to: this key is missing"),
        ([{"shape": "constant", "to": 0.5}], "as `from`"),
        ([{"shape": "exponential", "to": 0}], "above it"),
        ([{"shape": "linear", "length": "1 step"}, {"shape": "inverse_sqrt"}], r"phases\[1\]: .*above it"),
        ([{"schedule": 0.1, "to": 1}], "unknown key 'to'"),
        ([{"schedule": {"name": "cosine", "lr": -1}}], r"phases\[0\]\.schedule\.lr: must not be negative"),
        ([RAMP | {"repeat": {"times": 10**9}}], "at most 10,000"),
        ([RAMP | {"repeat": {"times": 5000, "length_factor": 2}}], "overflow"),
        ([], "at least one"),
    ],
)
def test_mistakes(phases, message):
    with pytest.raises(ConfigError, match=message):
        phased(*phases, epochs=2)


def test_the_rest_needs_a_run_length_only_if_it_has_an_end():
    assert phased(RAMP, {"shape": "constant"}).lr_at(10**9) == 2
    with pytest.raises(ConfigError, match="`epochs:`"):
        phased(RAMP, {"shape": "cosine"})


def test_repeats_within_repeats_are_bounded():
    cfg = {"name": "default"}
    for _ in range(8):
        cfg = {"name": "Phases", "phases": [{"schedule": cfg, "length": "0 steps"}], "repeat": {"times": 100}}
    with pytest.raises(ConfigError, match="more than 10,000"):
        build_lr(cfg, 1)


def test_a_plateau_starts_over_in_each_round():
    plateau = {"name": "ReduceOnPlateau", "learning_rate": 1, "patience": 0, "factor": 0.5}
    cfg = {"name": "Phases", "phases": [{"schedule": plateau, "length": "3 steps"}], "repeat": {"times": 2}}
    scheduler, seen = build_lr(cfg, 1), []
    for _ in range(6):
        scheduler.observe(1)
        seen += rates(scheduler, 1)
    assert seen == [1, 0.5, 0.25] * 2


def test_a_decay_from_where_a_decay_ended_warns():
    with pytest.warns(UserWarning, match=r"phases\[1\]: stays at 0"):
        build_lr({"name": "Phases", "learning_rate": 1, "phases": [{"shape": "cosine", "length": "1 epoch"}] * 2}, 5)
