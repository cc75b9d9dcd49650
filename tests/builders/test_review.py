"""Whatever builds a run says what `paddle-lr check` says of its schedules."""

import warnings

import numpy as np
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import ConfigWarning, from_config, schedule_from_config

LONG_WARMUP = {"name": "LinearWarmup", "learning_rate": 1.0, "warmup_steps": 300, "start_lr": 0, "end_lr": 1}
LONG_WARMUP["iter_step"] = True
STEPS = {"name": "PiecewiseDecay", "boundaries": [8], "values": [0.1, 0.01]}


def config(rate, **keys):
    return {"epochs": 10, "OPTIMIZER": {"name": "SGD", "learning_rate": rate, **keys}}


def findings(config, num_iters=5):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConfigWarning)
        schedule_from_config(config, num_iters)
    return [(warning.message.code, warning.message.key_path, warning.message.problem) for warning in caught]


@pytest.mark.parametrize(
    "build",
    [
        lambda config: schedule_from_config(config, 3),
        lambda config: from_config(config, nn.Linear(1, 1), 3),
        lambda config: paddle_lr.Run(config, nn.Linear(1, 1), paddle_lr.create_dataloader(np.ones((3, 1), "float32"))),
    ],
)
def test_a_warmup_that_outlasts_the_run(build):
    with pytest.warns(ConfigWarning, match="the warm-up lasts until epoch 100 and the run ends at epoch 10"):
        build(config(LONG_WARMUP))


def test_without_a_length_there_is_nothing_to_say():
    assert findings({"OPTIMIZER": {"learning_rate": LONG_WARMUP}}) == []


def test_a_delayed_group_is_checked_on_what_remains_of_the_run():
    groups = {
        "soon": {"params": "a", "learning_rate": {"ref": "default", "delay": "1 epoch"}},
        "late": {"params": "b", "learning_rate": {"ref": "soon", "delay": "2 epochs"}},
    }
    ((code, key, problem),) = findings(config(STEPS, groups=groups))
    assert (code, key) == ("late-boundary", "OPTIMIZER.groups.late.learning_rate.delay")
    assert problem.startswith("the boundary at epoch 11 is never reached, as the run ends at epoch 10")


@pytest.mark.parametrize("name", ["LambdaDecay", "MultiplicativeDecay"])
def test_a_users_function_is_not_called_ahead_of_the_run(name):
    steps = []

    def factor(step):
        steps.append(step)
        return 1.0

    assert findings(config({"name": name, "learning_rate": 0.1, "lr_lambda": factor, "iter_step": True})) == []
    assert max(steps, default=0) == 0
