from fractions import Fraction

import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import ConfigError, build_lr, custom_lr, register_lr_scheduler, schedule_from_config
from paddle_lr.config import durations
from paddle_lr.config.arguments import schema_of
from paddle_lr.config.errors import ConfigWarning

from ..custom_lr.catalogue import ARGUMENTS, config_of
from ..support import close, rates


def boundary(text, num_iters=250, epochs=20, iter_step=True):
    cfg = {"name": "PiecewiseDecay", "iter_step": iter_step, "boundaries": [text], "values": [1, 0]}
    return build_lr(cfg, num_iters, epochs=epochs).boundaries[0]


@pytest.mark.parametrize(
    "text", ["2 epochs", "2 Epochs", "2epoch", "500steps", "500 iters", "5e2 steps", " 500\u00a0STEPS ", "10%", "10 %"]
)
def test_spellings(text):
    assert boundary(text) == 500


@given(st.integers(1, 10**7), st.integers(1, 10**4), st.integers(0, 10**4))
def test_exact_for_every_num_iters(num_iters, epochs, hundredths):
    number = f"{hundredths // 100}.{hundredths % 100:02}"
    assert boundary(f"{number}%", num_iters, epochs) == round(Fraction(hundredths, 10**4) * epochs * num_iters)
    assert boundary(f"{number} epochs", num_iters) == round(Fraction(hundredths, 100) * num_iters)


def measured_arguments():
    for name, arguments in ARGUMENTS.items():
        for key, value in arguments.items():
            measure = schema_of(getattr(custom_lr, name)).check_for(key)
            if isinstance(measure, durations.Measure) and not isinstance(value, float):
                yield pytest.param(name, key, 5 if measure.counts_epochs else 1, id=f"{name}.{key}")


@pytest.mark.parametrize(("name", "key", "ticks"), list(measured_arguments()))
@pytest.mark.parametrize(("unit", "per_tick"), [("steps", 1), ("epochs", 0.2), ("%", 2)])
def test_every_length_and_boundary_takes_units(name, key, ticks, unit, per_tick):
    bare = config_of(name)
    with_units = [f"{number * ticks * per_tick:g} {unit}" for number in paddle.utils.flatten(bare[key])]
    cfg = bare | {key: with_units if isinstance(bare[key], list) else with_units[0]}
    assert rates(build_lr(cfg, 5, epochs=10), 50) == close(rates(build_lr(bare, 5), 50))


def test_steps_in_an_argument_that_counts_epochs():
    cfg = config_of("CustomWarmupAdjustDecay") | {"warmup_epochs": 0, "boundaries": ["1000003 steps"]}
    scheduler = build_lr(cfg, 999_983)
    assert [scheduler.lr_at(1_000_002), scheduler.lr_at(1_000_003)] == close([0.5, 0.05])


def test_on_an_epoch_clock():
    assert [boundary(text, iter_step=False) for text in ("2.5 epochs", "10%")] == [2.5, 2]
    with pytest.warns(ConfigWarning, match=r"2\.2 becomes 2"):
        assert boundary("11%", iter_step=False) == 2
    with pytest.raises(ConfigError, match=r"boundaries\[0\]: .*counts epochs.*iter_step"):
        boundary("5 steps", iter_step=False)


def test_the_run_length_comes_from_the_file_unless_it_is_passed(write):
    text = "OPTIMIZER:\n  learning_rate: {name: warmup_linear, warmup_steps: 10%}"
    assert schedule_from_config(write(f"epochs: 10\n{text}"), 10).warmup_steps == 10
    assert schedule_from_config(write(f"epochs: 10\n{text}"), 10, epochs=30).warmup_steps == 30
    with pytest.raises(
        ConfigError, match=r"yaml:2: .*warmup_steps: .*`epochs:` or `max_steps:` at the top level.*epochs="
    ):
        schedule_from_config(write(text), 10)
    with pytest.raises(ConfigError, match=r"yaml:1: epochs: must be greater"):
        schedule_from_config(write(f"epochs: 0\n{text}"), 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5 epcohs", "did you mean 'epochs'"),
        ("-5 steps", "negative"),
        ("2.5 steps", "whole"),
        ("1e999 steps", "finite"),
        ("1,000 steps", "such as"),
        ("steps", "such as"),
        (True, "number"),
    ],
)
def test_bad_durations(text, message):
    with pytest.raises(ConfigError, match=message):
        boundary(text)


def test_boundaries_are_ordered_across_units_and_may_round_to_one_tick():
    cfg = {"name": "MultiStepDecay", "iter_step": True, "learning_rate": 1, "gamma": 0.5}
    assert rates(build_lr(cfg | {"milestones": ["80%", "90%"]}, 2, epochs=1), 3) == [1, 1, 0.25]
    with pytest.raises(ConfigError, match="9 steps follows 1 epoch"):
        build_lr(cfg | {"milestones": ["1 epoch", "9 steps"]}, 10)
    with pytest.raises(ConfigError, match="rounds to 0"):
        build_lr({"name": "cosine", "decay_steps": "1%"}, 10, epochs=1)


@pytest.mark.usefixtures("clean_registries")
def test_a_users_class_gets_ticks_or_epochs_by_the_arguments_name():
    @register_lr_scheduler
    class Echo(paddle.optimizer.lr.LRScheduler):
        def __init__(self, drops, warmup_epochs=0, warmup_ratio=0.0):
            super().__init__(100.0 * drops[0] + warmup_epochs)

        def get_lr(self):
            return self.base_lr

    cfg = {"name": "Echo", "iter_step": True, "drops": ["2 epochs"], "warmup_epochs": "15 steps"}
    assert build_lr(cfg, 10)() == 2001.5
    with pytest.raises(ConfigError, match=r"warmup_ratio: .*write a number"):
        build_lr(cfg | {"warmup_ratio": "10%"}, 10, epochs=1)
