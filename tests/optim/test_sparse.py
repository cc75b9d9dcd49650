"""Paddle's ops abort the process on a sparse gradient, or lose some of its rows."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import apply_update

from .models import WITH_GROUPS, built, ones, weights

PADDLES = [name for name in WITH_GROUPS if name != "LARS"]
LAZY = {"table": {"types": "Embedding", "optimizer": {"name": "Adam", "lazy_mode": True}, "weight_decay": 0}}


class Lookup(nn.Layer):
    def __init__(self, rows, width, sparse):
        super().__init__()
        self.weight, self.sparse = self.create_parameter([rows, width]), sparse

    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight, sparse=self.sparse)


def trained(sparse, table=nn.Embedding, model=None, **section):
    model = model or ones(nn.LayerDict({"table": table(5, 2, sparse=sparse), "head": nn.Linear(2, 1)}))
    optimizer = built(model, learning_rate=0.1, **section)
    for ids in ([1, 2, 2], [3, 1], [0]):
        model["head"](model["table"](paddle.to_tensor(ids))).square().sum().backward()
        apply_update(optimizer)
    return weights(model)["table.weight"]


@pytest.mark.parametrize("name", PADDLES)
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"table": Lookup},
        {"weight_decay": 0.5},
        {"weight_decay": 0.5, "no_weight_decay_name": "table"},
        {"grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1}, "groups": {"own": {"params": "table.*"}}},
        {"grad_clip": {"name": "ClipGradByNorm", "value": 1}},
    ],
)
def test_a_sparse_gradient_trains_as_a_dense_one(name, keys):
    np.testing.assert_allclose(trained(True, name=name, **keys), trained(False, name=name, **keys), 1e-5)


@pytest.mark.parametrize("name", ["AdamW", "LARS"])
def test_a_lazy_group_moves_only_the_rows_in_use(name):
    table = trained(True, name=name, weight_decay=0.5, groups=LAZY)
    assert (table[:4] != 1).all() and (table[4] == 1).all()
    assert table[2].min() > trained(False, name=name, weight_decay=0.5, groups=LAZY)[2].max()


@pytest.mark.parametrize(
    "section",
    [
        {"name": "LARS"},
        {"name": "Adam", "use_multi_tensor": True},
        {"name": "AdamW", "lazy_mode": True},
        {"name": "Adam", "lazy_mode": True, "weight_decay": 0.1},
        {"grad_clip": {"name": "ClipGradByValue", "value": 1}},
        {"grad_clip": {"name": "ClipGradByValue", "value": 1}, "groups": LAZY},
        {"groups": {"table": {"types": "Embedding", "optimizer": "LARS"}}},
        {"name": "LBFGS"},
    ],
    ids=str,
)
def test_a_refusal_names_the_parameter_and_changes_nothing(section):
    model = ones(nn.LayerDict({"head": nn.Linear(2, 1), "table": nn.Embedding(5, 2, sparse=True)}))
    with pytest.raises(ValueError, match=r"table\.weight has a sparse gradient"):
        trained(True, model=model, **section)
    assert all((array == 1).all() for array in weights(model).values())
