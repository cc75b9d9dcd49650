"""Less typing: overrides, a number as a peak or a clip, and `betas`."""

import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import ConfigError, describe, from_config, load_config

from ..run.small import config, finished, started

FILE = """
    max_steps: 10
    OPTIMIZER:
      name: SGD
      learning_rate: {name: LinearWarmup, iter_step: true, warmup_steps: 2, start_lr: 0, end_lr: 1,
                      learning_rate: {name: StepDecay, learning_rate: 1, step_size: 4, gamma: 0.5}}
      weight_decay: {phases: [{shape: linear, from: 0.1, to: 0.2}]}
      groups:
        own: {params: weight, learning_rate: {name: WarmupLinear, learning_rate: 0.5}}
        follower: {params: bias, learning_rate: {ref: default, scale: 2}}
"""


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("max_steps=10", (0.2, 1.0, 0.16)),
        ("OPTIMIZER.learning_rate=0.1", (0.2, 0.1, 0.16)),
        ("OPTIMIZER.groups.own.learning_rate=5", (2.0, 1.0, 0.16)),
        ("OPTIMIZER.groups.follower.learning_rate=0.1", (0.2, 0.05, 0.16)),
        ("OPTIMIZER.weight_decay=0.1", (0.2, 1.0, 0.08)),
    ],
)
def test_a_number_for_a_schedule_sets_its_peak(write, override, expected):
    optimizer, scheduler = from_config(load_config(write(FILE), [override]), nn.Linear(1, 1))
    scheduler.step(6)
    weight, bias = describe(optimizer).values()
    assert (weight.learning_rate, bias.learning_rate, bias.weight_decay) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["OPTIMIZER.learning_rate.learning_rate=0.1"], "a schedule inside another"),
        (["max_step=3"], "did you mean 'max_steps'"),
        (["max_steps"], "expected KEY=VALUE"),
        ("max_steps=3", "a list of texts"),
    ],
)
def test_overrides_are_checked(write, overrides, message):
    with pytest.raises((ConfigError, TypeError), match=message):
        load_config(write(FILE), overrides)


def test_the_short_forms_are_the_same_section(tmp_path):
    def spelled(betas, clip):
        groups = {"a": {"params": "bias", **betas}, "b": {"params": "weight", "optimizer": {"name": "AdamW", **betas}}}
        return config(name="AdamW", **betas, grad_clip=clip, groups=groups)

    long = spelled({"beta1": 0.5, "beta2": 0.6}, {"name": "ClipGradByGlobalNorm", "value": 0.1})
    short = spelled({"betas": [0.5, 0.6]}, 0.1)
    assert (
        finished(*started(short, output_dir=tmp_path))
        == finished(*started(long))
        != finished(*started(spelled({}, 0.1)))
    )
    assert started(long, output_dir=tmp_path)[0].step == 12


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"betas": [0.9]}, "betas: expected two numbers"),
        ({"betas": [0.9, 2]}, r"betas\[1\]"),
        ({"betas": [0.9, 0.9], "beta2": 0.5}, "says the same as beta2"),
        ({"grad_clip": 0}, "for no clip, write null"),
        ({"grad_clip": True}, "expected a number above 0"),
    ],
)
def test_a_wrong_short_form_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        from_config(config(name="AdamW", **keys), nn.Linear(1, 1), 5)


@pytest.mark.usefixtures("clean_registries")
def test_a_class_with_its_own_betas_still_gets_them():
    @paddle_lr.register_optimizer
    class LikeTorch(paddle.optimizer.SGD):
        def __init__(self, learning_rate, parameters, betas):
            super().__init__(learning_rate, parameters)
            self.betas = betas

    assert from_config(config(name="LikeTorch", betas=[1, 2, 3]), nn.Linear(1, 1), 5)[0].betas == [1, 2, 3]


def test_a_long_name_keeps_both_ends():
    model = nn.LayerDict({"encoder_" + "x" * 50: nn.Linear(1, 1, bias_attr=False)})
    assert " encoder_xxxxxxxxxx...xxxxxxxxxxxx.weight" in str(describe(from_config(config(), model, 5)[0]))


def test_an_override_reaches_into_a_shorthand(write):
    path = write("OPTIMIZER: {name: AdamW, learning_rate: 1, betas: [0.5, 0.6], grad_clip: 1.0}")
    section = load_config(path, ["OPTIMIZER.beta2=0.7", "OPTIMIZER.grad_clip.value=2"])["OPTIMIZER"]
    assert (section["beta1"], section["beta2"], "betas" in section) == (0.5, 0.7, False)
    assert section["grad_clip"] == {"name": "ClipGradByGlobalNorm", "value": 2}


def test_a_rate_that_an_earlier_peak_would_undo_is_refused(write):
    with pytest.raises(ConfigError, match="would undo"):
        load_config(
            write(FILE), ["OPTIMIZER.learning_rate=0.01", "OPTIMIZER.learning_rate.learning_rate.learning_rate=5"]
        )
