"""`fused: true` against Paddle's own classes."""

import inspect
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn
from paddle.regularizer import L1Decay, L2Decay

import paddle_lr
from paddle_lr import ConfigError, apply_update, describe, from_config, load_checkpoint, save_checkpoint

from .tensors import backward, parameter, read

pytest.importorskip("numba")
NAMES = ["SGD", "Momentum", "Adam", "AdamW", "Lamb"]
REGULARIZERS = [None, L1Decay(0.1), L2Decay(0.2), L2Decay(0.0)]
CLIPS = [
    None,
    *({"name": name, "value": 0.5} for name in ("ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue")),
    {"name": "ClipGradByGlobalNorm", "value": 0.5, "per_group": True},
]
SECTION = {
    "learning_rate": {"name": "WarmupCosine", "learning_rate": 0.05, "warmup": "2 steps"},
    "weight_decay": {"phases": [{"shape": "linear", "from": 0.3, "to": 0.1}]},
    "one_dim_param_no_weight_decay": True,
    "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 0.5},
    "groups": {
        "table": {"types": "Embedding", "learning_rate": {"ref": "default", "scale": 3}},
        "still": {"params": "2.bias", "frozen": True},
    },
}


def rich_section(name):
    falling = {"phases": [{"shape": "linear", "from": 0.9, "to": 0.5}]}
    scheduled, of_group = {"SGD": ({}, {}), "Momentum": ({"momentum": falling}, {"momentum": 0.7})}.get(
        name, ({"beta1": falling}, {"beta2": 0.9})
    )
    groups = SECTION["groups"] | {"table": SECTION["groups"]["table"] | of_group}
    return {"name": name, **SECTION, **scheduled, "groups": groups}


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
@pytest.mark.parametrize("is_rich", [False, True])
@pytest.mark.parametrize("options", [{}, *({"regularizer": each} for each in REGULARIZERS[1:]), {"sparse": True}])
def test_the_same_rows_and_weights(name, is_rich, options):
    section = rich_section(name) if is_rich else {"name": name, "learning_rate": 0.05}
    theirs, ours = (started(section | {"fused": fused}, **options) for fused in (False, True))
    assert isinstance(theirs[1], getattr(paddle.optimizer, name)) and isinstance(ours[1], getattr(paddle_lr, name))
    np.testing.assert_allclose(train(*ours, range(6)), train(*theirs, range(6)), atol=2e-6)
    assert str(describe(ours[1])) == str(describe(theirs[1]))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("saved_fused", [False, True])
@pytest.mark.parametrize("ema", [None, {"decay": 0.5}])
@pytest.mark.parametrize("through", ["checkpoint", "pdopt"])
def test_a_run_saved_with_one_resumes_with_the_other(name, saved_fused, ema, through, tmp_path, recwarn):
    section = rich_section(name) | {"ema": ema}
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
    assert found.keys() == saved.keys() and len(saved) == {"SGD": 1, "Momentum": 3}.get(name, 9)
    assert all(np.array_equal(found[key], saved[key]) for key in saved if key != "master_weights")
    ours.set_state_dict(found)


@pytest.mark.parametrize("name", NAMES[:4])
@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(REGULARIZERS), st.sampled_from([1.0, 0.1]), st.booleans()), min_size=3, max_size=3
    ),
    st.sampled_from([0, 0.1, {"name": "L1", "value": 0.1}]),
    st.sampled_from(CLIPS),
    st.booleans(),
)
def test_any_regularizers_multipliers_and_clip_stay_in_the_fused_pass(name, attributes, decay, clip, is_variant):
    variant = {"Momentum": {"use_nesterov": is_variant}}.get(name, {})
    section = {"name": name, "learning_rate": 0.1, "grad_clip": clip, "groups": {"first": {"params": "0"}}, **variant}
    section["weight_decay"] = 0.1 if name == "AdamW" else decay
    results, tables = [], set()
    for fused in (False, True):
        random = np.random.default_rng(0)
        tensors = [
            parameter(random.normal(size=(2, 3)), regularizer=regularizer, learning_rate=factor, need_clip=clips)
            for regularizer, factor, clips in attributes
        ]
        optimizer, _ = from_config({"OPTIMIZER": section | {"fused": fused}}, nn.ParameterList(tensors))
        for _ in range(3):
            gradients = random.normal(size=(3, 2, 3)).astype("float32")
            backward(tensors, gradients)
            with without_paddles_clips_and_regularizers() if fused else nullcontext():
                optimizer.step()
        results.append(list(map(read, tensors)))
        tables.add(str(describe(optimizer)))
    np.testing.assert_allclose(*results, atol=2e-6)
    assert len(tables) == 1
    assert np.array_equal([tensor.grad.numpy() for tensor in tensors], gradients)


