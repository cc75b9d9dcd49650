import copy

import numpy as np
import paddle
import pytest

from paddle_lr import ConfigError, build_lr, build_optimizer, from_config, register_optimizer

ALL = sorted(set(paddle.optimizer.__all__) - {"Optimizer"})
DECAYING = [name for name in ALL if name not in ("LBFGS", "Rprop")]
HALVING = {"name": "ExponentialDecay", "learning_rate": 0.1, "gamma": 0.5}


class Net(paddle.nn.Layer):
    def __init__(self, **linear):
        super().__init__()
        self.fc = paddle.nn.Linear(2, 2, **linear)
        self.table = paddle.nn.Embedding(2, 2)
        for parameter in self.parameters():
            parameter.set_value(np.linspace(1, 2, int(parameter.size), dtype="float32").reshape(parameter.shape))


def moves(optimizer, model, gradient=-0.01, update=None):
    """How far each parameter goes in one update, when every element has this gradient."""
    before = {name: parameter.numpy().copy() for name, parameter in model.named_parameters()}

    def loss():
        optimizer.clear_grad()
        total = sum((parameter * gradient).sum() for parameter in model.parameters())
        total.backward()
        return total

    if isinstance(optimizer, paddle.optimizer.LBFGS):
        optimizer.step(loss)
    else:
        (update or (lambda _: optimizer.step()))(loss())
    return {name: parameter.numpy() - before[name] for name, parameter in model.named_parameters()}


def moves_of(section, gradient=-0.01, **linear):
    model = Net(**linear)
    return moves(build_optimizer(section, 0.1, model), model, gradient)


def same(first, second):
    return {name for name in first if np.allclose(first[name], second[name], rtol=0, atol=1e-6)}


@pytest.mark.parametrize("name", ALL)
def test_every_paddle_optimizer_moves_as_if_built_by_hand(name):
    model, twin = Net(), Net()
    optimizer, _ = from_config({"OPTIMIZER": {"name": name, "learning_rate": "1e-1"}}, model, 10)
    moved = moves(optimizer, model)
    assert isinstance(optimizer, paddles := getattr(paddle.optimizer, name)) and type(optimizer).__name__ == name
    assert same(moved, moves(paddles(0.1, parameters=twin.parameters()), twin)) == set(moved)
    assert all(move.any() for move in moved.values())


def test_the_optimizer_follows_the_scheduler_and_the_config_is_unchanged():
    model = Net()
    config = {"OPTIMIZER": {"name": "Momentum", "momentum": 0, "use_nesterov": "false", "learning_rate": HALVING}}
    before = copy.deepcopy(config)
    optimizer, scheduler = from_config(config, model, num_iters=2)
    for rate in (0.1, 0.1, 0.05):
        assert moves(optimizer, model, gradient=1)["fc.bias"] == pytest.approx(-rate, rel=1e-5)
        scheduler.step()
    assert config == before


@pytest.mark.parametrize(
    ("name", "decay", "expected"),
    [
        ("SGD", 1, [-0.1, -0.2]),
        ("SGD", {"name": "L2", "value": "5e-1"}, [-0.05, -0.1]),
        ("Momentum", {"name": "l1", "value": 0.5}, [-0.05, -0.05]),
        ("AdamW", {"name": "L2", "value": 0.5}, [-0.05, -0.1]),
        ("AdamW", None, [-0.001, -0.002]),
        ("AdamW", 0, [0, 0]),
    ],
)
def test_weight_decay(name, decay, expected):
    assert moves_of({"name": name, "weight_decay": decay}, gradient=0)["fc.bias"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "options", [*({"name": name} for name in DECAYING), {"name": "Momentum", "use_multi_tensor": True}], ids=str
)
@pytest.mark.parametrize(
    ("exemption", "exempt"),
    [
        ({"no_weight_decay_name": " table  bias "}, {"table.weight", "fc.bias"}),
        ({"no_weight_decay_name": ["table"]}, {"table.weight"}),
        ({"one_dim_param_no_weight_decay": True}, {"fc.bias"}),
    ],
)
def test_every_optimizer_honours_exemptions(options, exemption, exempt):
    moved = moves_of(options | {"weight_decay": 0.5} | exemption)
    assert same(moved, moves_of(options | {"weight_decay": 0})) == exempt
    assert same(moved, moves_of(options | {"weight_decay": 0.5})) == set(moved) - exempt


@pytest.mark.parametrize("name", ["SGD", "Momentum", "AdamW"])
def test_an_exemption_outranks_a_parameters_own_regularizer(name):
    attributes = paddle.ParamAttr(regularizer=paddle.regularizer.L2Decay(0.5))
    assert not moves_of({"name": name, "no_weight_decay_name": "bias"}, gradient=0, bias_attr=attributes)[
        "fc.bias"
    ].any()
    assert moves_of({"name": name, "weight_decay": 0}, gradient=0, bias_attr=attributes)["fc.bias"].all()


def test_exemptions_stay_with_their_optimizer():
    model = Net()
    exempting = build_optimizer({"name": "SGD", "weight_decay": 0.5, "no_weight_decay_name": "bias"}, 0.1, model)
    plain = paddle.optimizer.SGD(0.1, model.parameters(), weight_decay=0.5)
    assert not moves(exempting, model, gradient=0, update=exempting.minimize)["fc.bias"].any()
    assert moves(plain, model, gradient=0)["fc.bias"].all()


