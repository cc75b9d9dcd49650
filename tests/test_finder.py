import math
import random
import time
from contextlib import nullcontext
from functools import partial
from itertools import count

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import find_lr, from_config, group_lrs

from .checkpoint.runs import Run, section
from .devices import enabled_scaler
from .support import any_run_length, close

pytestmark = [pytest.mark.filterwarnings("ignore:the loss"), pytest.mark.usefixtures("device")]


def loss_of(model, batch):
    return (model(batch[0]) - np.random.rand() - random.random()).square().mean()


def bowl():
    """With the loss w ** 2, SGD converges below a rate of 1."""
    model = nn.Linear(1, 1, nn.initializer.Constant(1.0), bias_attr=False)
    return model, paddle.optimizer.SGD(0.5, model.parameters()), [(paddle.ones([1, 1]), paddle.zeros([1, 1]))]


def test_a_loss_of_shape_1():
    shaped = find_lr(*bowl(), lambda model, batch: model(batch[0]).square().reshape([1]), steps=9, progress=False)
    assert shaped.losses == find_lr(*bowl(), nn.MSELoss(), steps=9, progress=False).losses


def test_rates_rise_exponentially_and_the_test_stops_on_divergence():
    result = find_lr(*bowl(), nn.MSELoss(), start_lr=1e-4, end_lr=100, steps=61, smoothing=0.5)
    assert result.lrs == close([10 ** (step / 10 - 4) for step in range(len(result.losses))])
    assert 1 < result.lrs[-1] < 100 and 0.01 < result.suggestion < 0.2
    assert result.losses[:2] == pytest.approx([1, (0.5 + (1 - 2e-4) ** 2) / 1.5])


@pytest.mark.parametrize("name", ["AdamW", "Momentum", "LARS"])
@pytest.mark.parametrize(("steps", "fails"), [(0, False), (3, False), (3, True)])
def test_the_run_goes_on_as_if_nothing_happened(name, steps, fails):
    calls = count()

    def failing(model, batch):
        if fails and next(calls) == 9:
            raise KeyboardInterrupt
        return loss_of(model, batch)

    def ending(searches):
        run = Run(section(name))
        updates = run.updates()
        for _ in range(steps):
            next(updates)
        if searches:
            with pytest.raises(KeyboardInterrupt) if fails else nullcontext():
                find_lr(run.model, run.optimizer, run.loader, failing, steps=20, progress=False)
        list(updates)
        slots = [key.rpartition("_")[2] for key in run.optimizer.state_dict()]
        return run.weights(), run.seen, slots

    assert ending(True) == ending(False)


def test_gradients_modes_the_scaler_and_a_plain_rate_are_kept():
    model, optimizer, batches = bowl()
    model(batches[0][0]).sum().backward()
    model.eval()
    scaler = enabled_scaler(init_loss_scaling=4, incr_every_n_steps=1)
    find_lr(model, optimizer, batches, nn.functional.mse_loss, steps=5, scaler=scaler)
    assert (model.training, scaler.scale(paddle.ones([1])).item()) == (False, 4)
    model(batches[0][0]).sum().backward()
    optimizer.step()
    assert model.weight.item() == 0


def test_buffers_of_any_kind_and_a_layer_in_evaluation_mode():
    class Changing(nn.Layer):
        def __init__(self):
            super().__init__()
            self.rnn, self.drop = nn.GRU(1, 1), nn.Dropout()
            self.register_buffer("grown", paddle.ones([1]))

        def forward(self, x):
            assert not self.drop.training
            paddle.assign(paddle.zeros([3]), self.grown)
            self.register_buffer("late", x)
            return self.rnn(x)[0]

    model, x = Changing(), paddle.ones([1, 1, 1])
    model.drop.eval()
    before = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    find_lr(model, paddle.optimizer.Adam(parameters=model.parameters()), [(x, x)], partial(nn.functional.l1_loss))
    assert {name: tensor.tolist() for name, tensor in model.state_dict().items()} == before


class Noise(paddle.io.Dataset):
    def __len__(self):
        return 50

    def __getitem__(self, index):
        time.sleep(0.01)
        return np.random.rand(1).astype("float32"), np.zeros(1, "float32")


def test_paddles_own_loader_keeps_its_epoch_and_stops_drawing():
    sampler = paddle.io.DistributedBatchSampler(Noise(), 2, shuffle=True)
    np.random.seed(0)
    find_lr(*bowl()[:2], paddle.io.DataLoader(Noise(), batch_sampler=sampler), nn.MSELoss(), steps=3)
    time.sleep(0.1)
    assert (sampler.epoch, np.random.rand()) == (0, np.random.RandomState(0).rand())


@any_run_length
def test_groups_keep_the_proportions_of_their_peaks():
    model, seen = nn.Linear(1, 1), []
    groups = {"slow": {"params": "bias", "learning_rate": {"ref": "default", "scale": 0.1, "delay": "50%"}}}
    optimizer, _ = from_config({"epochs": 1, "OPTIMIZER": {**section("SGD"), "groups": groups}}, model, 100)

    def watching(model, batch):
        seen.append((group_lrs(optimizer), model.bias.item()))
        return model(batch).sum()

    find_lr(model, optimizer, [paddle.ones([1, 1])], watching, start_lr=1, steps=2)
    assert seen == [({"default": 1, "slow": close(0.1)}, 0), (close({"default": 10, "slow": 1}), pytest.approx(-0.1))]


@pytest.mark.parametrize("seed", range(10))
def test_noise_gives_no_suggestion(seed):
    draw = np.random.RandomState(seed).randn
    with pytest.warns(UserWarning, match="did not fall"):
        assert find_lr(*bowl(), lambda model, batch: model(batch[0]).sum() * 0 + 2 + 0.2 * draw()).suggestion is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loader": []}, "no batch"),
        ({"loader": iter([])}, "would be used up"),
        ({"end_lr": 1e-9}, "above start_lr"),
        ({"loss_fn": lambda model, batch: 1.0}, "a tensor of one number"),
        ({"loss_fn": lambda model, batch: model(batch[0]).sum() * math.inf}, "not finite"),
    ],
)
def test_refusals(changes, message):
    arguments = {**dict(zip(("model", "optimizer", "loader"), bowl())), "loss_fn": nn.MSELoss(), **changes}
    with pytest.raises((TypeError, ValueError), match=message):
        find_lr(**arguments)
    assert arguments["model"].weight.item() == 1


def test_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    result = find_lr(*bowl(), nn.MSELoss())
    (axes,) = result.plot(tmp_path / "a.svg").axes
    assert (axes.get_xscale(), list(axes.lines[0].get_ydata())) == ("log", result.losses)
    assert f"Suggestion: {result.suggestion:.2g}" in (tmp_path / "a.svg").read_text()
