"""`Model.fit` with an optimizer that keeps an average."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import FitCallback, averaged_weights, create_dataloader, from_config, import_paddle_checkpoint

ROWS = [(np.float32([1]), np.float32([-9]))] * 4
SECTIONS = [
    {"name": "Momentum", "ema": {}},
    {"name": "ScheduleFreeAdamW"},
    {"name": "Lion", "groups": {"free": {"params": "weight", "optimizer": "ScheduleFreeAdamW"}}},
]
pytestmark = pytest.mark.parametrize("section", SECTIONS, ids=lambda section: section["name"])


class Line(nn.Linear):
    def forward(self, x):
        return x @ self.weight.astype("float32") + self.bias.astype("float32")


def prepared(section, dtype="float32"):
    (network := Line(1, 1, nn.initializer.Constant(1))).to(dtype=dtype)
    optimizer, _ = from_config({"OPTIMIZER": {"learning_rate": 0.01, **section}}, network)
    model = paddle.Model(network, *(paddle.static.InputSpec([None, 1], name=name) for name in "xy"))
    model.prepare(optimizer, nn.MSELoss())
    return model, optimizer


def fit(model, epochs, *callbacks, **options):
    loader = create_dataloader(ROWS)
    model.fit(loader, loader, epochs=epochs, callbacks=[*callbacks, FitCallback()], verbose=0, **options)


def output(network):
    return network(paddle.ones([1, 1])).item()


def test_it_evaluates_predicts_and_saves_the_average(section, tmp_path):
    class Losses(paddle.callbacks.Callback):
        def on_eval_end(self, logs):
            self.last = logs["loss"][0]

    model, optimizer = prepared(section)
    fit(model, 2, losses := Losses(), save_dir=str(tmp_path))
    trained = output(model.network)
    with averaged_weights(optimizer):
        averaged = output(model.network)
    loader = create_dataloader(ROWS, "eval")
    assert [losses.last, model.evaluate(loader, verbose=0)["loss"][0]] == pytest.approx([(averaged + 9) ** 2] * 2)
    assert model.predict_batch([np.float32([[1]])])[0].item() == averaged != trained
    assert sum(tensor.item() for tensor in paddle.load(str(tmp_path / "final.pdparams")).values()) == pytest.approx(
        averaged
    )
    model.save(str(tmp_path / "exported"), training=False)
    assert output(paddle.jit.load(str(tmp_path / "exported"))) == pytest.approx(averaged)
    assert output(model.network) == trained


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["load", "import"])
def test_it_resumes_exactly(section, dtype, way, tmp_path):
    found = []
    for is_resumed in (False, True):
        with paddle.utils.unique_name.guard():
            model, optimizer = prepared(section, dtype)
            if is_resumed and way == "load":
                model.load(str(tmp_path / "0"))
            elif is_resumed:
                files = (tmp_path / "0.pdparams", tmp_path / "0.pdopt")
                import_paddle_checkpoint(*files, model=model.network, optimizer=optimizer, clock="steps")
            fit(model, 2 - is_resumed, save_dir=None if is_resumed else str(tmp_path))
        with averaged_weights(optimizer):
            averaged = output(model.network)
        found.append((output(model.network), averaged))
    assert found[0] == found[1]


def test_a_new_model_evaluates_the_loaded_average_without_the_callback(section, tmp_path):
    losses = []
    for is_loaded in (False, True):
        with paddle.utils.unique_name.guard():
            model, _ = prepared(section)
            model.load(str(tmp_path / "final")) if is_loaded else fit(model, 1, save_dir=str(tmp_path))
        losses.append(model.evaluate(create_dataloader(ROWS, "eval"), verbose=0)["loss"])
    assert losses[0] == losses[1]
