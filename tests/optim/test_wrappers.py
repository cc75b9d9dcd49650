"""The table holds through whatever users do to an optimizer."""

import copy

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer

from paddle_lr import apply_update, describe, from_config, group_lrs, schedule_from_config

from ..devices import enabled_scaler
from .models import backward, built, falls, near, net, ramp, weights

GROUPS = {
    "embed": {"types": "Embedding", "frozen": True},
    "head": {"params": "head.*", "learning_rate": 0.25, "weight_decay": ramp(0.5, 0.1)},
}
EXEMPTING = {"learning_rate": 0.1, "weight_decay": 0.5, "no_weight_decay_name": "bias"}
CLIP = {"name": "ClipGradByGlobalNorm", "value": 1}
GROUPED = {**EXEMPTING, "groups": GROUPS, "grad_clip": CLIP}
MIXED = {**GROUPED, "groups": {**GROUPS, "norms": {"types": "LayerNorm", "optimizer": "Adam", "weight_decay": 0}}}
every_section = pytest.mark.parametrize(
    "section",
    [
        {"name": name, **keys}
        for name in ("SGD", "Momentum", "AdamW", "Lamb", "LARS")
        for keys in (EXEMPTING, GROUPED, MIXED)
    ],
    ids=lambda section: f"{section['name']}-{len(section.get('groups', ()))}",
)


def unwrapped_falls(section, gradient=0.1):
    return near(falls(model := net(), built(model, **section), gradient))


def step(optimizer):
    optimizer.step()


@every_section
def test_a_deep_copy_trains_its_own_model_alike(section):
    model = net()
    twin, optimizer = copy.deepcopy((model, built(model, **section)))
    assert falls(twin, optimizer, 0.1) == unwrapped_falls(section)
    assert all((array == 1).all() for array in weights(model).values())


def test_a_copy_in_mid_run_follows_its_own_scheduler():
    model = net()
    # Paddle cannot copy an optimizer of its own once that has made an update.
    falls(model, optimizer := built(model, name="LARS", **GROUPED))
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    expected = [falls(model, optimizer) for _ in range(2)]
    assert [falls(twin, twins_optimizer) for _ in range(2)] == expected


@every_section
def test_look_ahead(section):
    model = net()
    wrapper = paddle.incubate.LookAhead(inner := built(model, **section), k=5)
    assert (describe(wrapper), group_lrs(wrapper)) == (describe(inner), group_lrs(inner))
    assert falls(model, wrapper, 0.1, step) == unwrapped_falls(section)


@every_section
def test_main_gradients(section):
    wrapper = MixPrecisionOptimizer(built(model := net(), **section))
    MixPrecisionLayer(model)
    assert describe(wrapper)["head.weight"].weight_decay == 0.5
    assert falls(model, wrapper, 0.1, step) == unwrapped_falls(section)


@every_section
def test_amp_decorate_and_a_scaler_that_skips(section):
    model, scaler = net(), enabled_scaler(init_loss_scaling=1, use_dynamic_loss_scaling=False)
    # On a CPU, decorate returns before it does this.
    paddle.amp.auto_cast.__globals__["_set_multi_precision"](optimizer := built(model, **section), True)
    model, optimizer = paddle.amp.decorate(model, optimizer, level="O2")
    backward(model, np.inf)
    assert not apply_update(optimizer, scaler)
    assert all((array == 1).all() for array in weights(model).values())
    assert falls(model, optimizer, 0.1, lambda optimizer: apply_update(optimizer, scaler)) == unwrapped_falls(section)


@pytest.mark.filterwarnings("ignore:Accumulating with")
def test_master_weights_reach_a_groups_optimizer():
    model = net()
    model.to(dtype="bfloat16")
    optimizer = built(model, name="LARS", groups={"head": {"params": "head.*", "optimizer": "LARS"}})
    paddle.amp.auto_cast.__globals__["_set_multi_precision"](optimizer, True)
    for parameter in model.parameters():
        parameter.grad = paddle.ones(parameter.shape).astype("bfloat16")
    optimizer.step()
    assert optimizer.state_dict()["master_weights"].keys() == {parameter.name for parameter in model.parameters()}


@every_section
def test_a_new_scheduler_from_the_same_section(section):
    whole = {"OPTIMIZER": section | {"learning_rate": {"name": "WarmupLinear", "learning_rate": 0.1}}}
    model, twin = net(), net()
    optimizer, longer = from_config(whole, model, max_steps=2)[0], from_config(whole, twin, max_steps=9)[0]
    assert falls(model, optimizer) == falls(twin, longer)
    optimizer.set_lr_scheduler(scheduler := schedule_from_config(copy.deepcopy(whole), max_steps=9))
    scheduler.step()
    assert [falls(model, optimizer) for _ in range(3)] == [falls(twin, longer) for _ in range(3)]


@pytest.mark.parametrize("prefix", ["", "slice@"])
@pytest.mark.parametrize("name", ["SGD", "Momentum", "AdamW"])
def test_a_slice_gets_its_parameters_row(name, prefix):
    model = net()
    optimizer, slices = built(model, name=name, **EXEMPTING, groups=GROUPS), {}
    for key, parameter in model.named_parameters():
        slices[key] = paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant(1))
        slices[key].name = prefix + parameter.name
    with paddle.no_grad():
        optimizer._apply_optimize(None, None, [(tensor, paddle.full([1], 0.1)) for tensor in slices.values()])
    expected = unwrapped_falls({"name": name, **EXEMPTING, "groups": GROUPS})
    assert {key: 1 - tensor.item() for key, tensor in slices.items()} == expected


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_tensor_without_a_row_is_an_error(name):
    optimizer, stranger = built(net(), name=name, **EXEMPTING), paddle.create_parameter([1], "float32")
    with pytest.raises(ValueError, match=f"{stranger.name}, which is no parameter of the model"), paddle.no_grad():
        optimizer._apply_optimize(None, None, [(stranger, paddle.ones([1]))])


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("per_group", [False, True])
def test_shard_optimizer_which_skips_the_optimizers_own_step(name, per_group):
    section = {"name": name, **GROUPED, "grad_clip": {**CLIP, "per_group": per_group}}
    section |= {"epsilon": 1.0} if name == "AdamW" else {}
    wrapper = paddle.distributed.shard_optimizer(built(model := net(), **section))
    wrapper.__dict__["_shard_accumulator"] = wrapper.__dict__["_reset_placements"] = lambda _: None  # There is no mesh.
    assert falls(model, wrapper, 1, step) == unwrapped_falls(section, 1)


@pytest.mark.parametrize("name", ["Momentum", "AdamW", "Lamb"])
def test_the_class_keeps_its_name_and_no_method_is_swapped(name):
    optimizer = built(net(), name=name, **GROUPED)
    assert isinstance(optimizer, getattr(paddle.optimizer, name)) and type(optimizer).__name__ == name
    assert [key for key in vars(optimizer) if callable(getattr(type(optimizer), key, None))] == []
