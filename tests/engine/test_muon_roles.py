"""Which tensors Muon orthogonalizes, and how."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import Muon, apply_update, describe, from_config, load_checkpoint, save_checkpoint


class Tensors(nn.Layer):
    def __init__(self, **shapes):
        super().__init__()
        for name, shape in shapes.items():
            self.add_parameter(name, self.create_parameter(shape, default_initializer=nn.initializer.Constant()))


class ClsHead(nn.Sequential):
    pass


def linear():
    return nn.Linear(4, 4)


def built(model, **keys):
    return from_config({"OPTIMIZER": {"name": "Muon", "learning_rate": 0.1, **keys}}, model)[0]


def hidden(optimizer):
    return {name.removesuffix(".weight") for name, row in describe(optimizer).items() if row.optimizer == "Muon"}


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (lambda: {"a": linear(), "b": linear()}, {"a"}),
        (lambda: {"classifier": linear(), "a": linear(), "b": linear()}, {"a", "b"}),
        (lambda: {"lm_head": linear(), "aux_head": linear(), "a": linear()}, {"a"}),
        (lambda: {"head": nn.Sequential(linear(), nn.ReLU(), linear()), "a": linear()}, {"head.0", "a"}),
        (lambda: {"heads": nn.LayerList([linear(), linear()]), "a": linear()}, {"a"}),
        (lambda: {"top": ClsHead(linear(), linear()), "a": linear()}, {"top.0", "a"}),
        (lambda: {"multi_head_attn": nn.Sequential(linear()), "out": linear()}, {"multi_head_attn.0"}),
        (lambda: {"a": linear(), "b": nn.Conv2D(4, 4, 3), "out": nn.Conv2D(4, 2, 1)}, {"a", "b"}),
        (lambda: {"a": nn.Conv2D(4, 4, 1), "out": linear()}, {"a"}),
        (lambda: {"a": nn.Conv2D(4, 4, 1), "b": nn.Conv2D(4, 4, 3)}, {"a", "b"}),
        (lambda: {"grey": nn.Conv2D(1, 4, 3), "depthwise": nn.Conv2D(4, 4, 3, groups=4), "out": linear()}, {"grey"}),
        (
            lambda: {
                "vit": Tensors(pos_embed=[1, 5, 4], cls_token=[1, 1, 4], relative_position_bias_table=[9, 2]),
                "more": Tensors(positions=[5, 4], wpe=[5, 4], gamma=[4, 1, 1], w1=[2, 4, 4], weight_ih=[4, 4]),
                "words": nn.Embedding(9, 4),
            },
            {"more.w1", "more.weight_ih"},
        ),
    ],
)
def test_what_is_hidden(layers, expected):
    assert hidden(built(nn.LayerDict(layers()))) == expected


def test_a_group_overrules_the_choice():
    model = nn.LayerDict({"words": nn.Embedding(9, 4), "a": linear(), "head": linear()})
    groups = {"on": {"params": "head.*", "orthogonalize": True}, "off": {"params": "a.*", "orthogonalize": False}}
    assert hidden(built(model, groups=groups)) == {"head"}


def test_a_group_that_names_muon_gives_it_the_ends_but_no_table():
    model = nn.LayerDict({"words": nn.Embedding(9, 4), "vit": Tensors(pos_embed=[1, 5, 4]), "head": linear()})
    groups = {"all": {"params": "*", "optimizer": "Muon"}}
    assert hidden(built(model, name="AdamW", groups=groups)) == {"words", "head"}


def moves(model, optimizer, gradients):
    sum((parameter * gradient).sum() for parameter, gradient in zip(model.parameters(), gradients)).backward()
    before = [parameter.numpy() for parameter in model.parameters()]
    apply_update(optimizer)
    return [parameter.numpy() - old for parameter, old in zip(model.parameters(), before)]


@pytest.mark.parametrize("make", [built, lambda model: Muon(0.1, parameters=model.parameters())])
def test_each_expert_of_a_stack_moves_as_it_would_alone(make):
    model, gradient = Tensors(stack=[2, 3, 5], first=[3, 5], second=[3, 5]), paddle.randn([2, 3, 5])
    stack, *alone = moves(model, make(model), [gradient, *gradient])
    np.testing.assert_allclose(stack, alone, atol=1e-6)


def test_without_a_model_the_generated_names_tell():
    layers = [nn.Embedding(9, 4), nn.Conv2D(4, 4, 3, groups=4), Tensors(pos=[1, 5, 4]), nn.Conv1D(4, 4, 3), linear()]
    model = nn.LayerList(layers)
    optimizer = Muon(parameters=model.parameters())
    moves(model, optimizer, [1] * len(model.parameters()))
    state = optimizer.state_dict()
    assert [f"{layer.parameters()[0].name}_momentum_0" in state for layer in layers] == [False] * 3 + [True] * 2


def test_a_tensor_keeps_the_rule_whose_state_it_has_unless_its_group_says_otherwise(tmp_path):
    model = nn.LayerDict({"a": linear(), "head": linear()})
    swapped = {"on": {"params": "head.*", "orthogonalize": True}, "off": {"params": "a.*", "orthogonalize": False}}
    moves(model, saved := built(model, groups=swapped), [1] * 4)
    save_checkpoint(tmp_path, model=model, optimizer=saved)
    with pytest.warns(UserWarning, match="group from on to default"):
        load_checkpoint(tmp_path, model=model, optimizer=(optimizer := built(model)))
    assert hidden(optimizer) == {"head"}
    written = built(model, groups={"off": {"params": "head.*", "orthogonalize": False}})
    with pytest.raises(ValueError, match=r"has the state \['momentum'\]"):
        load_checkpoint(tmp_path, model=model, optimizer=written)