def test_a_param_attr_multiplier_survives_exemptions():
    section = {"name": "SGD", "weight_decay": 0.5, "no_weight_decay_name": "bias"}
    moved = moves_of(section, gradient=1, bias_attr=paddle.ParamAttr(learning_rate=2.0))
    assert moved["fc.bias"] == pytest.approx(-0.2, rel=1e-5)


def test_a_substring_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'norm' is in no parameter's name"):
        build_optimizer({"name": "AdamW", "no_weight_decay_name": "bias norm"}, 0.1, Net())


@pytest.mark.parametrize(
    ("clip", "expected"), [("ClipGradByGlobalNorm", 10**-0.5), ("ClipGradByNorm", 2**-0.5), ("ClipGradByValue", 1)]
)
def test_clips_span_exempt_and_decayed_parameters(clip, expected):
    section = {
        "name": "SGD",
        "weight_decay": 0.5,
        "no_weight_decay_name": "bias",
        "grad_clip": {"name": clip, "value": 1},
    }
    assert moves_of(section, gradient=-5)["fc.bias"] == pytest.approx(0.1 * expected, rel=1e-4)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({}, "OPTIMIZER.name: this key is missing"),
        ({"name": "AdamV"}, "unknown optimizer 'AdamV' .did you mean 'Adam"),
        ({"name": "Momentum", "momentun": 0.9}, "did you mean 'momentum'"),
        ({"name": "Momentum", "momentum": -0.9}, "momentum: must be between 0 and 1"),
        ({"name": "Momentum", "use_nesterov": "maybe"}, "true or false"),
        ({"name": "Adam", "beta1": 1.5}, "beta1: must be between 0 and 1"),
        ({"name": "Adam", "beta1": 1}, "Adam refused its arguments"),
        ({"name": "AdamW", "lr": 1}, "did you mean 'learning_rate'"),
        ({"name": "SGD", "parameters": []}, "unknown key 'parameters'"),
        ({"name": "SGD", "weight_decay": -1}, "negative"),
        ({"name": "SGD", "weight_decay": {"name": "L3", "value": 1}}, "unknown weight decay"),
        ({"name": "SGD", "weight_decay": {"name": "L2"}}, "weight_decay.value: this key is missing"),
        ({"name": "AdamW", "weight_decay": {"name": "L1", "value": 1}}, "cannot be L1"),
        ({"name": "Lamb", "weight_decay": {"name": "L1", "value": 1}}, "cannot be L1"),
        ({"name": "Lamb", "weight_decay": 1, "lamb_weight_decay": 1}, "keep one"),
        ({"name": "AdamW", "apply_decay_param_fun": "bias"}, "Python function"),
        ({"name": "AdamW", "apply_decay_param_fun": bool, "no_weight_decay_name": "bias"}, "cannot be combined"),
        ({"name": "SGD", "grad_clip": [1]}, "or a mapping"),
        ({"name": "SGD", "grad_clip": {"name": "ClipGradByNorm", "value": 0}}, "greater than 0"),
        ({"name": "LBFGS", "weight_decay": 0.1}, "does not apply a weight_decay"),
        ({"name": "LBFGS", "grad_clip": {"name": "ClipGradByNorm", "value": 1}}, "does not clip"),
        ({"name": "LBFGS"}, "cannot follow a schedule"),
    ],
)
def test_what_cannot_be_honoured_is_refused(section, message):
    with pytest.raises(ConfigError, match=message):
        build_optimizer(section, build_lr(HALVING, 1), Net())


def test_o2_does_not_overrule_the_section_in_silence():
    with pytest.raises(ConfigError, match="multi_precision"):
        build_optimizer({"name": "Adam", "multi_precision": False}, 0.1, Net(), True, "O2")
    with pytest.raises(ConfigError, match="AMP level"):
        build_optimizer({"name": "Adam"}, 0.1, Net(), True, "02")


@pytest.mark.usefixtures("clean_registries")
def test_a_users_optimizer_honours_exemptions_or_is_refused():
    @register_optimizer
    class Forwarding(paddle.optimizer.AdamW):
        def __init__(self, **arguments):
            super().__init__(**arguments)

    @register_optimizer
    class OwnDecay(paddle.optimizer.SGD):
        def __init__(self, learning_rate, parameters, weight_decay=0.0):
            super().__init__(learning_rate, parameters)

    section = {"weight_decay": 0.5, "no_weight_decay_name": "bias"}
    assert len(same(moves_of(section | {"name": "Forwarding"}), moves_of(section | {"name": "AdamW"}))) == 3
    with pytest.raises(ConfigError, match="OwnDecay applies weight decay in a way of its own"):
        moves_of(section | {"name": "OwnDecay"})


@pytest.mark.usefixtures("clean_registries")
def test_a_decay_inherited_from_adamw_is_not_overlooked():
    @register_optimizer
    class Narrow(paddle.optimizer.AdamW):
        def __init__(self, learning_rate, parameters):
            super().__init__(learning_rate, parameters=parameters)

    with pytest.raises(ConfigError, match="Narrow applies weight decay"):
        moves_of({"name": "Narrow", "no_weight_decay_name": "bias"})


def test_a_deep_copy_keeps_its_own_exemptions():
    model = Net()
    optimizer = build_optimizer({"name": "Momentum", "weight_decay": 0.5, "no_weight_decay_name": "bias"}, 0.1, model)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    moved = moves(twins_optimizer, twin, gradient=0)
    assert moved["fc.weight"].all()
    assert not moved["fc.bias"].any()
    assert not optimizer.state_dict()
