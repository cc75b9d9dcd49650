"""The new rules in a section, a `Run` and the range test."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import ConfigError, ConfigWarning, Run, apply_update, averaged_weights, describe, from_config

from . import oracle
from .rules import ADAM, CASES, each_case
from .tensors import backward, read

SAMPLES = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
CLIP = {"name": "ClipGradByGlobalNorm", "value": 0.1}


def network():
    paddle.seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1D(4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))


def weights(model):
    return np.concatenate([tensor.numpy().ravel() for tensor in model.parameters()])


def run_of(section, folder=None, stop_at=None):
    paddle_lr.set_seed(0)
    model, loader = network(), paddle_lr.create_dataloader(SAMPLES, "train", 4)
    run, norms = Run({"epochs": 2, "OPTIMIZER": section}, model, loader, output_dir=folder, progress=False), []
    for batch in run:
        run.backward((model(batch) - batch[:, :1]).square().mean())
        norms.append(run.grad_norm)
        if run.step == stop_at:
            run.stop()
    with run.evaluating():
        averaged = weights(model)
    return weights(model), averaged, norms


@each_case
def test_groups_and_scheduled_settings(case, fused):
    model = nn.LayerList(nn.Linear(2, 3, bias_attr=False) for _ in range(4))
    groups = {
        "fast": {"params": "1.*", "learning_rate": {"ref": "default", "scale": 2}, "weight_decay": 0.5},
        "still": {"params": "[23].*", "frozen": True},
    }
    decay = {"phases": [{"shape": "linear", "from": 0.0, "to": 0.3}]}
    section = case.section(fused, learning_rate=0.1, weight_decay=decay, groups=groups)
    optimizer, _ = from_config({"max_steps": 3, "OPTIMIZER": section}, model)
    expected, states = [read(tensor) for tensor in model.parameters()], [{}, {}]
    for step, gradients in enumerate(np.random.default_rng(0).normal(size=(3, 4, 2, 3))):
        backward(model.parameters(), gradients)
        apply_update(optimizer)
        for index, (rate, decay) in enumerate([(0.1, step / 10), (0.2, 0.5)]):
            arguments = case.arguments | {"weight_decay": decay}
            expected[index] = case.step(expected[index], gradients[index], states[index], rate, **arguments)
    np.testing.assert_allclose([read(tensor) for tensor in model.parameters()], expected, atol=1e-4)


@each_case
def test_a_run_with_a_clip_and_an_ema_resumes_bit_for_bit(case, fused, tmp_path):
    section = case.section(fused, learning_rate=0.05, grad_clip=CLIP, ema={"decay": 0.7, "warmup": True})
    whole = run_of(section)
    run_of(section, tmp_path, stop_at=3)
    resumed = run_of(section, tmp_path)
    assert np.array_equal(whole[:2], resumed[:2]) and not np.allclose(*whole[:2]) and len(resumed[2]) == 5


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "LARS", "ScheduleFreeAdamW"])
def test_a_fused_run_has_the_same_weights_averages_and_norms(name):
    pytest.importorskip("numba")
    section = CASES[name].section(False, learning_rate=0.05, grad_clip=CLIP, ema={"decay": 0.7})
    for ours, plain in zip(run_of(section | {"fused": True}), run_of(section)):
        np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-4)


@each_case
@pytest.mark.filterwarnings("ignore:the loss was still falling")
def test_the_range_test_leaves_no_trace(case, fused):
    section, results = case.section(fused, learning_rate=0.05, ema={"decay": 0.5}), []
    for tries in (False, True):
        optimizer, _ = from_config({"OPTIMIZER": section}, model := network())
        for _ in range(2):
            if tries:
                paddle_lr.find_lr(
                    model, optimizer, [SAMPLES] * 12, lambda m, x: m(paddle.to_tensor(x)).square().mean(), steps=12
                )
            model(paddle.to_tensor(SAMPLES)).square().mean().backward()
            apply_update(optimizer)
        with averaged_weights(optimizer):
            results.append(weights(model))
    assert np.array_equal(*results)


@pytest.mark.parametrize("name", ["Lion", "Muon", "ScheduleFreeAdamW"])
def test_version_1_of_the_state_loads_whole(name):
    saved = json.loads(Path(__file__).with_name("states_v1.json").read_text())[name]
    layer = nn.Linear(2, 2)
    layer.weight.name, layer.bias.name = "w", "b"
    optimizer, _ = from_config(
        {"OPTIMIZER": {"name": name, "learning_rate": 0.1, "ema": True}}, [layer, nn.Linear(1, 1)]
    )
    state = {key: np.float32(value) for key, value in saved.items()}
    optimizer.set_state_dict(state | {"LR_Scheduler": optimizer.state_dict()["LR_Scheduler"]})
    assert {key: value.tolist() for key, value in optimizer.state_dict().items() if key != "LR_Scheduler"} == saved


def language_model():
    hidden = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    return nn.LayerDict({"table": nn.Embedding(5, 4), **hidden, "head": nn.Linear(4, 5)})


@pytest.mark.parametrize(
    ("keys", "muons"),
    [
        ({}, ["first", "second"]),
        ({"groups": {"own": {"params": ["head.*", "table.*"], "weight_decay": 0}}}, ["first", "second"]),
        ({"groups": {"own": {"params": "head.*", "orthogonalize": True}}}, ["first", "second", "head"]),
        ({"groups": {"own": {"params": "first.*", "orthogonalize": False}}}, ["second"]),
        ({"name": "AdamW", "groups": {"own": {"params": "head.*", "optimizer": {"name": "Muon"}}}}, ["head"]),
    ],
)
def test_which_parameters_get_muon(keys, muons):
    model = language_model()
    optimizer, _ = from_config({"OPTIMIZER": {"name": "Muon", "learning_rate": 0.1, "weight_decay": 0, **keys}}, model)
    before = [read(tensor) for tensor in model.parameters()]
    backward(model.parameters(), [np.ones(array.shape) for array in before])
    optimizer.step()
    # The first update of AdamW moves every element by the rate.
    moved = {
        name: "AdamW" if np.allclose(old - read(tensor), 0.1) else "Muon"
        for (name, tensor), old in zip(model.named_parameters(), before)
    }
    assert moved == {name: row.optimizer for name, row in describe(optimizer).items()}
    assert [name for name in moved if moved[name] == "Muon"] == [f"{name}.weight" for name in muons]


def test_schedule_free_warns_of_a_decay():
    def built(rate):
        return from_config(
            {"max_steps": 900, "OPTIMIZER": {"name": "ScheduleFreeAdamW", "learning_rate": rate}}, network()
        )

    built({"name": "ConstScheduleWithWarmup", "learning_rate": 0.1, "warmup": 50})
    with pytest.warns(ConfigWarning, match=r"OPTIMIZER\.learning_rate: .*needs no decay"):
        built({"name": "WarmupCosine", "learning_rate": 0.1, "warmup": "5%"})
    optimizer = paddle_lr.ScheduleFreeAdamW(0.1, parameters=network().parameters())
    optimizer.step()
    optimizer.set_lr(0.05)
    with pytest.warns(ConfigWarning, match="needs no decay"):
        optimizer.step()


def test_schedule_free_with_a_scheduled_beta1_and_a_group_that_trains_alone(fused):
    model, beta1 = nn.Linear(2, 2), {"phases": [{"shape": "linear", "from": 0.9, "to": 0.5}]}
    groups = {"own": {"params": "weight", "learning_rate": 0.1}}
    section = CASES["ScheduleFreeAdamW"].section(fused, learning_rate=0, beta1=beta1, groups=groups)
    optimizer, _ = from_config({"max_steps": 4, "OPTIMIZER": section}, model)
    weight, state = read(model.weight), {}
    for step, gradient in enumerate([np.eye(2), -np.ones((2, 2)), np.eye(2), None]):
        backward([model.weight], [gradient])
        apply_update(optimizer)
        weight = oracle.schedule_free(weight, gradient, state, 0.1, 0.1, **ADAM | {"beta1": 0.9 - step / 10})
    with averaged_weights(optimizer):
        np.testing.assert_allclose(read(model.weight), state["x"], atol=1e-6)
    with pytest.raises(ConfigError, match="beta1: must be greater than 0"):
        paddle_lr.ScheduleFreeAdamW(beta1=0, parameters=model.parameters())


@pytest.mark.parametrize("name", ["Lion", "Muon"])
def test_an_unused_layer_rests(name):
    model = language_model()
    optimizer, _ = from_config({"OPTIMIZER": {"name": name, "learning_rate": 0.1}}, model)
    model["first"].weight.sum().backward()
    apply_update(optimizer)
    before = read(model["first"].weight)
    apply_update(optimizer)
    assert np.array_equal(read(model["first"].weight), before)


@pytest.mark.parametrize("is_tied", [False, True])
def test_muon_takes_the_linear_before_a_head(is_tied):
    model = nn.LayerDict(
        {"table": nn.Embedding(2, 2), "down": nn.Linear(2, 2), "out": type("LMHead", (nn.Layer,), {})()}
    )
    model["out"].weight = model["table"].weight if is_tied else model.create_parameter([2, 2])
    rows = describe(from_config({"OPTIMIZER": {"name": "Muon", "learning_rate": 0.1}}, model)[0])
    assert [name for name in rows if rows[name].optimizer == "Muon"] == ["down.weight"]


@pytest.mark.parametrize(("name", "key"), [("Muon", {"momentum": 1}), ("ScheduleFreeAdamW", {"beta1": 0})])
def test_an_argument_that_a_rule_cannot_work_with(name, key):
    for keys in (key, {"groups": {"all": {"params": "*", **key}}}):
        with pytest.raises(ConfigError, match=next(iter(key))):
            from_config({"OPTIMIZER": {"name": name, "learning_rate": 0.1, **keys}}, network())


def test_no_optimizer_of_a_section_moves_before_another_refuses():
    model = nn.Linear(2, 2)
    model.to(dtype="float16")
    groups = {"last": {"params": "bias", "optimizer": {"name": "ScheduleFreeAdamW", "multi_precision": False}}}
    optimizer, _ = from_config({"OPTIMIZER": {"name": "Lion", "learning_rate": 0.1, "groups": groups}}, model)
    before = read(model.weight)
    backward(model.parameters(), [np.ones((2, 2)), np.ones(2)])
    with pytest.raises(ValueError, match="leave multi_precision on"):
        optimizer.step()
    assert np.array_equal(read(model.weight), before)


def test_a_run_goes_on_with_the_fused_optimizer(tmp_path):
    pytest.importorskip("numba")
    for epochs, keys in ((1, {}), (2, {"fused": True})):
        model, config = network(), {"epochs": epochs, "OPTIMIZER": {"name": "AdamW", "learning_rate": 0.1, **keys}}
        run = Run(config, model, paddle_lr.create_dataloader(SAMPLES, "train", 16), output_dir=tmp_path, progress=False)
        assert run.step == epochs - 1
        for batch in run:
            run.backward(model(batch).square().mean())
