"""Argument files without a trainer. tests/integrations compares them with the real ones."""

import pytest
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning, describe, from_config, schedule_from_config

from ..support import any_run_length

ARGUMENTS = {"model_name_or_path": "bert", "learning_rate": 1.0, "max_steps": 100}


@pytest.mark.parametrize(
    ("keys", "step", "rate"),
    [
        ({"num_train_epochs": 3}, 50, 0.5),
        ({"max_steps": -1, "num_train_epochs": 2}, 5, 0.75),
        ({"max_steps": -1}, 5, 0.5),
        ({"max_steps": 0, "num_train_epochs": 1.28}, 6, 0.5),
        ({"warmup_ratio": 0.29}, 14, 0.5),
        ({"warmup_ratio": 0.1, "decay_steps": 30}, 20, 0.5),
        ({"lr_scheduler_type": "Constant_With_Warmup", "warmup_steps": 4}, 2, 0.5),
        ({"lr_scheduler_type": "constant", "power": 1.0, "warmup_steps": 0, "min_lr": None}, 0, 1),
        ({"lr_scheduler_type": "cosine", "min_lr": 0.2, "stage": "SFT"}, 50, 0.6),
    ],
)
@any_run_length
def test_rates(keys, step, rate):
    assert schedule_from_config(ARGUMENTS | keys, 10).lr_at(step) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lr_scheduler_type": "constant", "warmup_ratio": 0.1}, "warmup_ratio: .* ignores"),
        ({"warmup_steps": 3, "warmup_ratio": 0.1}, "beside warmup_steps"),
        ({"min_lr": 0.1}, "with the lr_scheduler_type linear"),
        ({"warmup_ration": 0.1}, "did you mean 'warmup_ratio'"),
        ({"min_learning_rate": 0.1}, "a schedule of its own"),
        ({"lr_scheduler": "wsd:20"}, "a schedule of its own"),
        ({"num_train_epochs": 1, "epochs": 20}, "epochs: the Trainer ignores"),
        ({"use_lorapro": True}, "a plain AdamW"),
        ({"lr_scheduler_type": "cosine", "min_lr": 0.2}, "only PaddleFormers has"),
        ({"lr_scheduler_type": "cosine", "decay_steps": 50}, "climbs again"),
        ({"optim": "adamw_mini"}, "only the schedule is translated"),
    ],
)
def test_warnings(keys, message):
    with pytest.warns(ConfigWarning, match=message):
        schedule_from_config(ARGUMENTS | keys)


def test_a_model_need_not_have_the_names_that_the_trainer_exempts():
    rows = describe(from_config(ARGUMENTS | {"weight_decay": 0.1}, nn.Linear(1, 1))[0])
    assert [row.weight_decay for row in rows.values()] == [0.1, 0]


@pytest.mark.parametrize(
    "config",
    [
        {"name": "AdamW", "learning_rate": 0.1, "output_dir": "out"},
        {"learning_rate": 0.1, "max_steps": 9},
        {"epochs": 100, "optimizer": "sgd", "learning_rate": 0.1, "output_dir": "out"},
        {"epochs": 100, "lr": 0.1, "warmup_ratio": 0.1},
        {"OPTIMISER": {"learning_rate": 0.1}, "warmup_ratio": 0.1},
    ],
)
def test_a_section_with_a_wrong_header_does_not_pass_for_arguments(config):
    with pytest.raises(ConfigError, match="OPTIMIZER"):
        schedule_from_config(config, 10)


def test_a_section_beside_arguments_takes_their_length():
    section = {"learning_rate": {"name": "WarmupLinear", "learning_rate": 1.0}}
    config = {"output_dir": "out", "num_train_epochs": 2, "max_steps": -1, "OPTIMIZER": section}
    assert schedule_from_config(config, 10).lr_at(5) == 0.75


def test_a_section_beside_arguments_is_what_counts():
    section = {"name": "SGD", "learning_rate": 0.25}
    assert schedule_from_config({**ARGUMENTS, "warmup_ratio": 0.1, "OPTIMIZER": section})() == 0.25


def test_a_file_of_no_known_kind_is_called_that():
    with pytest.raises(ConfigError, match="of no known kind"):
        schedule_from_config({"solver": {"base_lr": 0.1}, "epochs": 3})
