"""Groups are judged by how far their weights move."""

import copy
import pickle
import sys

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

from paddle_lr import (
    ConfigError,
    build_lr,
    build_optimizer,
    from_config,
    group_lrs,
    register_optimizer,
    schedule_from_config,
)
from paddle_lr.config.errors import ConfigWarning

from ..support import close, rates

OPTIMIZERS = [
    *({"name": name} for name in ("SGD", "Momentum", "Adam", "AdamW", "RMSProp", "Lamb", "LARS")),
    *({"name": name} for name in ("Adagrad", "Adamax", "Adadelta")),
    *({"name": name, "use_multi_tensor": True} for name in ("Momentum", "Adam")),
]
every_optimizer = pytest.mark.parametrize(
    "options", OPTIMIZERS, ids=lambda options: "-".join(map(str, options.values()))
)


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, 2)
        self.layers = nn.LayerList(nn.Linear(2, 2) for _ in range(3))
        self.head = nn.Linear(2, 2, paddle.ParamAttr(learning_rate=0.5))
        self.tied = nn.Linear(2, 2, bias_attr=False)
        self.tied.weight = self.embed.weight
        for parameter in self.parameters():
            parameter.set_value(np.ones(parameter.shape, "float32"))


def moves(section, gradient=1.0, steps=1, model=None, **run):
    """How far each parameter falls under a constant gradient."""
    model = model or Net()
    optimizer, scheduler = from_config({"OPTIMIZER": section}, model, 10, **run)
    for _ in range(steps):
        sum((parameter * gradient).sum() for parameter in model.parameters()).backward()
        optimizer.step()
        optimizer.clear_grad()
        scheduler.step()
    return {name: 1 - float(parameter.numpy().mean()) for name, parameter in model.named_parameters()}


def under(prefix, moved):
    return {name: pytest.approx(value, rel=1e-4, abs=1e-7) for name, value in moved.items() if name.startswith(prefix)}


def grouped(learning_rate=0.1, **groups):
    groups = {name: {"params": [f"{name}.*"], **group} for name, group in groups.items()}
    return {"name": "SGD", "learning_rate": learning_rate, "groups": groups}


@every_optimizer
def test_each_group_moves_as_under_an_optimizer_of_its_own(options):
    schedule = {"name": "ExponentialDecay", "iter_step": True, "learning_rate": 0.2, "gamma": 0.5}
    section = grouped(0, embed={"learning_rate": 0.03, "weight_decay": 0}, head={"learning_rate": schedule})
    section["groups"]["last"] = {
        "params": "layers.2.*",
        "learning_rate": {"ref": "embed", "scale": 2},
        "weight_decay": 2,
    }
    moved = moves(section | options | {"weight_decay": 0.5}, steps=3)
    alone = {"embed": (0.03, 0), "head": (schedule, 0.5), "layers.2": (0.06, 2), "layers.0": (0, 0.5)}
    for prefix, (rate, decay) in alone.items():
        expected = under(prefix, moves(options | {"learning_rate": rate, "weight_decay": decay}, steps=3))
        assert {name: moved[name] for name in expected} == expected
    assert moved["embed.weight"] > 0 == moved["layers.0.weight"]


@every_optimizer
def test_a_groups_decay_works_without_the_sections_and_yields_to_exemptions(options):
    section = grouped(embed={"weight_decay": 0.5}) | options | {"no_weight_decay_name": "bias"}
    moved = moves(section, gradient=-0.1)
    decayed, plain = (moves(options | {"learning_rate": 0.1, "weight_decay": d}, gradient=-0.1) for d in (0.5, 0))
    assert moved["embed.weight"] == pytest.approx(decayed["embed.weight"]) != plain["embed.weight"]
    assert moved["embed.bias"] == pytest.approx(plain["embed.bias"])


@every_optimizer
def test_one_norm_spans_all_groups_but_the_frozen(options):
    clip = {"grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1}, "weight_decay": 0.1}
    section = grouped(embed={"learning_rate": 0.1}, head={"frozen": True}) | options
    moved = moves(section | clip)
    assert moved == under("", moves(section | {"weight_decay": 0.1}, gradient=24**-0.5))
    assert moved["head.weight"] == moved["head.bias"] == 0


def test_frozen_gradients_do_not_pile_up_and_the_model_is_unchanged():
    model = Net()
    moves(grouped(head={"frozen": True}, embed={"learning_rate": 1, "weight_decay": 1}), model=model)
    assert not model.head.weight.grad.numpy().any()
    assert not model.head.weight.stop_gradient
    assert (model.embed.weight.regularizer, model.embed.weight.optimize_attr) == (None, {"learning_rate": 1.0})


def test_multipliers_apply_on_top_and_tied_weights_move_once():
    moved = moves(grouped(0, head={"learning_rate": 0.5}, embed={"learning_rate": 0.25}))
    assert [moved[name] for name in ("head.weight", "head.bias", "embed.weight")] == [0.25, 0.5, 0.25]


def test_l1_in_a_group():
    section = grouped(0.5, embed={"weight_decay": {"name": "L1", "value": 0.5}})
    assert moves(section, gradient=0, steps=2)["embed.weight"] == 0.5
    with pytest.raises(ConfigError, match=r"groups\.embed\.weight_decay: AdamW .*L1"):
        moves(section | {"name": "AdamW"})


@pytest.mark.parametrize("name", ["SGD", "LARS"])
def test_layer_decay(name):
    moved = moves(grouped(1, all={"params": "*", "layer_decay": 0.5}) | {"name": name})
    names = ["embed", "layers.0", "layers.1", "layers.2", "head"]
    assert [moved[f"{name}.bias"] for name in names] == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]


