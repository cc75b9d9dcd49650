"""Small models whose weights are all 1, and what one update does to them."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import apply_update, from_config

WITH_GROUPS = [*sorted(set(paddle.optimizer.__all__) - {"Optimizer", "LBFGS", "Rprop"}), "LARS"]


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(2), nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2))


def ones(model):
    for parameter in model.parameters():
        parameter.set_value(np.ones(parameter.shape, "float32"))
    return model


def net(blocks=2):
    layers = {
        "embed": nn.Embedding(3, 2),
        "blocks": nn.LayerList(Block() for _ in range(blocks)),
        "head": nn.Linear(2, 2),
    }
    return ones(nn.LayerDict(layers))


def built(model, **section):
    return from_config({"max_steps": 4, "OPTIMIZER": {"name": "SGD", "learning_rate": 1, **section}}, model)[0]


def weights(model):
    return {name: parameter.numpy().copy() for name, parameter in model.named_parameters()}


def backward(model, gradient=1.0):
    sum((parameter * gradient).sum() for parameter in model.parameters() if not parameter.stop_gradient).backward()


def falls(model, optimizer, gradient=1.0, update=apply_update):
    """How far one update lowers each parameter. Under SGD and a gradient of 1, that is its rate."""
    before = weights(model)
    backward(model, gradient)
    update(optimizer)
    return {name: float((before[name] - now).mean()) for name, now in weights(model).items()}


def near(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


def ramp(start, end):
    return {"phases": [{"shape": "linear", "from": start, "to": end}]}
