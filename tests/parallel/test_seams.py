"""Orders of calls, and combinations of modes, in which Paddle alone goes wrong without an error."""

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_lr

from ..ranks import on_ranks
from .features import ADAMW, EMA, SECTIONS
from .test_checkpoints import error_of
from .test_modes import HALF, alone, ending, gap, needs_paddle_3
from .training import INPUTS, UPDATES, Training, connect, distance, started

pytestmark = needs_paddle_3


def on_this_many(folder, count, function, *arguments):
    alone("`ema`")
    return on_ranks(count, function, folder, *arguments)


def train_replicas(_):
    connect("dp+v2")
    return gap(ending(Training(SECTIONS["`ema`"], "dp+v2")), alone("`ema`")[2])


def test_the_first_update_of_split_parameters_is_averaged_over_the_replicas(job):
    assert max(job(on_this_many, 4, train_replicas)) < 2e-5


def roll_back(folder, mode):
    connect(mode)
    training = Training(SECTIONS["`ema`"], mode).until(HALF).save(folder)
    training.model(training.batch(0)[0]).mean().backward()
    return gap(ending(training.load(folder)), alone("`ema`")[2])


@pytest.mark.parametrize("mode", ["v1", "v2", "os_g", "p_g_os", "auto1"])
def test_a_load_drops_pending_gradients(job, mode):
    assert max(job(on_this_many, 2, roll_back, mode)) < 2e-5


def with_stage_3(folder):
    connect("p_g_os")
    training = Training(ADAMW | EMA, "p_g_os").until(HALF).save(folder)
    weights, averages = training.weights(), training.averages()
    with paddle_lr.averaged_weights(training.optimizer):
        training.model.get_all_parameters()
        exported = training.weights()
    early = Training(ADAMW | EMA).load(folder)
    early.model, early.optimizer, _ = dist.sharding.group_sharded_parallel(
        early.model, early.optimizer, "p_g_os", segment_size=60
    )
    error = error_of(lambda: early.until(UPDATES))
    return (
        distance(exported, averages),
        distance(training.weights(), weights),
        error,
        distance(early.weights(), weights),
    )


def test_stage_3_exports_the_average_and_refuses_a_load_before_its_wrapper(job):
    for exported, restored, error, moved in job(on_this_many, 2, with_stage_3):
        assert (exported, restored, moved) == (0, 0, 0) and "call load_checkpoint after it" in error


def train_a_part(folder):
    def trained(is_sharded):
        model = nn.Sequential(("layers", started()), ("head", started()[0]))
        model.head.weight.stop_gradient = True
        wrapped = fleet.distributed_model(model) if is_sharded else model
        config = {"max_steps": UPDATES, "OPTIMIZER": ADAMW | {"learning_rate": 0.1, "no_weight_decay_name": "layers"}}
        optimizer, _ = paddle_lr.from_config(config, wrapped)
        optimizer = fleet.distributed_optimizer(optimizer) if is_sharded else optimizer
        (model.layers(paddle.to_tensor(INPUTS[0])).mean() + model.head.bias.sum()).backward()
        paddle_lr.apply_update(optimizer)
        if is_sharded:
            paddle_lr.save_checkpoint(folder, model=wrapped, optimizer=optimizer)
            paddle_lr.load_checkpoint(folder, model=wrapped, optimizer=optimizer)
        return dict(paddle_lr.describe(optimizer)), {name: tensor.numpy() for name, tensor in model.named_parameters()}

    expected = trained(False)
    connect("v2")
    found = trained(True)
    return found[0] == expected[0], found[0]["head.bias"].weight_decay, distance(found[1], expected[1])


def test_split_param_takes_stop_gradient_and_no_name_has_the_wrappers_prefix(job):
    for describes_alike, decay, difference in job(on_this_many, 2, train_a_part):
        assert describes_alike and decay == ADAMW["weight_decay"] and difference < 2e-5
