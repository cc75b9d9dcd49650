import re

import paddle
import pytest
import yaml
from paddle import nn

from paddle_lr import ConfigError, ConfigWarning

from .models import Block, built, falls, near, net, ones


class SwinTransformerBlock(Block):
    pass


class Stage(nn.Layer):
    def __init__(self, depth, merges):
        super().__init__()
        self.blocks = nn.LayerList(SwinTransformerBlock() for _ in range(depth))
        self.downsample = nn.Linear(2, 2) if merges else None


class Swin(nn.Layer):
    def __init__(self):
        super().__init__()
        self.patch_embed = nn.Linear(2, 2)
        self.layers = nn.LayerList([Stage(2, True), Stage(3, True), Stage(1, False)])
        self.norm, self.head = nn.LayerNorm(2), nn.Linear(2, 2)
        self.absolute_pos_embed = self.create_parameter([1, 2, 2])


def rates(model, layer_decay, params="*", **first):
    return falls(ones(model), built(model, groups={**first, "all": {"params": params, "layer_decay": layer_decay}}))


def by_prefix(moved, depths, rate):
    return near({name: rate ** next(depths[prefix] for prefix in depths if name.startswith(prefix)) for name in moved})


def test_resnet_18():
    moved = rates(paddle.vision.models.resnet18(), {"rate": 0.8, "layers": "BasicBlock"})
    trained = {name: rate for name, rate in moved.items() if not name.endswith(("_mean", "_variance"))}
    blocks = {f"layer{index // 2 + 1}.{index % 2}.": 8 - index for index in range(8)}
    assert len(trained) == 62 and trained == by_prefix(trained, {"conv1": 9, "bn1": 9, **blocks, "fc": 0}, 0.8)


SWIN_DEPTHS = {
    **{"absolute_pos_embed": 7, "patch_embed": 7, "layers.0.blocks.0": 6, "layers.0.": 5},
    **{"layers.1.blocks.0": 4, "layers.1.blocks.1": 3, "layers.1.": 2, "layers.2.": 1, "norm": 0, "head": 0},
}


@pytest.mark.parametrize("layers", ["SwinTransformerBlock", "Block", ["Block", "SwinTransformerBlock"]])
def test_swins_blocks_count_across_stages(layers):
    moved = rates(Swin(), {"rate": 0.5, "layers": layers})
    assert moved == by_prefix(moved, SWIN_DEPTHS, 0.5)


def test_the_whole_model_counts_whatever_the_group_has():
    moved = rates(Swin(), {"rate": 0.5, "layers": "Block"}, "layers.1.*")
    assert moved == by_prefix(
        moved, {prefix: depth for prefix, depth in SWIN_DEPTHS.items() if "layers.1" in prefix} | {"": 0}, 0.5
    )


def test_only_the_outermost_layers_count():
    moved = rates(Swin(), {"rate": 0.5, "layers": ["Block", "Stage"]})
    assert [moved[f"layers.{index}.blocks.0.norm.bias"] for index in range(3)] == [1 / 8, 1 / 4, 1 / 2]


def test_a_number_that_counts_stages_is_refused_with_a_form_that_works():
    with pytest.raises(ConfigError, match=r"count the 3 stages 'layers\.N'") as caught:
        rates(Swin(), 0.5)
    written = yaml.safe_load(re.search("`(.*)`", caught.value.problem)[1])
    assert written == {"layer_decay": {"rate": 0.5, "layers": "SwinTransformerBlock"}}


def test_a_number_on_a_part_of_the_stack_is_refused():
    with pytest.raises(ConfigError, match=r"4 stages.*layers: DenseLayer"):
        rates(paddle.vision.models.densenet121(), 0.5)
    with pytest.raises(ConfigError, match=r"group's 2 of the 3 layers 'blocks\.N'.*layers: Block}"):
        rates(net(3), 0.5, first={"params": "blocks.0.*", "frozen": True})


def test_a_number_on_a_plain_stack_is_quiet_and_agrees_with_the_class():
    model = net(3)
    for block in model["blocks"]:
        block.experts = nn.LayerList(nn.Linear(2, 2) for _ in range(2))
    assert rates(model, 0.5) == rates(model, {"rate": 0.5, "layers": "Block"})
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2), 2)
    assert rates(encoder, 0.5) == rates(encoder, {"rate": 0.5, "layers": "TransformerEncoderLayer"})


@pytest.mark.parametrize(
    ("model", "layer_decay", "params", "message"),
    [
        (paddle.vision.models.resnet18, 0.5, "*", "several stacks.*{rate: 0.5, layers: BasicBlock}"),
        (net, 0.5, "head.*", "no numbered layers.*{rate: 0.5, layers: Block}"),
        (net, {"rate": 0.5, "layers": "Blok"}, "*", r"layers\[0\]: .*did you mean 'Block'"),
        (net, {"rate": 0.5}, "*", "layers: this key is missing"),
        (net, {"rate": 2, "layers": "Block"}, "*", "rate: must be between 0 and 1"),
        (Swin, {"rate": 0.5, "layers": "Swin"}, "*", "class of the whole model"),
    ],
)
def test_mistakes(model, layer_decay, params, message):
    with pytest.raises(ConfigError, match=message):
        rates(model(), layer_decay, params)


@pytest.mark.parametrize(
    ("model", "layer_decay", "params", "message"),
    [
        (net, {"rate": 0.5, "layers": "LayerList"}, "*", "counts one LayerList.*layers: Block"),
        (net, {"rate": 0.5, "layers": "Block"}, "head.*", "has no effect"),
    ],
)
def test_doubts(model, layer_decay, params, message):
    with pytest.warns(ConfigWarning, match=message):
        built(model(), groups={"all": {"params": params, "layer_decay": layer_decay}})
