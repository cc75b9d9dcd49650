"""What earlier releases stored.

Commit 06b2aa6 wrote `checkpoint_v1_wrapped`: the model of `build`, under `MixPrecisionLayer`, after one update on the
input [1, 2]. Its names start with `_layers.`.
"""

import warnings
from pathlib import Path

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from paddle_lr import EMA, from_config, load_checkpoint, save_checkpoint
from paddle_lr.checkpoint import folder, upgrade
from paddle_lr.checkpoint.protocol import Saved

WRAPPED = Path(__file__).with_name("checkpoint_v1_wrapped")
COSINE = {"name": "CosineAnnealingDecay", "learning_rate": 0.1, "T_max": 5, "iter_step": True}
SECTION = {"name": "Adam", "learning_rate": COSINE}
# The weights that 06b2aa6 saved, and those that it had after one more update, on the input [-3, 0.5].
SAVED = [0.025, 0.15, 0.275, 0.4, 0.025, 0.15, 0.025, 0.15, 0.025]
CONTINUED = [-0.0348151, 0.0917924, 0.2143272, 0.3391961, -0.0358693, 0.0886092, -0.0357219, 0.0894805, -0.0369085]


def build(is_wrapped=False):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    return MixPrecisionLayer(model, "bfloat16") if is_wrapped else model


def weights_of(model):
    return [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_checkpoint_with_wrapper_prefixes_continues_as_in_its_release(is_wrapped):
    assert '"_layers.0.weight"' in (WRAPPED / folder.MANIFEST).read_text()
    model = build(is_wrapped)
    optimizer, scheduler = from_config({"epochs": 1, "OPTIMIZER": SECTION}, model, 5)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert load_checkpoint(WRAPPED, model=model, optimizer=optimizer) == "wrapped"
    assert scheduler.last_epoch == 1
    assert weights_of(model) == pytest.approx(SAVED, abs=1e-6)

    model(paddle.to_tensor([[-3.0, 0.5]])).square().mean().backward()
    (MixPrecisionOptimizer(optimizer) if is_wrapped else optimizer).step()
    assert weights_of(model) == pytest.approx(CONTINUED, abs=1e-6)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_checkpoint_with_wrapper_prefixes_loads_without_an_optimizer(is_wrapped):
    model = build(is_wrapped)
    load_checkpoint(WRAPPED, model=model, optimizer=None)
    assert weights_of(model) == pytest.approx(SAVED, abs=1e-6)


def test_every_component_loses_the_prefixes():
    def components(name):
        model = {"tensors": {name: 1}, "stop_gradient": [name], "left_out": {name: 2}, "per_rank": {name: 3}}
        return {
            "model": Saved({**model, "ties": {}}, {name: 4}),
            "optimizer": Saved({"settings": {name: 5}}, {f"moment1/{name}": 6, "0": 7}),
            "gradients": Saved([name]),
            "pending_gradients": Saved(None, {name: 8}),
            "averaged_names": Saved({"state.ema": {"_layers.kept": name}}),
            "extra": Saved({"_layers.kept": 9}),
        }

    assert upgrade.current_components(components("_layers._layer.bias"), {"bias"}, False) == components("bias")


def test_a_model_keeps_an_attribute_that_is_named_like_a_prefix(tmp_path):
    saved, loaded = (nn.Sequential(("_layers", nn.Linear(2, 2))) for _ in range(2))
    save_checkpoint(tmp_path, model=saved, optimizer=paddle.optimizer.SGD(0.1, saved.parameters()))
    load_checkpoint(tmp_path, model=loaded, optimizer=None)
    assert weights_of(loaded) == weights_of(saved)


def test_a_checkpoint_without_averaged_names_gives_its_average(tmp_path):
    model = build()
    ema = EMA(model)
    ema.update()
    average = weights_of(model)
    model[1].bias.set_value(model[1].bias + 1)
    save_checkpoint(tmp_path, model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()), state={"ema": ema})
    manifest = folder.manifest_of(tmp_path)
    del manifest["state"]["shared"]["averaged_names"]
    folder.commit(tmp_path / manifest["folder"], manifest["state"], manifest["files"])

    load_checkpoint(tmp_path, model=model, optimizer=None)
    assert weights_of(model) == pytest.approx(average)


def test_a_run_without_earlier_sections_has_had_that_of_its_best():
    def earlier_sections(record, best):
        return upgrade.current_run_record(record, best)["earlier_sections"]

    record = {"section": "second"}
    assert earlier_sections(record, {"section": "first"}) == ["first"]
    assert earlier_sections(record, record) == []
    assert earlier_sections(record, None) == []
    assert earlier_sections({**record, "earlier_sections": []}, {"section": "first"}) == []