@contextmanager
def without_paddles_clips_and_regularizers():
    with ExitStack() as stack:
        for cls in (L1Decay, L2Decay, nn.clip.ClipGradBase):
            stack.enter_context(mock.patch.object(cls, "__call__", side_effect=AssertionError("left the fused pass")))
        yield


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("has_groups", [False, True])
def test_groups_in_python_or_a_regularizer_of_ones_own(name, fused, has_groups):
    class Cubic(paddle.regularizer.WeightDecayRegularizer):
        def __call__(self, param, grad, block):
            return param**3

    results = []
    for cls, options in ((getattr(paddle.optimizer, name), {}), (getattr(paddle_lr, name), {"fused": fused})):
        tensors = [
            parameter([1, -2]),
            parameter([3, -4]),
            parameter([0.5, -1], regularizer=None if has_groups else Cubic()),
        ]
        groups = [{"params": tensors[:1], "weight_decay": L1Decay(0.3), "learning_rate": 0.5}, {"params": tensors[1:]}]
        optimizer = cls(
            0.1,
            parameters=groups if has_groups else tensors,
            weight_decay=L1Decay(0.1),
            grad_clip=nn.ClipGradByValue(0.5, -2),
            **options,
        )
        for _ in range(3):
            backward(tensors, [[1, -1]] * 3)
            optimizer.step()
        results.append(list(map(read, tensors)))
    np.testing.assert_allclose(*results, atol=2e-6)


@pytest.mark.parametrize("name", NAMES[:3])
def test_without_decay_an_infinite_weight_stays_so(name):
    tensor = parameter([-np.inf, 0])
    backward([tensor], [[0, 1]])
    getattr(paddle_lr, name)(0.5, parameters=[tensor], fused=True).step()
    assert read(tensor) == pytest.approx([-np.inf, -0.5], abs=1e-4)


def test_momentum_rescales_the_gradient_and_l1_but_not_l2():
    """Paddle's op for the CPU ignores `rescale_grad`. This is what its op for a GPU does."""
    tensors = [parameter([2.0]), parameter([2.0], regularizer=L1Decay(1.0))]
    backward(tensors, [[4], [4]])
    paddle_lr.Momentum(1.0, 0.9, tensors, weight_decay=0.125, rescale_grad=0.25, fused=True).step()
    assert [tensor.item() for tensor in tensors] == [2 - (1 + 0.25), 2 - (4 + 1) / 4]


def test_paddles_functions_for_single_parameters():
    model = nn.Linear(1, 1, nn.initializer.Constant(1), nn.initializer.Constant(1))
    options = {"lr_ratio": lambda tensor: tensor.ndim, "apply_decay_param_fun": model.weight.name.__eq__}
    (model.weight + model.bias).sum().backward()
    paddle_lr.AdamW(0.125, parameters=model.parameters(), weight_decay=1, fused=True, **options).step()
    assert [model.weight.item(), model.bias.item()] == pytest.approx([0.5, 0.875])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "RMSProp"}, "fused: RMSProp has no fused update; remove this key, or use one of SGD, Momentum"),
        ({"fused": False, "compact": True}, "compact: works only in the fused update"),
        ({"name": "Lion", "fused": False, "compact": True}, "compact: works only in the fused update"),
        ({"compact": "yes please"}, "compact: expected true or false"),
        ({"fused": "maybe"}, "fused: expected true or false"),
        ({"use_lowprecision_moment": True}, "only for Paddle's own AdamW"),
        ({"beta2": 1}, "beta2: must be below 1"),
    ],
)
def test_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        started({"name": "AdamW", "learning_rate": 0.1, "fused": True, **keys})


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        {"rescale_grad": 0.25},
        {"rescale_grad": 0.25, "use_multi_tensor": True},
        {"rescale_grad": 0.5, "groups": {"all": {"params": "*", "rescale_grad": 0.25}}},
    ],
)
def test_a_sections_rescale_grad_applies_with_and_without_fused(keys, fused):
    model = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1.0), bias_attr=False)
    section = {"name": "Momentum", "learning_rate": 1.0, "weight_decay": 0.125, "fused": fused, **keys}
    optimizer, _ = paddle_lr.from_config({"OPTIMIZER": section}, model)
    model.weight.sum().backward()
    optimizer.step()
    assert model.weight.item() == 1 - 0.25 - 0.125
    assert model.weight.grad.item() == 1


def test_a_write_to_regularization_is_refused():
    optimizer = paddle_lr.SGD(0.1, paddle.nn.Linear(1, 1).parameters())
    with pytest.raises(AttributeError, match="does not read `regularization`"):
        optimizer.regularization = paddle.regularizer.L2Decay(0.1)
