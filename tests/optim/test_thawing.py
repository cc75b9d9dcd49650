"""`frozen: DURATION`."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import ConfigError, ConfigWarning, describe, from_config, group_lrs
from paddle_lr.paddle_internals.dtypes import numbers_of

BATCH = np.float32([[1, 4], [3, 9], [2, 5]])
LATE = {"body": {"params": "body.*", "frozen": "2 steps"}}
OPTIMIZERS = [
    {"name": "Momentum"},
    {"name": "Adam"},
    {"name": "AdamW", "fused": True},
    {"name": "AdamW", "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 0.1}, "ema": {"decay": 0.5}},
    {"name": "LARS", "eta": 0.5},
    {"name": "Muon"},
]


class Net(nn.Layer):
    def __init__(self, dtype="float32"):
        super().__init__()
        paddle.seed(0)
        self.body = nn.Sequential(nn.BatchNorm1D(2), nn.Linear(2, 2))
        self.head = nn.Linear(2, 1)
        self.body[1].to(dtype=dtype)

    def forward(self, x):
        linear = self.body[1]
        hidden = self.body[0](x) @ linear.weight.astype("float32") + linear.bias.astype("float32")
        return (self.head(hidden) - 1).square().mean()


def config(groups=LATE, **keys):
    return {"max_steps": 6, "OPTIMIZER": {"name": "Momentum", "learning_rate": 0.01, "groups": groups, **keys}}


def train(model, optimizer, count):
    for _ in range(count):
        model.train()
        model(paddle.to_tensor(BATCH)).backward()
        paddle_lr.apply_update(optimizer)


def values(layer):
    return [numbers_of(parameter).tolist() for parameter in layer.parameters()]


@pytest.mark.parametrize("keys", OPTIMIZERS, ids=str)
def test_it_is_frozen_true_and_then_a_start_with_fresh_state(keys):
    staged, frozen, fresh = Net(), Net(), Net()
    optimizer, _ = from_config(config(**keys), staged)
    train(staged, optimizer, 2)
    train(frozen, from_config(config({"body": {"params": "body.*", "frozen": True}}, **keys), frozen)[0], 2)
    assert values(staged) == values(frozen) and values(staged.body) == values(fresh.body)
    fresh.set_state_dict(staged.state_dict())
    train(staged, optimizer, 1)
    train(fresh, from_config(config({"body": {"params": "body.*"}}, **keys), fresh)[0], 1)
    assert values(staged.body) == values(fresh.body) != values(frozen.body)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("stop", [1, 2, 4])
@pytest.mark.parametrize("keys", OPTIMIZERS[:4], ids=str)
def test_a_run_resumes_exactly_before_at_and_after_the_thaw(tmp_path, keys, stop, dtype):
    def ran(folder, stop=None):
        model, loader = Net(dtype), paddle_lr.create_dataloader([BATCH] * 4, batch_size=1)
        whole = config(accumulate=2, **keys)
        run = paddle_lr.Run(whole, model, loader, output_dir=tmp_path / folder, progress=False, trainable_only=True)
        for batch in run:
            run.backward(model(batch[0]))
            if run.step == stop:
                run.stop()
        with run.evaluating():
            return values(model)

    ran("cut", stop)
    assert ran("cut") == ran("whole")


@pytest.mark.parametrize("keys", OPTIMIZERS[:3], ids=str)
def test_paddles_own_way_to_resume_needs_nothing_more(keys):
    def built():
        with paddle.utils.unique_name.guard():
            model = Net()
        return model, from_config(config(**keys), model)[0]

    (whole, optimizer), (resumed, other) = built(), built()
    with paddle.utils.unique_name.guard():
        train(whole, optimizer, 1)
    resumed.set_state_dict(whole.state_dict())
    with paddle.utils.unique_name.guard():
        other.set_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(resumed, other, 3)
    train(whole, optimizer, 3)
    assert values(resumed) == values(whole)


def test_the_table_the_rates_and_the_statistics_follow_a_jump_either_way():
    model = Net()
    optimizer, scheduler = from_config(config(), model)
    for step, rate in ((0, 0), (5, 0.01), (1, 0)):
        scheduler.step(step)
        before = model.body[0]._mean.tolist()
        model(paddle.to_tensor(BATCH))
        assert group_lrs(optimizer)["body"] == describe(optimizer)["body.1.bias"].learning_rate == rate
        assert (model.body[0]._mean.tolist() != before) == bool(rate)
    assert "frozen until step 2" in str(describe(optimizer))


def test_a_batchnorm_that_was_converted_meanwhile_is_released():
    model = Net()
    _, scheduler = from_config(config(), model)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert model.body[0]._momentum == 1
    scheduler.step(2)
    assert model.body[0]._momentum == 0.9


@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_thaws_too():
    model = Net()
    optimizer, _ = from_config(config(), model)
    paddle.jit.to_static(model, full_graph=True)
    train(model, optimizer, 2)
    assert model.body[0]._mean.tolist() == [0, 0]
    train(model, optimizer, 1)
    assert model.body[0]._mean.tolist() == pytest.approx([0.2, 0.6])


def test_find_lr_trains_the_group_and_leaves_it_frozen():
    model = Net()
    optimizer, _ = from_config(config(), model)
    seen = []

    def loss_fn(model, batch):
        seen.append(values(model.body))
        return model(batch)

    paddle_lr.find_lr(model, optimizer, [paddle.to_tensor(BATCH)], loss_fn, progress=False)
    train(model, optimizer, 2)
    assert seen[0] == values(model.body) != seen[-1]


def test_a_duration_needs_a_unit_and_an_end_within_the_run():
    with pytest.raises(ConfigError, match="or a duration such as `2 epochs` or `10%`; got 2"):
        from_config(config({"body": {"params": "body.*", "frozen": 2}}), Net())
    with pytest.warns(ConfigWarning, match="never moves"):
        from_config(config({"body": {"params": "body.*", "frozen": "100%"}}), Net())


def test_use_multi_tensor_is_refused():
    with pytest.raises(ConfigError, match="frozen: with use_multi_tensor"):
        from_config(config(use_multi_tensor=True), Net())


def on_a_rank(_):
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(Net())
    run = paddle_lr.Run(config(), model, paddle_lr.create_dataloader([BATCH, 2 * BATCH], batch_size=1), progress=False)
    history = []
    for batch in run:
        run.backward(model(batch[0]))
        history.append(model._layers.body[1].weight.tolist())
    return history


def test_two_ranks_stay_equal_across_the_thaw(on_two_ranks):
    first, second = on_two_ranks(on_a_rank)
    assert first == second and first[0] == first[1] != first[2]
