"""A layer that no backward pass has reached, under the rules that a gradient of zeros would move."""

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from paddle_lr import from_config, load_checkpoint, save_checkpoint

SECTIONS = [
    *({"name": name} for name in ("LARS", "Lion", "Muon", "ScheduleFreeAdamW")),
    {"name": "Lion", "fused": True},
    {"name": "AdamW", "groups": {"first": {"params": "0.*", "optimizer": "Lion"}}},
]
pytestmark = pytest.mark.parametrize("section", SECTIONS, ids=lambda section: " ".join(map(str, section.values())))


@paddle.no_grad()
def _zero_in_place(model, _):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()


CLEARS = {
    "optimizer": lambda _, optimizer: optimizer.clear_grad(),
    "dropping": lambda _, optimizer: optimizer.clear_grad(set_to_zero=False),
    "model": lambda model, _: model.clear_gradients(),
    "parameters": lambda model, _: [parameter.clear_grad() for parameter in model.parameters()],
    "in place": _zero_in_place,
}


def started(section):
    model = nn.LayerList([nn.Linear(3, 3) for _ in range(3)])
    return model, from_config({"OPTIMIZER": {"learning_rate": 0.1, "weight_decay": 0.1, **section}}, model)[0]


def backward(*layers, factor=1.0):
    (sum(layer(paddle.ones([3])) for layer in layers).sum() * factor).backward()


@pytest.mark.parametrize("clear", CLEARS)
def test_it_stays_however_the_gradients_are_cleared(section, clear):
    model, optimizer = started(section)
    weights = []
    for used in (2, 1, 1, 1, 2):
        backward(*[model[1], model[0]][:used])
        optimizer.step()
        CLEARS[clear](model, optimizer)
        weights.append(model[0].weight.tolist())
    assert weights[0] == weights[3] != weights[4]


def test_it_stays_if_the_loop_also_clips_in_place(section):
    model, optimizer = started(section)
    weights = []
    for used in (2, 1, 1):
        backward(*[model[1], model[0]][:used])
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        _zero_in_place(model, optimizer)
        weights.append(model[0].weight.tolist())
    assert weights[0] == weights[2]


def test_a_pass_that_was_cleared_before_the_first_step_does_not_count(section):
    model, optimizer = started(section)
    before = model[0].weight.tolist()
    backward(model[0])
    model.clear_gradients()
    backward(model[1])
    optimizer.step()
    assert model[0].weight.tolist() == before


@pytest.mark.parametrize("factor", [0.0, 1.0])
def test_a_computed_gradient_is_applied_by_each_step(section, factor):
    model, optimizer = started(section)
    backward(model[0])
    optimizer.step()
    optimizer.clear_grad()
    backward(model[0], factor=factor)
    for _ in range(2):
        before = model[0].weight.tolist()
        optimizer.step()
        assert model[0].weight.tolist() != before and model[0].bias.grad.tolist() == [factor] * 3


def test_it_stays_after_a_resume_from_zeroed_gradients(section, tmp_path):
    model, optimizer = started(section)
    model[0].weight.grad = paddle.zeros([3, 3])
    save_checkpoint(tmp_path, model=model, optimizer=optimizer)
    model, optimizer = started(section)
    load_checkpoint(tmp_path, model=model, optimizer=optimizer)
    before = model[0].weight.tolist()
    backward(model[1])
    optimizer.step()
    assert model[0].weight.tolist() == before


def test_it_stays_with_main_gradients(section):
    model, optimizer = started(section)
    MixPrecisionLayer(model, "bfloat16")
    optimizer, weights = MixPrecisionOptimizer(optimizer), []
    for used in (2, 1, 1, 2):
        backward(*[model[1], model[0]][:used])
        optimizer.step()
        optimizer.clear_grad()
        weights.append(model[0].weight.tolist())
    assert weights[0] == weights[2] != weights[3]