def test_layers_are_ordered_by_number_and_must_be_one_stack():
    def stack(*names):
        return nn.LayerDict({name: nn.Linear(1, 1, bias_attr=nn.initializer.Constant(1)) for name in names})

    section = grouped(1, all={"params": "*", "layer_decay": 0.5})
    moved = moves(section, model=stack("block_10", "block_9"))
    assert (moved["block_9.bias"], moved["block_10.bias"]) == (0.25, 0.5)
    with pytest.raises(ConfigError, match=r"several stacks.*'up', 'down'"):
        moves(section, model=stack("up0", "down0"))
    with_head = stack("block0", "block1")
    with_head["head"] = nn.Sequential(nn.Linear(1, 1))
    with pytest.raises(ConfigError, match=r"several stacks.*'head\.', 'block'"):
        moves(section, model=with_head)
    with pytest.raises(ConfigError, match="no numbered layers"):
        moves(section, model=stack("up"))


def test_refs_in_any_order_with_delays():
    ramp = {"name": "warmup_linear", "lr": 8, "warmup_steps": 8}
    section = grouped(
        ramp,
        embed={"learning_rate": {"ref": "head", "scale": 0.5, "delay": "0.2 epochs"}},
        head={"learning_rate": {"ref": "default", "scale": 4, "delay": "1 step"}},
        layers={"frozen": True},
    )
    optimizer, scheduler = from_config({"OPTIMIZER": section}, Net(), 10)
    scheduler.step(5)
    assert list(group_lrs(optimizer).items()) == [("default", 5), ("embed", 4), ("head", 16), ("layers", 0)]
    assert moves(section, steps=6)["embed.bias"] == 2 + 4


def test_a_group_on_an_epoch_clock_is_a_staircase():
    section = grouped(embed={"learning_rate": {"name": "StepDecay", "learning_rate": 1, "step_size": 1, "gamma": 0.5}})
    assert moves(section, steps=12)["embed.bias"] == 11


@given(st.permutations(["embed", "layers", "head"]))
def test_the_order_of_disjoint_groups_changes_nothing(order):
    groups = {
        "embed": {"learning_rate": {"ref": "layers", "scale": 3}, "weight_decay": 0},
        "layers": {"learning_rate": {"ref": "head", "delay": "1 step"}, "layer_decay": 0.7},
        "head": {"learning_rate": {"name": "cosine", "lr": 0.1, "decay_steps": 4}, "weight_decay": 0.3},
    }
    shuffled = grouped(**{name: groups[name] for name in order})
    assert moves(shuffled | {"name": "AdamW"}, steps=3) == moves(grouped(**groups) | {"name": "AdamW"}, steps=3)


def test_the_first_match_wins():
    section = grouped(first={"params": ["layers.[01].*"], "learning_rate": 1}, layers={"learning_rate": 2})
    assert [moves(section)[f"layers.{index}.bias"] for index in range(3)] == [1, 1, 2]
    with pytest.warns(ConfigWarning, match=r"groups\.late: gets no parameter"):
        moves(grouped(layers={}, late={"params": "layers.0.*"}))


def test_plateaus_in_groups_resume_however_the_groups_are_ordered():
    def plateau(patience):
        return {"learning_rate": {"name": "ReduceOnPlateau", "learning_rate": 1, "patience": patience, "factor": 0.5}}

    groups = {"embed": plateau(0), "head": plateau(9), "layers": {"learning_rate": {"ref": "embed", "scale": 4}}}
    first, scheduler = from_config({"OPTIMIZER": grouped(**groups)}, Net(), 10)
    for metric in (1, 2):
        scheduler.observe(metric)
    second, _ = from_config({"OPTIMIZER": grouped(**dict(reversed(groups.items())))}, Net(), 10)
    second.set_state_dict(first.state_dict())
    assert group_lrs(first) == group_lrs(second) == {"default": 0.1, "embed": 0.5, "head": 1, "layers": 2}


