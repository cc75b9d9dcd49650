"""What only LARS has, and parts of the engine that no rule changes. test_rules.py and test_state.py cover it too."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_lr import LARS, ConfigError, custom_lr, from_config
from paddle_lr.optim.engine import backends, proof
from paddle_lr.optim.engine.tensor_ops import cpu_truncates_to_bfloat16

from .oracle import TOLERANCES, lars_step
from .tensors import backward, parameter, read

ONES = np.ones((2, 2))
OPTIONS = st.fixed_dictionaries(
    {
        "eta": st.sampled_from([0.001, 0.3]),
        "epsilon": st.sampled_from([0.0, 0.1]),
        "rescale_grad": st.sampled_from([1.0, 0.125]),
        "trust_clip": st.booleans(),
    }
)
TENSORS = st.lists(
    st.tuples(st.sampled_from([(), (3,), (2, 3), (2, 1, 5)]), st.sampled_from([0, 0.1]), st.booleans(), st.booleans()),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(
    OPTIONS, TENSORS, st.lists(st.sampled_from([0.0, 0.1, 0.8]), min_size=4, max_size=4), st.booleans(), st.booleans()
)
def test_follows_the_oracle(fused, dtype, options, tensors, rates, exclude_1d, correction):
    random = np.random.default_rng(len(tensors))
    parameters = [parameter(random.normal(size=shape) * nonzero, dtype) for shape, _, _, nonzero in tensors]
    groups = [
        {"params": p, "weight_decay": decay, "adapt": adapt} for p, (_, decay, adapt, _) in zip(parameters, tensors)
    ]
    optimizer = LARS(1, 0.8, groups, exclude_1d=exclude_1d, momentum_correction=correction, fused=fused, **options)
    expected = [(read(p), 0, 0) for p in parameters]
    for rate in rates:
        factors = random.choice([None, 0, 1, 1], len(tensors))
        gradients = [None if f is None else f * random.normal(size=p.shape) for f, p in zip(factors, parameters)]
        backward(parameters, gradients)
        optimizer.set_lr(rate)
        optimizer.step()
        for index, (gradient, (shape, decay, adapt, _)) in enumerate(zip(gradients, tensors)):
            weight, velocity, previous = expected[index]
            if gradient is not None:
                if exclude_1d and len(shape) <= 1:
                    decay, adapt = 0, False
                momentum = 0.8 * (rate / previous if correction and previous else 1)
                settings = {"lr": rate, "momentum": momentum, "decay": decay, "adapt": adapt, **options}
                expected[index] = (*lars_step(weight, gradient, velocity, **settings), rate)
            tolerance = TOLERANCES[dtype]
            np.testing.assert_allclose(read(parameters[index]), expected[index][0], rtol=tolerance, atol=tolerance)


def test_twenty_million_elements(fused):
    weight, gradient = np.random.default_rng(0).random((2, 5000, 4000), "float32")
    tensor = parameter(weight)
    optimizer = LARS(1.0, 0.9, [tensor], 0.01, eta=0.3, fused=fused)
    backward([tensor], [gradient])
    optimizer.step()
    moved, velocity = lars_step(weight, gradient, 0, lr=1, momentum=0.9, decay=0.01, adapt=True, eta=0.3)
    np.testing.assert_allclose(optimizer.state_dict()[f"{tensor.name}_velocity_0"].numpy(), velocity, rtol=1e-5)
    np.testing.assert_allclose(tensor.numpy(), moved, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_gather_steps_too_small_for_the_parameter(fused, dtype):
    tensor, expected, velocity = parameter(ONES * 512, dtype), ONES * 512, 0
    optimizer = LARS(1.0, 0.0, [tensor], eta=2e-4, multi_precision=True, fused=fused)
    for _ in range(100):
        backward([tensor], [ONES * 512])  # Both sums of squares are beyond float16.
        optimizer.step()
        expected, velocity = lars_step(expected, ONES * 512, velocity, lr=1, momentum=0, decay=0, adapt=True, eta=2e-4)
    np.testing.assert_allclose(optimizer.state_dict()["master_weights"][tensor.name].numpy(), expected, rtol=1e-5)
    np.testing.assert_allclose(read(tensor), expected, rtol=2**-8)
    assert tensor.dtype == getattr(paddle, dtype)


def test_mixed_dtypes_without_master_weights(fused):
    dtypes = [dtype for dtype in TOLERANCES if fused or dtype != "bfloat16" or not cpu_truncates_to_bfloat16()]
    parameters = [parameter(ONES, dtype) for dtype in dtypes]
    backward(parameters, [ONES] * 4)
    LARS(0.5, parameters=parameters, eta=0.5, fused=fused).step()
    assert [read(tensor).tolist() for tensor in parameters] == [(ONES * 0.75).tolist()] * len(dtypes)


def test_a_tiny_step_does_not_round_a_bfloat16_weight_down(device, fused):
    tensor = parameter(ONES, "bfloat16")
    backward([tensor], [ONES])
    is_refused = device == "cpu" and not fused and cpu_truncates_to_bfloat16()
    with pytest.raises(ValueError, match="multi_precision") if is_refused else nullcontext():
        LARS(0.1, parameters=[tensor], multi_precision=False, fused=fused).step()
    assert read(tensor).tolist() == ONES.tolist()


def test_a_numpy_multiplier_is_no_absolute_rate():
    tensor = parameter([1.0])
    tensor.optimize_attr["learning_rate"] = np.float32(0.5)
    backward([tensor], [[1.0]])
    LARS(0.5, parameters=[tensor]).step()
    assert read(tensor).tolist() == [0.75]


@pytest.mark.parametrize("imports", ["paddle, paddle_lr", "paddle_lr, paddle"])
@pytest.mark.slow
def test_the_order_of_imports_never_crashes_the_fused_path(imports):
    pytest.importorskip("numba")
    code = (
        f"import {imports}; paddle.set_device('cpu'); layer = paddle.nn.Linear(2, 2); layer.weight.sum().backward();"
        "paddle_lr.LARS(0.1, parameters=layer.parameters(), fused=True).step()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_model_that_is_cast_between_steps(fused):
    model = paddle.nn.Linear(2, 2, bias_attr=False)
    model.weight.set_value(ONES.astype("float32"))
    optimizer = LARS(0.5, 0.5, [{"params": model.parameters(), "adapt": False}], fused=fused)
    for dtype in ("float32", "float64"):
        model.to(dtype=dtype)
        backward([model.weight], [ONES])
        optimizer.step()
    assert read(model.weight) == pytest.approx(ONES * -0.25)


def test_multipliers_and_a_parameters_own_decay(fused):
    special = parameter(ONES, learning_rate=2.0, regularizer=paddle.regularizer.L2Decay(0.5))
    other = parameter(ONES)
    groups = [{"params": [special, other], "learning_rate": 3, "adapt": False}]
    optimizer = LARS(custom_lr.ExponentialDecay(0.02, 0.5, last_epoch=0), 0.9, groups, 0.25, fused=fused)
    backward([special, other], [ONES, ONES])
    optimizer.step()
    assert (read(special), read(other)) == (pytest.approx(ONES - 0.06 * 1.5), pytest.approx(ONES - 0.03 * 1.25))
    assert (set(groups[0]), other.regularizer) == ({"params", "learning_rate", "adapt"}, None)


def test_one_clip_spans_the_groups_that_have_none_of_their_own(fused):
    parameters = [parameter([1, 1]) for _ in range(4)]
    groups = [{"params": [tensor]} for tensor in parameters]
    groups[2]["grad_clip"], groups[3]["grad_clip"] = paddle.nn.ClipGradByValue(0.25), None
    backward(parameters, [[3, 3]] * 4)
    LARS(1.0, parameters=groups, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0), fused=fused).step()
    assert [read(tensor)[0] for tensor in parameters] == pytest.approx([0.5, 0.5, 0.75, -2])


def test_version_1_loads_whole(fused):
    saved = json.loads(Path(__file__).with_name("lars_state_v1.json").read_text())
    state = {key: np.array(value) for key, value in saved.items()}
    state["master_weights"] = {"w": np.array(saved["master_weights"]["w"])}
    tensor = paddle.ones([2, 2]).astype("float16")
    tensor.name, tensor.stop_gradient = "w", False
    optimizer = LARS(1.0, 0.5, [tensor], momentum_correction=True, multi_precision=True, fused=fused)
    optimizer.set_state_dict(state)
    backward([tensor], [np.zeros((2, 2))])
    optimizer.step()
    assert optimizer.state_dict()["master_weights"]["w"].numpy() == pytest.approx(0.7501, rel=1e-6)


def test_sparse_and_tensor_parallel_parameters_are_named_before_any_change(fused):
    dense, table, shard = parameter(ONES), paddle.nn.Embedding(4, 2, sparse=True), parameter(ONES)
    shard.is_distributed = True
    table(paddle.to_tensor([1])).sum().backward()
    backward([dense, shard], [ONES, ONES])
    for tensor, problem in [(table.weight, "has a sparse gradient"), (shard, "is tensor-parallel")]:
        with pytest.raises(ValueError, match=f"{tensor.name} {problem}"):
            LARS(1.0, parameters=[dense, tensor], fused=fused).step()
        assert read(dense) == pytest.approx(ONES)


def test_from_a_section(fused):
    model = paddle.nn.Sequential(*(paddle.nn.Linear(2, 2, paddle.nn.initializer.Constant(1)) for _ in range(2)))
    section = {
        "name": "LARS",
        "learning_rate": 1,
        "eta": "5e-1",
        "fused": fused,
        "weight_decay": {"name": "L2", "value": 0.25},
    }
    optimizer, _ = from_config({"OPTIMIZER": section | {"no_weight_decay_name": "1."}}, model, 1)
    backward([model[0].weight, model[1].weight], [0 * ONES, 0 * ONES])
    optimizer.step()
    assert (read(model[0].weight), read(model[1].weight)) == (pytest.approx(ONES * 0.75), pytest.approx(ONES))
    with pytest.raises(ConfigError, match=r"OPTIMIZER\.weight_decay: .*cannot be L1"):
        from_config({"OPTIMIZER": section | {"weight_decay": {"name": "L1", "value": 1}}}, model, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: LARS(-1, parameters=[p]), "learning_rate"),
        (lambda p: LARS(1, 9, [p]), "momentum"),
        (lambda p: LARS(1, parameters=[p], eta=float("nan")), "eta"),
        (lambda p: LARS(1, parameters=[p], trust_clip="maybe"), "trust_clip"),
        (lambda p: LARS(1), "list of tensors"),
        (lambda p: LARS(1, parameters=[]), "nothing"),
        (lambda p: LARS(1, parameters=[{"params": [p], "adpt": False}]), "did you mean 'adapt'"),
        (lambda p: LARS(1, parameters=[{"params": [p]}, {"params": [p]}]), "another group"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(parameter(ONES))


def test_a_missing_extra_is_one_line(device, monkeypatch):
    monkeypatch.setattr(backends, "_kernels", backends._kernels.__wrapped__)
    monkeypatch.setattr(backends, "_launcher", backends._launcher.__wrapped__)
    for name in ("cpu", "cuda"):
        monkeypatch.delitem(sys.modules, f"paddle_lr.optim.kernels.{name}", raising=False)
    for name in ("numba", "cupy"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=r"^[^\n]*pip install \"\.\[(fused|cuda\d+)\]\"[^\n]*$"):
        LARS(1.0, parameters=[parameter(ONES)], fused=True)


def test_a_kernel_that_is_wrong_is_caught_before_it_touches_the_model(monkeypatch):
    kernels = pytest.importorskip("paddle_lr.optim.kernels.cpu")
    right = kernels.step
    monkeypatch.setattr(proof, "_PROVEN", set())
    monkeypatch.setattr(
        kernels, "step", lambda launch, *rest: right(launch._replace(coefficients=launch[-1] * 1.01), *rest)
    )
    tensor = paddle.to_tensor(ONES, "float32", paddle.CPUPlace(), stop_gradient=False)
    tensor.sum().backward()
    with pytest.raises(RuntimeError, match="wrong results"):
        LARS(1.0, parameters=[tensor], fused=True).step()
    assert read(tensor) == pytest.approx(ONES)
