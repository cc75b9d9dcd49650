"""The expected rates are those of `get_scheduler` in Transformers 4.57.6."""

import pytest
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning, describe, from_config, schedule_from_config

from ..support import any_run_length

ARGUMENTS = {"learning_rate": 2.0, "max_steps": 100, "optim": "adamw_torch"}
STEPS = (0, 3, 12, 13, 50, 85, 99)
STABLE = "warmup_stable_decay"
CASES = [
    ("linear", {}, [0.0, 0.46154, 1.84615, 2.0, 1.14943, 0.34483, 0.02299]),
    ("cosine", {"num_cycles": 0.25}, [0.0, 0.46154, 1.84615, 2.0, 1.78504, 1.26753, 1.01805]),
    ("polynomial", {"power": 2, "lr_end": 0.5}, [0.0, 0.46154, 1.84615, 2.0, 0.99544, 0.54459, 0.5002]),
    ("cosine_with_min_lr", {"min_lr": 0.5}, [0.0, 0.46154, 1.84615, 2.0, 1.42443, 0.60736, 0.50049]),
    ("cosine_with_min_lr", {"min_lr_rate": 0.1}, [0.0, 0.46154, 1.84615, 2.0, 1.30931, 0.32883, 0.20059]),
    (STABLE, {"num_decay_steps": 20}, [0.0, 0.46154, 1.84615, 2.0, 2.0, 1.70711, 0.01231]),
    (
        STABLE,
        {"num_decay_steps": 20, "min_lr_ratio": 0.1, "decay_type": "1-sqrt"},
        [0.2, 0.61538, 1.86154, 2.0, 2.0, 1.1, 0.24558],
    ),
    (
        STABLE,
        {
            "num_decay_steps": 60,
            "num_stable_steps": 20,
            "min_lr_ratio": 0.1,
            "warmup_type": "cosine",
            "decay_type": "linear",
        },
        [0.2, 0.42634, 1.97385, 2.0, 1.49, 0.44, 0.2],
    ),
]


@pytest.mark.parametrize(("kind", "options", "rates"), CASES)
@any_run_length
def test_rates(kind, options, rates):
    config = ARGUMENTS | {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options, "warmup_ratio": 0.125}
    optimizer, scheduler = from_config(config, nn.Linear(1, 1))
    assert [scheduler.lr_at(step) for step in STEPS] == pytest.approx(rates, abs=1e-5)
    assert describe(optimizer)["weight"].optimizer == "AdamW"


@pytest.mark.parametrize(("keys", "updates"), [({}, 30), ({"num_train_epochs": 1.21}, 13)])
def test_the_length_of_the_run(keys, updates):
    scheduler = schedule_from_config(ARGUMENTS | {"max_steps": -1, "lr_scheduler_type": "linear", **keys}, 10)
    assert scheduler.lr_at(1) == pytest.approx(2 - 2 / updates)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"adafactor": True}, "adafactor: True cannot be translated"),
        ({"lr_scheduler_type": "cosine_with_restarts"}, "cannot be translated: write this schedule"),
        ({"optim": "adamw_8bit"}, "only plain AdamW"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "lr_scheduler_kwargs.power: unknown key"),
        ({"lr_scheduler_kwargs": "{}"}, "expected a mapping"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"min_lr": 0.1}}, "unknown key 'min_lr'"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "either min_lr or min_lr_rate"),
        ({"lr_scheduler_type": STABLE}, "num_decay_steps: this key is missing"),
        ({"lr_scheduler_type": STABLE, "lr_scheduler_kwargs": {"num_cycles": 1}}, "one fall"),
    ],
)
def test_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        from_config(ARGUMENTS | {"output_dir": "out", **keys}, nn.Linear(1, 1))


@pytest.mark.parametrize(
    "keys",
    [
        {"deepspeed": "ds_config.json"},
        {"deepspeed": {"scheduler": {"type": "WarmupLR"}}},
        {"layerwise_lr_decay_bound": 0.5},
        {"loraplus_lr_ratio": 16},
        {"lora_plus_scale": 16},
        {"use_galore": True},
        {"optim_args": "rank=8"},
        {"vision_learning_rate": 1e-6},
    ],
    ids=str,
)
def test_a_key_that_changes_the_optimizer_is_reported(keys):
    with pytest.warns(ConfigWarning, match=f"^{next(iter(keys))}: is not"):
        schedule_from_config(ARGUMENTS | {"output_dir": "out", **keys})


def test_keys_that_change_nothing_are_not_reported():
    keys = {"deepspeed": {"zero_optimization": {"stage": 2}}, "adafactor": False, "optim_args": None}
    keys |= {"lr_scheduler_kwargs": None, "layerwise_lr_decay_bound": 1.0, "use_galore": False, "offload_optim": True}
    keys |= {"ignore_save_lr_and_optim": True, "optim_shard_num": 1, "output_dir": "out"}
    assert from_config(ARGUMENTS | keys, nn.Linear(1, 1))[1].lr_at(50) == 1
