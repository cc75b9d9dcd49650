"""Runs that commit c7d2a7f stored after 3 of 6 updates, with settings whose defaults are now others.

`finished.json` has the weights with which that commit ended each of them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr

from .small import config, finished, rows, started, values_of

STORED = Path(__file__).with_name("stored")
SECTIONS = {
    "muon": {"name": "Muon"},
    "ema": {"ema": {}},
    "frozen_statistics": {"ema": {}, "groups": {"norm": {"params": "norm.*", "frozen": True}}},
    "without_masters": {"name": "Lion", "learning_rate": 1e-3},
}


class Network(nn.Layer):
    def __init__(self):
        super().__init__()
        self.pos_embed = self.create_parameter([1, 2, 2], default_initializer=nn.initializer.Constant(0.1))
        self.head, self.norm, self.hidden = nn.Linear(2, 1), nn.BatchNorm1D(2), nn.Linear(2, 2)

    def forward(self, x):
        weight, bias = (parameter.astype("float32") for parameter in self.hidden.parameters())
        return self.head(self.norm(x @ weight + bias) @ self.pos_embed[0])


def run_of(name, output_dir):
    paddle_lr.set_seed(0)
    model = Network()
    if name == "without_masters":
        model.hidden.to(dtype="float16")
    return started(config({"max_steps": 6}, **SECTIONS[name]), model, 4, rows(24), output_dir=output_dir)


@pytest.fixture
def continued(tmp_path):
    def load(name):
        run, model = run_of(name, shutil.copytree(STORED / name, tmp_path / name))
        assert run.step == 3
        return run, model

    return load


def weights_at_the_end(name):
    return json.loads((STORED / "finished.json").read_text())[name]


def test_each_tensor_keeps_the_optimizer_whose_state_it_has(continued):
    new, (run, model) = run_of("muon", None)[0], continued("muon")
    for optimizer, expected in ((new.optimizer, "AdamW AdamW Muon"), (run.optimizer, "Muon Muon AdamW")):
        table = paddle_lr.describe(optimizer)
        assert [table[name].optimizer for name in ("pos_embed", "head.weight", "hidden.weight")] == expected.split()
    # The gradient of the bias before the BatchNorm is rounding noise, which AdamW scales up. The mean follows it.
    names = [name for name, tensor in model.named_parameters() for _ in range(int(tensor.size))]
    is_steady = ~np.isin(names, ["hidden.bias", "norm._mean"])
    expected = np.array(weights_at_the_end("muon"))[is_steady]
    assert np.array(finished(run, model))[is_steady] == pytest.approx(expected, abs=1e-4)


def test_an_average_without_a_warm_up_goes_on_from_its_saved_values(continued):
    run, model = continued("ema")
    with run.evaluating():
        expected = model.head.weight.numpy()
    assert expected == pytest.approx(run_of("ema", None)[1].head.weight.numpy(), abs=1e-3)
    for batch in run:
        run.backward((model(batch) - 1).square().mean())
        decay = run.step / (run.step + 9)
        expected = decay * expected + (1 - decay) * model.head.weight.numpy()
    assert values_of(model) == pytest.approx(weights_at_the_end("ema"), abs=1e-5)
    with run.evaluating():
        assert model.head.weight.numpy() == pytest.approx(expected, abs=1e-6)


def test_statistics_that_had_moved_in_a_frozen_group_stay_as_they_were_saved(continued):
    run, model = continued("frozen_statistics")
    saved = values_of(model.norm)
    finished(run, model)
    assert run.step == 6 and values_of(model.norm) == saved != values_of(Network().norm)


def test_weights_without_masters_get_them_and_keep_their_state(continued):
    run, model = continued("without_masters")
    # Not the last bias: before a BatchNorm its gradient is rounding noise, whose sign Lion follows.
    np.testing.assert_allclose(finished(run, model)[:-2], weights_at_the_end("without_masters")[:-2], atol=2e-3)
    masters = run.optimizer.state_dict()["master_weights"]
    assert [master.dtype for master in masters.values()] == [paddle.float32] * 2
