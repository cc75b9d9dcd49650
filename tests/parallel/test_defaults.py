"""What goes wrong only on several ranks, unless we see to it."""

import contextlib
import io
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_lr
from paddle_lr.paddle_internals import store

from ..run.small import config, loss_of, names_in, rows, started, values_of
from .test_modes import needs_paddle_3
from .training import connect


def network():
    paddle_lr.set_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1D(4), nn.Linear(4, 1))


def after_a_trial(_):
    dist.init_parallel_env()
    found = []
    for trying_ranks in ((), (0, 1), (0,)):
        model = paddle.DataParallel(inner := network())
        if dist.get_rank() in trying_ranks:
            model.eval(), model(paddle.ones([2, 2])), model.train()
        inner[0].bias.stop_gradient = True
        run, _ = started(config({"max_steps": 2}, learning_rate=0.1), model)
        for batch in run:
            run.backward(loss_of(model, batch), count=[1, 9][dist.get_rank()])
        found.append(values_of(model))
    return found


def test_a_forward_pass_before_the_loop_changes_nothing(on_two_ranks):
    for untried, *tried in on_two_ranks(after_a_trial):
        assert tried == [untried] * 2


def left_and_resumed(folder):
    dist.init_parallel_env()

    def train(output_dir, leaves_at=None):
        model = paddle.DataParallel(network())
        run, _ = started(config({"epochs": 3}, name="AdamW", ema={}), model, data=rows(16), output_dir=output_dir)
        for batch in run:
            loss = loss_of(model, batch)
            if run.step == leaves_at:
                break
            run.backward(loss)
        with run.evaluating():
            return values_of(model)

    train(folder, 7)
    return names_in(Path(folder)), train(folder), train(None)


def test_a_break_on_all_ranks_saves_and_each_ranks_averaged_statistics_resume(on_two_ranks):
    first, second = on_two_ranks(left_and_resumed)
    assert first[0] == ["step-4", "step-7"]
    assert first[1] == first[2] != second[1] == second[2]


def left_by_one(folder):
    dist.init_parallel_env()
    run, model = started(model=paddle.DataParallel(network()), data=rows(16), output_dir=folder)
    with mock.patch.object(store, "_SECONDS_TO_AGREE", 0.5), contextlib.redirect_stderr(io.StringIO()) as said:
        for batch in run:
            run.backward(loss_of(model, batch))
            time.sleep(2 * dist.get_rank())  # Rank 1 comes when rank 0 has given up.
            break
    return said.getvalue(), names_in(Path(folder))


def test_ranks_that_do_not_leave_together_all_skip_the_save_and_say_so(on_two_ranks):
    for said, names in on_two_ranks(left_by_one):
        assert "not by all ranks, so nothing was saved" in said and not names


def saved_first_by_rank_0(folder):
    dist.init_parallel_env()
    optimizer = paddle.optimizer.SGD(1.0, (model := network()).parameters())
    time.sleep(dist.get_rank())
    with mock.patch.object(store, "_PATIENCE_AT_FIRST", 0.2), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        paddle_lr.save_checkpoint(folder, model=model, optimizer=optimizer)
    return [str(warning.message) for warning in caught]


def test_rank_0_says_why_it_waits_before_gloo_gives_up(on_two_ranks):
    (said,), others = on_two_ranks(saved_first_by_rank_0)
    assert "not under `if rank == 0`" in said and not others and store._PATIENCE_AT_FIRST < 30


def saved_within_an_accumulation(folder):
    dist.init_parallel_env()
    found = []
    for is_resumed in (False, True):
        model = paddle.DataParallel(network())
        parts = {"model": model, "optimizer": paddle_lr.build_optimizer({"name": "SGD"}, 0.1, model)}
        inputs = paddle.to_tensor(rows(12)[dist.get_rank() :: 2])
        if is_resumed:
            paddle_lr.load_checkpoint(folder, **parts)
        else:
            with model.no_sync():
                loss_of(model, inputs[:3]).backward()
            paddle_lr.save_checkpoint(folder, **parts)
        loss_of(model, inputs[3:]).backward()
        paddle_lr.apply_update(parts["optimizer"])
        found.append(values_of(model))
    return found


def test_each_rank_gets_its_own_pending_gradients_back(on_two_ranks):
    for unbroken, resumed in on_two_ranks(saved_within_an_accumulation):
        assert resumed == unbroken


def in_float32(collective):
    """Gloo makes every sum in float16 infinite."""

    def widened(tensor, *arguments, **options):
        collective(wide := tensor.astype("float32"), *arguments, **options)
        tensor.copy_(wide.astype(tensor.dtype), False)

    return widened


def set_under_sharding(_, mode, name):
    dist.reduce, dist.all_reduce = in_float32(dist.reduce), in_float32(dist.all_reduce)
    connect(mode)
    inner = nn.LayerList([nn.Linear(4, 4, nn.initializer.Constant(1), bias_attr=False) for _ in range(2)])
    inner.to(dtype="float16")
    whole = {"OPTIMIZER": {"name": name, "learning_rate": 1e-4, "weight_decay": 0, "ema": {}}}
    optimizer, found = fleet.distributed_optimizer(paddle_lr.from_config(whole, inner)[0]), []
    for _ in range(2):
        for _ in range(20):
            sum(layer.weight.astype("float32").sum() for layer in inner).backward()
            paddle_lr.apply_update(optimizer)
        with paddle_lr.averaged_weights(optimizer):
            found.append([layer.weight.numpy().mean() for layer in inner])
        inner.set_state_dict({f"{index}.weight": np.full([4, 4], 0.5, "float16") for index in range(2)})
    return found


@pytest.mark.parametrize("mode", ["v1", pytest.param("v2", marks=needs_paddle_3)])
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_masters_and_averages_follow_a_load_under_sharding(on_two_ranks, mode, name):
    for found in on_two_ranks(set_under_sharding, mode, name):
        np.testing.assert_allclose(found, [[0.9982] * 2, [0.4982] * 2], atol=5e-4)
