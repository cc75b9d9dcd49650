"""The keys of a group, and settings that follow a schedule."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import (
    ConfigError,
    ConfigWarning,
    build_lr,
    build_optimizer,
    describe,
    find_lr,
    from_config,
    load_checkpoint,
    save_checkpoint,
)

from .models import backward, built, falls, near, net, ones, ramp, weights


def head(**keys):
    return {"groups": {"head": {"params": "head.*", **keys}}}


def test_types_take_the_own_parameters_of_a_class_and_its_subclasses():
    class Table(nn.Embedding):
        pass

    model = net(blocks=1)
    model["more"] = ones(Table(2, 2))
    groups = {"own": {"types": ["Embedding", "layernorm"], "regex": "head.bias", "learning_rate": 0.5}}
    moved = falls(model, built(model, groups=groups))
    slow = {"embed.weight", "more.weight", "blocks.0.norm.weight", "blocks.0.norm.bias", "head.bias"}
    assert moved == {name: 0.5 if name in slow else 1 for name in moved}


def test_a_tied_weight_has_the_types_of_all_its_layers():
    model = nn.LayerDict({"head": nn.Linear(2, 2), "embed": nn.Embedding(2, 2)})
    model["embed"].weight = model["head"].weight
    assert describe(built(model, groups={"table": {"types": "Embedding"}}))["head.weight"].group == "table"


@pytest.mark.parametrize(
    ("first", "frozen", "reported"),
    [
        ({"types": "LayerNorm"}, {"params": "blocks.*"}, partial(pytest.raises, ConfigError)),
        ({"params": "blocks.0.*"}, {"types": "LayerNorm"}, partial(pytest.warns, ConfigWarning)),
    ],
)
def test_a_frozen_group_that_loses_parameters_by_types(first, frozen, reported):
    with reported(match=r"groups\.still: does not freeze \['blocks\.0\.norm\.bias'.*`frozen: false` in 'first'"):
        built(net(), groups={"first": first, "still": {**frozen, "frozen": True}})
    built(net(), groups={"still": {**frozen, "frozen": True}, "first": {**first, "regex": "head"}})
    meant = built(net(), groups={"first": {**first, "frozen": False}, "still": {**frozen, "frozen": True}})
    assert describe(meant)["blocks.0.norm.bias"].learning_rate > 0


@pytest.mark.parametrize("glob", ["*.bias", "*s.[!0].m*.?.w*", "[be]*t", "*", "*.[]0].*", "head.bias"])
def test_a_glob_matches_what_fnmatch_does(glob):
    from fnmatch import fnmatchcase

    rows = describe(built(net(3), groups={"own": {"params": glob}}))
    assert [name for name, row in rows.items() if row.group == "own"] == [
        name for name in rows if fnmatchcase(name, glob)
    ]


@pytest.mark.parametrize("several", [dict, lambda layers: list(layers.values())])
def test_several_layers_are_one_model(several):
    layers = {"net": net(), "loss": ones(nn.Linear(1, 1))}
    prefix = "loss" if several is dict else "1"
    optimizer = built(several(layers), groups={"loss": {"params": f"{prefix}.*", "learning_rate": 0.5}})
    moved = falls(nn.LayerDict(layers), optimizer)
    assert (moved["loss.bias"], moved["net.head.bias"], describe(optimizer)[f"{prefix}.bias"].group) == (0.5, 1, "loss")
    with pytest.raises(TypeError, match=r"model\[1\] must be a paddle.nn.Layer; got function"):
        built([net(), near])


@pytest.mark.parametrize("fused", [False, True])
def test_a_group_turns_off_the_adaptation_of_lars(fused):
    model = net()
    moved = falls(model, built(model, name="LARS", eta=0.01, fused=fused, **head(adapt=False)))
    assert (moved["head.weight"], moved["embed.weight"]) == near((1, 0.01))


@pytest.mark.parametrize("options", [{"name": "AdamW"}, {"name": "SGD"}, {"name": "Momentum", "momentum": 0}])
def test_a_scheduled_decay_is_read_on_the_schedulers_clock(options):
    model = net()
    optimizer = built(model, **options, weight_decay=ramp(0.1, 0.5), no_weight_decay_name="bias")
    for decay in (0.1, 0.2, 0.3, 0.4, 0.5, 0.5):
        assert describe(optimizer)["head.weight"].weight_decay == near(decay)
        moved = falls(ones(model), optimizer, gradient=0)
        assert (moved["head.weight"], moved["head.bias"]) == near((decay, 0))


@pytest.mark.parametrize("options", [{}, {"use_multi_tensor": True}])
def test_a_scheduled_momentum_and_an_l1_decay(options):
    model, velocity = net(), 0
    decay = {"name": "L1", "value": ramp(0, 0.4)}
    optimizer = built(
        model, name="Momentum", learning_rate=0.01, momentum=ramp(0.9, 0.5), weight_decay=decay, **options
    )
    for momentum, l1 in zip((0.9, 0.8, 0.7, 0.6), (0, 0.1, 0.2, 0.3)):
        velocity = momentum * velocity + 1 + l1
        assert falls(model, optimizer)["head.bias"] == near(0.01 * velocity)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "Adam"},
        {"name": "Adam", "use_multi_tensor": True},
        {"name": "AdamW"},
        {"name": "Adamax"},
        {"name": "Lamb"},
    ],
)
@pytest.mark.parametrize("ends", [(0.9, 0.1), (0, 0.8)])
def test_a_scheduled_beta1_leaves_the_mean_gradient_unbiased(options, ends):
    model, mean, share = net(), 0, 0
    # Under a large epsilon, the step is the mean gradient over epsilon.
    optimizer = built(model, **options, learning_rate=1e4, epsilon=1e6, beta2=0, weight_decay=0, beta1=ramp(*ends))
    for beta1, gradient in zip(np.linspace(*ends, 5), (1, 3, 2, 5)):
        mean, share = beta1 * mean + (1 - beta1) * gradient, beta1 * share + 1 - beta1
        assert falls(model, optimizer, gradient)["head.bias"] == pytest.approx(0.01 * mean / share, rel=1e-3)


def test_a_groups_optimizer_keeps_the_sections_rate_decay_and_clip():
    model, clip = net(blocks=0), {"name": "ClipGradByGlobalNorm", "value": 12**0.5}
    optimizer = built(model, learning_rate=0.1, weight_decay=0.5, grad_clip=clip, **head(optimizer="Momentum"))
    assert isinstance(optimizer, paddle.optimizer.Optimizer)
    first, second = falls(model, optimizer, 7), falls(ones(model), optimizer, 7)
    assert (first["embed.weight"], second["embed.weight"]) == near((0.15, 0.15))
    assert (first["head.bias"], second["head.bias"]) == near((0.15, 0.15 * 1.9))


def test_a_groups_optimizer_keeps_the_default_decay_of_the_sections():
    rows = describe(built(net(), name="Lamb", lamb_weight_decay=0.3, **head(optimizer={"name": "AdamW", "beta1": 0.5})))
    assert rows["head.bias"].arguments == {"beta1": 0.5}
    assert (rows["head.bias"].optimizer, rows["head.bias"].weight_decay) == ("AdamW", 0.3)


MIXED = {
    "name": "AdamW",
    "learning_rate": {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": 1},
    "beta1": ramp(0.9, 0.5),
    "weight_decay": ramp(0.1, 0.5),
    "groups": {
        "table": {"types": "Embedding", "optimizer": {"name": "Adam", "lazy_mode": True}, "weight_decay": 0},
        "head": {"params": "head.*", "optimizer": {"name": "LARS", "eta": 0.1}, "weight_decay": 0.1},
        "norms": {"types": "LayerNorm", "beta2": 0.5},
    },
}


@pytest.mark.filterwarnings("ignore:the loss")
@pytest.mark.parametrize("interruption", ["checkpoint", "state_dict", "Model.load", "find_lr"])
def test_several_optimizers_go_on_exactly(tmp_path, interruption):
    def train(model, optimizer, gradients):
        for gradient in gradients:
            falls(model, optimizer, gradient)
        return {name: array.tolist() for name, array in weights(model).items()}

    def start():
        with paddle.utils.unique_name.guard():
            return (model := net()), built(model, **MIXED)

    def whole(model, optimizer):
        (wrapper := paddle.Model(model)).prepare(optimizer)
        return wrapper

    expected, (model, optimizer), (new_model, new_optimizer) = train(*start(), (1, -2, 3, 1)), start(), start()
    train(model, optimizer, (1, -2))
    if interruption == "checkpoint":
        save_checkpoint(tmp_path, model=model, optimizer=optimizer)
        load_checkpoint(tmp_path, model=new_model, optimizer=new_optimizer)
    elif interruption == "state_dict":
        paddle.save(optimizer.state_dict(), path := str(tmp_path / "run.pdopt"))
        new_model.set_state_dict(model.state_dict())
        new_optimizer.set_state_dict(paddle.load(path))
    elif interruption == "Model.load":
        whole(model, optimizer).save(str(tmp_path / "run"))
        whole(new_model, new_optimizer).load(str(tmp_path / "run"))
    else:
        find_lr(
            model,
            optimizer,
            [0],
            lambda network, _: sum(p.square().sum() for p in network.parameters()),
            steps=5,
            progress=False,
        )
        new_model, new_optimizer = model, optimizer
    assert train(new_model, new_optimizer, (3, 1)) == expected


def test_a_state_that_does_not_fit_changes_no_optimizer():
    model = net()
    falls(model, optimizer := built(model, **MIXED))
    before = {key: value.tolist() for key, value in optimizer.state_dict().items() if paddle.is_tensor(value)}
    backward(model)
    (other := built(model, name="AdamW")).step()
    with pytest.raises(ValueError, match="state"):
        optimizer.set_state_dict(other.state_dict())
    assert {key: optimizer.state_dict()[key].tolist() for key in before} == before
    assert optimizer.state_dict()["LR_Scheduler"]["last_epoch"] == 1


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (head(types="LayerNrom"), r"types\[0\]: .*did you mean 'LayerNorm'"),
        (head(types="Block"), r"no 'Block' has parameters of its own.*'blocks\.0\.\*'"),
        ({"groups": {"head": {"type": "Linear"}}}, r"type: unknown key \(did you mean 'types'"),
        ({"max_steps": 5}, "top level of the file"),
        ({"name": "AdamW", "apply_decay_param_fun": bool, **head(optimizer="Lamb")}, "is not applied by the optimizer"),
        (head(types=[]), "expected class names"),
        ({"groups": {"head": {"frozen": True}}}, "params: this key is missing; write it, or regex or types"),
        (head(beta2=0.5), "unknown key 'beta2'.*give the group its own `optimizer`"),
        ({"name": "Adam", **head(beta2=1)}, "must be below 1"),
        ({"name": "Momentum", **head(momentum=9)}, "between 0 and 1"),
        ({"name": "Adam", "use_multi_tensor": True, **head(beta2=0.5)}, "all parameters share one beta2"),
        (head(optimizer="Adam", beta2=0.5), "write its arguments in `optimizer`"),
        (head(optimizer={"name": "Adam", "weight_decay": 0}), "beside `optimizer`"),
        (head(optimizer={"name": "Adam", "grad_clip": None}), "one clip"),
        (head(optimizer={"name": "Adam", "beta_2": 0.5}), r"optimizer\.beta_2: .*did you mean 'beta2'"),
        (head(optimizer="LBFGS", weight_decay=0), r"head\.optimizer: LBFGS .*cannot take"),
        (head(optimizer="AdamW"), r"head\.weight_decay: this key is missing. The weight decay of AdamW is decoupled"),
        ({"name": "AdamW", **head(optimizer="LARS")}, "AdamW is decoupled and that of LARS is not"),
        ({"weight_decay": {"phases": [{"shape": "cosine", "to": 1}]}}, r"phases\[0\]\.from: this key is missing"),
        ({"weight_decay": {"phase": []}}, "did you mean 'phases'"),
        (
            {"weight_decay": {"phases": [{"shape": "linear", "from": -1}]}},
            r"weight_decay\.phases\[0\]\.from: .*negative",
        ),
        (
            {"weight_decay": {"phases": [{"schedule": {"name": "ReduceOnPlateau", "learning_rate": 1}}]}},
            "only a learning rate",
        ),
        ({"name": "Adam", "beta1": ramp(0.9, 1)}, "beta1: reaches 1"),
        ({"name": "Adam", "beta2": ramp(0.9, 0.99)}, "beta2: expected a number"),
        ({"name": "LBFGS", "weight_decay": ramp(0, 1)}, "LBFGS .*cannot take"),
    ],
)
def test_mistakes(section, message):
    with pytest.raises(ConfigError, match=message):
        built(net(), **section)


@pytest.mark.parametrize(
    "group", [{"frozen": True, "beta2": 0.5}, {"frozen": True, "optimizer": "SGD"}, {"freeze_statistics": True}]
)
def test_keys_without_effect_warn(group):
    with pytest.warns(ConfigWarning, match="has no effect"):
        built(net(), name="Adam", **head(**group))


def test_a_momentum_that_would_fall_to_0_warns():
    with pytest.warns(ConfigWarning, match="has no `to`, so momentum falls to 0"):
        built(net(), name="Momentum", momentum={"phases": [{"shape": "cosine", "from": 0.9}]})


@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_the_optimizers_regularizer_stays_live(name):
    model = net()
    optimizer = built(model, name=name, weight_decay=0.1, no_weight_decay_name="bias")
    optimizer.regularization._coeff = 0.3
    assert describe(optimizer)["head.weight"].weight_decay == 0.3
    optimizer.regularization = paddle.regularizer.L2Decay(0.2)
    expected = falls(twin := net(), built(twin, name=name, weight_decay=0.2, no_weight_decay_name="bias"), -0.15)
    assert falls(model, optimizer, -0.15) == expected


def test_groups_follow_an_assigned_step():
    optimizer = built(model := net(), **head(learning_rate={"name": "WarmupLinear", "learning_rate": 1}))
    falls(model, optimizer, update=lambda optimizer: (optimizer.step(), optimizer.clear_grad()))
    optimizer._learning_rate.last_epoch = 3
    assert falls(model, optimizer)["head.bias"] == 0.25


def test_a_lazy_model_builds():
    with paddle.LazyGuard():
        optimizer = built(nn.LayerDict({"head": nn.Linear(1, 1)}), **head(learning_rate=0.5))
    assert describe(optimizer)["head.bias"].learning_rate == 0.5


def test_every_rank_would_call_the_clip_for_every_group():
    optimizer = built(model := net(), grad_clip={"name": "ClipGradByNorm", "value": 1, "per_group": True}, **head())
    sizes = []
    optimizer._grad_clip = lambda pairs: sizes.append(len(pairs)) or pairs
    backward(model["head"])
    optimizer.step()
    assert sizes == [0, 2]


def test_a_scheduled_setting_needs_the_sections_scheduler():
    section = {"name": "SGD", "learning_rate": 0.1, "weight_decay": ramp(0, 1)}
    with pytest.raises(ConfigError, match="schedule_from_config"):
        build_optimizer(section, build_lr(0.1), net())
    optimizer, _ = from_config({"OPTIMIZER": section}, net(), max_steps=4)
    optimizer.set_lr_scheduler(build_lr(0.1))
    with pytest.raises(ValueError, match="scheduler was replaced"):
        optimizer.step()