def test_a_chain_of_refs_longer_than_the_stack():
    count = 2 * sys.getrecursionlimit()
    model = nn.ParameterList([paddle.create_parameter([1], "float32") for _ in range(count)])
    refs = [*(f"g{index}" for index in range(1, count)), "default"]
    groups = {f"g{i}": {"params": str(i), "learning_rate": {"ref": r, "delay": "1 step"}} for i, r in enumerate(refs)}
    optimizer, scheduler = from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 1, "groups": groups}}, model, 1)
    scheduler.step(count - 1)
    assert (group_lrs(optimizer)["g0"], group_lrs(optimizer)["g1"]) == (0, 1)
    assert pickle.loads(pickle.dumps(scheduler)).last_epoch == count - 1


@pytest.mark.parametrize(("rule", "factor"), [("linear", 4), ("sqrt", 2)])
def test_scale_lr_scales_every_absolute_rate_once(rule, factor):
    decay = {"name": "PolynomialDecay", "iter_step": True, "learning_rate": 1e-3, "decay_steps": 1}
    section = grouped(decay, embed={"learning_rate": 0.5}, head={"learning_rate": {"ref": "embed", "scale": 3}})
    config = {"OPTIMIZER": section | {"scale_lr": {"reference_batch_size": 256, "rule": rule}}}
    optimizer, scheduler = from_config(config, Net(), 10, global_batch_size=1024)
    assert rates(scheduler, 2) == close([1e-3 * factor, 1e-4 * factor])
    assert group_lrs(optimizer) == close({"default": 1e-4 * factor, "embed": 0.5 * factor, "head": 1.5 * factor})
    with pytest.raises(ConfigError, match=r"OPTIMIZER\.scale_lr: .*global_batch_size"):
        from_config(config, Net(), 10)


@pytest.mark.parametrize("section", [grouped(embed={}), grouped() | {"scale_lr": {"reference_batch_size": 1}}])
def test_build_optimizer_needs_this_sections_scheduler(section):
    def scheduler_of(section):
        return schedule_from_config({"OPTIMIZER": section}, 1, global_batch_size=1)

    assert group_lrs(build_optimizer(copy.deepcopy(section), scheduler_of(section), Net()))["default"] == 0.1
    for other in (0.1, build_lr(0.1, 1), scheduler_of(section | {"learning_rate": 0.2})):
        with pytest.raises(ConfigError, match="schedule_from_config"):
            build_optimizer(section, other, Net())
    with pytest.raises(ConfigError, match="schedule_from_config"):
        build_optimizer({"name": "SGD"}, scheduler_of(section), Net())


def test_a_replaced_scheduler_is_refused():
    optimizer, _ = from_config({"OPTIMIZER": grouped(embed={})}, Net(), 1)
    optimizer.set_lr_scheduler(build_lr(0.5, 1))
    with pytest.raises(ValueError, match="scheduler was replaced"):
        optimizer.step()


@pytest.mark.usefixtures("clean_registries")
def test_an_optimizer_that_cannot_honour_groups_is_named():
    @register_optimizer
    class Homemade(paddle.optimizer.SGD):
        def step(self):
            pass

    for name in ("LBFGS", "Homemade"):
        with pytest.raises(ConfigError, match=f"groups: {name} .*cannot take"):
            moves(grouped(embed={}) | {"name": name})


def ref(name, **more):
    return {"learning_rate": {"ref": name, **more}}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"embed": ref("head"), "head": ref("layers"), "layers": ref("head")}, "cycle: 'head' -> 'layers' -> 'head'"),
        ({"embed": ref("embed")}, "cycle: 'embed' -> 'embed'"),
        ({"embed": ref("haed"), "head": {}}, r"embed\.learning_rate\.ref: .*did you mean 'head'"),
        ({"embed": ref("head"), "head": {"frozen": True}}, "is frozen"),
        ({"embed": ref("default", delay=5)}, "needs a unit"),
        ({"embed": ref("default", scael=5)}, "did you mean 'scale'"),
        ({"embed": {"learning_rate": {"scale": 2}}}, r"\.ref: this key is missing"),
        ({"embed": {"lr": 1}}, "did you mean 'learning_rate'"),
        ({"embed": {"params": ["embed.*", "haed.*"]}}, r"params\[1\]: .*nearest names are 'head\."),
        ({"embed": {"params": "bias"}}, "spans the whole name.*'embed.bias'"),
        ({"embed": {"params": []}}, "expected globs"),
        ({"layers": {"layer_decay": 9}}, "between 0 and 1"),
        ({"default": {}}, "outside all groups"),
    ],
)
def test_mistakes(groups, message):
    with pytest.raises(ConfigError, match=message):
        moves(grouped(**groups))


def test_a_delay_as_long_as_the_run_warns():
    section = grouped(embed={"learning_rate": {"ref": "default", "delay": "4 epochs"}})
    with pytest.warns(ConfigWarning, match="takes 40 steps and the run has 40"):
        from_config({"OPTIMIZER": section}, Net(), 10, epochs=4)
