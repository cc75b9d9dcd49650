"""`fused: true` against Paddle's own AdamW and Lamb."""

import inspect

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import ConfigError, apply_update, describe, from_config, load_checkpoint, save_checkpoint

pytest.importorskip("numba")
NAMES = ["AdamW", "Lamb"]
SECTION = {
    "learning_rate": {"name": "WarmupCosine", "learning_rate": 0.05, "warmup": "2 steps"},
    "weight_decay": {"phases": [{"shape": "linear", "from": 0.3, "to": 0.1}]},
    "beta1": {"phases": [{"shape": "linear", "from": 0.9, "to": 0.5}]},
    "one_dim_param_no_weight_decay": True,
    "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 0.5},
    "groups": {
        "table": {"types": "Embedding", "beta2": 0.9, "learning_rate": {"ref": "default", "scale": 3}},
        "still": {"params": "2.bias", "frozen": True},
    },
}


def started(section, regularizer=None, sparse=False):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        attributes = paddle.ParamAttr(learning_rate=0.5, regularizer=regularizer)
        model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), nn.Linear(4, 4, attributes), nn.Linear(4, 2))
    return model, from_config({"max_steps": 8, "OPTIMIZER": section}, model)[0]


def train(model, optimizer, steps):
    for step in steps:
        (model(paddle.to_tensor([step % 5, 1])) - 1).square().sum().backward()
        apply_update(optimizer)
    return np.concatenate([tensor.numpy().ravel() for tensor in model.parameters()])


@pytest.mark.parametrize("name", NAMES)
def test_the_arguments_are_paddles(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (paddle_lr, paddle.optimizer))
    assert {key: ours[key].default for key in theirs} == {key: argument.default for key, argument in theirs.items()} | {
        "multi_precision": True
    }
    assert paddle.__version__ < "3" or list(ours)[: len(theirs)] == list(theirs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("section", [{"learning_rate": 0.05}, SECTION])
@pytest.mark.parametrize("options", [{}, {"regularizer": paddle.regularizer.L1Decay(0.1)}, {"sparse": True}])
def test_the_same_rows_and_weights(name, section, options):
    theirs, ours = (started({"name": name, "fused": fused, **section}, **options) for fused in (False, True))
    assert isinstance(theirs[1], getattr(paddle.optimizer, name)) and isinstance(ours[1], getattr(paddle_lr, name))
    np.testing.assert_allclose(train(*ours, range(6)), train(*theirs, range(6)), atol=2e-6)
    assert str(describe(ours[1])) == str(describe(theirs[1]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("saved_fused", [False, True])
@pytest.mark.parametrize("ema", [None, {"decay": 0.5}])
@pytest.mark.parametrize("through", ["checkpoint", "pdopt"])
def test_a_run_saved_with_one_resumes_with_the_other(name, saved_fused, ema, through, tmp_path, recwarn):
    section = {"name": name, **SECTION, "ema": ema}
    first, second = (started(section | {"fused": is_fused}) for is_fused in (saved_fused, not saved_fused))
    with paddle.utils.unique_name.guard():
        train(*first, range(3))
    if through == "checkpoint":
        save_checkpoint(tmp_path, model=first[0], optimizer=first[1])
        load_checkpoint(tmp_path, model=second[0], optimizer=second[1])
    else:
        paddle.save(first[1].state_dict(), str(tmp_path / "run.pdopt"))
        second[1].set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
        second[0].set_state_dict(first[0].state_dict())
    with paddle.utils.unique_name.guard():
        np.testing.assert_allclose(train(*second, range(3, 6)), train(*first, range(3, 6)), atol=2e-6)
    with paddle_lr.averaged_weights(first[1]), paddle_lr.averaged_weights(second[1]):
        np.testing.assert_allclose(train(*second, ()), train(*first, ()), atol=2e-6)
    assert [str(warning.message) for warning in recwarn if "paddle_lr" in warning.filename] == []


@pytest.mark.parametrize("name", NAMES)
def test_with_master_weights_paddle_finds_our_state(name, tmp_path):
    """The CPU has no 16-bit update of Paddle's, so its state is only created."""
    with paddle.utils.unique_name.guard():
        model = nn.Linear(2, 2).to(dtype="float16")
        ours = getattr(paddle_lr, name)(parameters=model.parameters(), multi_precision=True, fused=True)
        sum(tensor.astype("float32").sum() for tensor in model.parameters()).backward()
        ours.step()
        paddle.save(saved := ours.state_dict(), str(tmp_path / "run.pdopt"))
        theirs = getattr(paddle.optimizer, name)(parameters=model.parameters(), multi_precision=True)
        theirs.set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
        theirs.helper = paddle.base.layer_helper.LayerHelper(name)
        theirs._create_accumulators(paddle.base.framework.default_main_program().global_block(), model.parameters())
    found = theirs.state_dict()
    assert found.keys() == saved.keys() and len(saved) == 9
    assert all(np.array_equal(found[key], saved[key]) for key in saved if key != "master_weights")
    ours.set_state_dict(found)


def test_paddles_functions_for_single_parameters():
    model = nn.Linear(1, 1, nn.initializer.Constant(1), nn.initializer.Constant(1))
    options = {"lr_ratio": lambda tensor: tensor.ndim, "apply_decay_param_fun": model.weight.name.__eq__}
    (model.weight + model.bias).sum().backward()
    paddle_lr.AdamW(0.125, parameters=model.parameters(), weight_decay=1, fused=True, **options).step()
    assert [model.weight.item(), model.bias.item()] == pytest.approx([0.5, 0.875])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "SGD"}, "fused: only AdamW, Lamb"),
        ({"name": "Muon"}, "fused: only AdamW, Lamb"),
        ({"fused": "maybe"}, "fused: expected true or false"),
        ({"use_lowprecision_moment": True}, "only Paddle's own AdamW"),
        ({"beta2": 1}, "beta2: must be below 1"),
    ],
)
def test_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        started({"name": "AdamW", "learning_rate": 0.1, "fused": True, **keys})
