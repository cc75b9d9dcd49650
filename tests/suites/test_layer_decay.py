"""AdamWDL in each suite, judged by how far one update moves each weight."""

import paddle
import pytest
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning, from_config

from ..support import any_run_length
from .test_optimizers import RATE, clas, detection, seg

ONE = nn.initializer.Constant(1)


class Vit(nn.Layer):
    """Its embedding comes after the blocks, and has a number in its name."""

    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = (self.create_parameter([1, 1], default_initializer=ONE) for _ in range(2))
        self.blocks = nn.LayerList(nn.Linear(1, 1, ONE, ONE) for _ in range(3))
        self.patch_embed = nn.Sequential(nn.Linear(1, 1, ONE, False))
        self.head = nn.Linear(1, 1, ONE, False)


def moves(config, gradient):
    model = Vit()
    optimizer, _ = from_config(config, model, 10)
    sum((gradient * tensor).sum() for tensor in model.parameters()).backward()
    optimizer.step()
    return {name: (1 - tensor.item()) / RATE for name, tensor in model.named_parameters()}


def detection_dl(**keys):
    return {"type": "AdamWDL", "layer_decay": 0.5, "num_layers": 3, "skip_decay_names": ["pos_embed", "cls"], **keys}


CONFIGS = {
    "PaddleClas": lambda decay: clas(name="AdamWDL", layerwise_decay=0.5, weight_decay=decay),
    "PaddleDetection": lambda decay: detection(optimizer=detection_dl(weight_decay=decay)),
    "PaddleSeg": lambda decay: seg(type="AdamWDL_CAE", layerwise_decay=0.5, weight_decay=decay),
}


def factors(suite):
    blocks = {f"blocks.{index}.{kind}": 0.5 ** (3 - index) for index in range(3) for kind in ("weight", "bias")}
    embeddings = {
        "cls_token": 1 if suite == "PaddleSeg" else 1 / 16,
        "pos_embed": 1 / 16,
        "patch_embed.0.weight": 1 / 16,
    }
    return {**blocks, **embeddings, "head.weight": 1}


@pytest.mark.parametrize("suite", CONFIGS)
@any_run_length
def test_the_rates(suite):
    assert moves(CONFIGS[suite](0.0), 1.0) == pytest.approx(factors(suite), abs=1e-5)


@pytest.mark.parametrize("suite", CONFIGS)
@any_run_length
def test_the_decay_is_applied_once_and_the_suites_own_fault_is_named(suite, recwarn):
    expected = {name: 0.5 * factor * name.endswith("weight") for name, factor in factors(suite).items()}
    assert moves(CONFIGS[suite](0.5), 0.0) == pytest.approx(expected, abs=1e-5)
    codes = [warning.message.code for warning in recwarn if warning.category is ConfigWarning]
    assert codes.count("suite-differs") == (suite != "PaddleDetection")


@pytest.mark.parametrize(
    "config",
    [
        clas(name="AdamWDL", clip_norm=1.0),
        detection(optimizer=detection_dl(), clip_grad_by_norm=1.0),
        seg(type="AdamWDL_CAE", weight_decay=0.0, grad_clip_cfg={"name": "ClipGradByNorm", "clip_norm": 1.0}),
    ],
)
@any_run_length
def test_a_clip_that_the_suite_drops_is_applied(config):
    with pytest.warns(ConfigWarning, match="does not clip"):
        assert from_config(config, Vit(), 10)[0]._grad_clip.clip_norm == 1


@any_run_length
def test_a_num_layers_that_does_not_fit_the_model_holds_and_warns():
    with pytest.warns(ConfigWarning, match="num_layers: is 4, but .* 3 layers"):
        found = moves(detection(optimizer=detection_dl(num_layers=4, weight_decay=0)), 1.0)
    assert found["blocks.2.weight"] == pytest.approx(0.25, abs=1e-5)


@pytest.mark.parametrize(
    ("layer_decay", "message"),
    [
        ({"numbered": "layers"}, "no parameter of the group has 'layers.0.'"),
        ({"numbered": "blocks", "layers": "Linear"}, "numbered: cannot stand beside"),
        ({"layers": "Linear", "count": 3}, "count: cannot stand beside"),
    ],
)
def test_mistakes_in_numbered_layers(layer_decay, message):
    groups = {"all": {"params": "*", "layer_decay": {"rate": 0.5, **layer_decay}}}
    with pytest.raises(ConfigError, match=message):
        from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 0.1, "groups": groups}}, Vit())


def test_paddleclas_lamb_is_paddles():
    model = Vit()
    exempt = {"exclude_from_weight_decay_fn": lambda tensor: tensor.ndim == 1}
    optimizer = paddle.optimizer.Lamb(RATE, 0.5, parameters=model.parameters(), **exempt)
    sum((0 * tensor).sum() for tensor in model.parameters()).backward()
    optimizer.step()
    found = moves(clas(name="Lamb", weight_decay=0.5, one_dim_param_no_weight_decay=True), 0.0)
    assert found == {name: (1 - tensor.item()) / RATE for name, tensor in model.named_parameters()}
    assert found["head.weight"] > 0.9 and found["blocks.0.bias"] == 0
