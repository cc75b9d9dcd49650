"""An update keeps its plan, and makes a new one whenever something that it depends on has changed."""

import copy
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

import paddle_lr
from paddle_lr.optim.engine.buckets import Plan
from paddle_lr.optim.members.rule import RuleMember

from .tensors import backward, parameter, read

pytest.importorskip("numba")
SECTION = {
    "learning_rate": {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": 2},
    "weight_decay": 0.1,
    "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1.0},
    "ema": {"decay": 0.5},
    "groups": {"last": {"params": "5", "learning_rate": 0.05}},
}


def started(name="Momentum", **keys):
    model = nn.ParameterList([parameter(np.eye(2) + index, regularizer=L2Decay(0.2)) for index in range(6)])
    section = {"name": name, **SECTION, **keys}
    return model, paddle_lr.from_config({"max_steps": 9, "OPTIMIZER": section}, model)[0]


def train(model, optimizer, steps, idle=()):
    for step in steps:
        gradients = np.random.default_rng(step).normal(size=(6, 2, 2))
        backward(model, [None if index in idle else gradient for index, gradient in enumerate(gradients)])
        paddle_lr.apply_update(optimizer)
    with paddle_lr.averaged_weights(optimizer):
        averages = list(map(read, model))
    return [*map(read, model), *averages]


@pytest.mark.filterwarnings("ignore:.*needs no decay")
@pytest.mark.parametrize("name", ["Momentum", "AdamW", "LARS", "Muon", "ScheduleFreeAdamW"])
def test_it_is_made_once_and_coefficients_once_for_each_bucket(name, fused):
    run = started(name, fused=fused) if fused or name not in ("Momentum", "AdamW") else pytest.skip("it is Paddle's")
    train(*run, [0])
    with (
        mock.patch.object(Plan, "__init__", side_effect=AssertionError("a new plan")),
        mock.patch.object(RuleMember, "advanced", autospec=True, side_effect=RuleMember.advanced) as advanced,
    ):
        train(*run, [1])
        run[1].state_dict()
        train(*run, [2, 3])
    assert advanced.call_count == 3 * 2


def move_to_new_memory(tensor):
    (tensor.detach() + 1)._share_buffer_to(tensor)


def halve_the_rate(tensor):
    tensor.optimize_attr["learning_rate"] = 0.5


CHANGES = {
    "memory": move_to_new_memory,
    "multiplier": halve_the_rate,
    "rate as a tensor": lambda tensor: tensor.optimize_attr.update(learning_rate=paddle.ones([])),
    "regularizer": lambda tensor: setattr(tensor, "regularizer", L1Decay(0.3)),
    "no regularizer": lambda tensor: setattr(tensor, "regularizer", None),
    "coefficient": lambda tensor: setattr(tensor.regularizer, "_coeff", 0.7),
    "need_clip": lambda tensor: setattr(tensor, "need_clip", False),
    "stop_gradient": lambda tensor: setattr(tensor, "stop_gradient", True),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_a_change_to_one_parameter_in_mid_run_acts_as_under_paddles_class(name, change):
    results = []
    for is_fused in (False, True):
        model, optimizer = started(name, fused=is_fused)
        train(model, optimizer, range(3))
        CHANGES[change](model[2])
        results.append(train(model, optimizer, range(3, 6), idle=[2] if change == "stop_gradient" else []))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_parameters_that_come_and_go_keep_their_own_counts():
    results = []
    for is_fused in (False, True):
        run = started("AdamW", fused=is_fused)
        results.append([train(*run, [step], idle) for step, idle in enumerate([[0], [0], [1, 5], [], [], [0]])])
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_users_function_is_asked_in_each_update():
    tensors, ratios = [parameter([0.0]), parameter([0.0])], {}
    optimizer = paddle_lr.AdamW(1.0, parameters=tensors, weight_decay=0, lr_ratio=ratios.__getitem__, fused=True)
    backward(tensors, [[1], [1]])
    for second in (1.0, 0.25):
        ratios.update(zip(tensors, (1.0, second)))
        optimizer.step()
    assert [tensor.item() for tensor in tensors] == pytest.approx([-2, -1.25], abs=1e-4)


@pytest.mark.parametrize("slot", ["velocity", "ema"])
def test_a_tensor_of_a_state_that_is_kept_may_be_moved_updates_later(slot):
    results = []
    for moves in (False, True):
        model, optimizer = started(fused=True)
        train(model, optimizer, [0])
        kept = optimizer.state_dict()[f"{model[1].name}_{slot}_0"].detach()
        train(model, optimizer, [1, 2])
        old_memory = paddle.zeros([1])
        if moves:
            kept._share_buffer_to(old_memory)  # So that a stale address cannot be reused for the new memory.
            kept.clone()._share_buffer_to(kept)
        del kept
        train(model, optimizer, [3, 4])
        results.append(optimizer.state_dict()[f"{model[1].name}_{slot}_0"].numpy())
    assert np.array_equal(*results)


def test_a_gradient_of_another_shape_is_refused_in_mid_run(fused):
    tensor = parameter(np.ones((4, 2)))
    optimizer = paddle_lr.Lion(0.25, parameters=[tensor], fused=fused)
    backward([tensor], [np.ones((4, 2))])
    optimizer.step()
    tensor._copy_gradient_from(paddle.ones([1, 2]))
    with pytest.raises(ValueError, match="a gradient of another shape"):
        optimizer.step()
    assert (read(tensor) == 0.75).all()


@pytest.mark.parametrize("name", ["Momentum", "Muon"])
def test_a_copy_in_mid_run_updates_its_own_tensors(name):
    first = started(name, fused=True)
    before = train(*first, range(2))
    second = copy.deepcopy(first)
    after = train(*second, range(2, 4))
    assert np.array_equal(train(*first, ()), before)
    assert np.array_equal(train(*first, range(2, 4)), after)


def test_a_copy_of_a_fused_average_in_mid_run():
    model = nn.ParameterList([parameter([0.0])])
    first = model, paddle_lr.EMA(model, 0.5, warmup=False, fused=True)
    first[1].update()
    model, ema = copy.deepcopy(first)
    model[0].set_value(paddle.ones([1]))
    ema.update()
    assert [each.state_dict()["averages"]["0"].item() for each in (first[1], ema)] == [0, 0.5]
