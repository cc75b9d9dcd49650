"""Both paths of each rule against its oracle."""

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import paddle_lr
from paddle_lr import averaged_weights

from ..devices import enabled_scaler
from .rules import CASES, each_case
from .tensors import backward, parameter, read

pytestmark = pytest.mark.filterwarnings("ignore:.*needs no decay")
TOLERANCES = {"float64": 1e-9, "float32": 1e-4}
# Five of one shape are stacked.
SHAPES = st.lists(
    st.tuples(st.sampled_from([(), (3,), (2, 3), (4, 2), (2, 1, 5), (2, 2, 1, 2)]), st.sampled_from([1, 5])),
    min_size=1,
    max_size=3,
)


def follow(case, optimizer, parameters, steps, tolerance, clip=None, **changes):
    """`steps` has a rate and the gradients for each."""
    weights, states = [read(tensor) for tensor in parameters], [{} for _ in parameters]
    for rate, gradients in steps:
        backward(parameters, gradients)
        optimizer.set_lr(rate)
        optimizer.step()
        if clip:
            norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients if gradient is not None))
            gradients = [gradient if gradient is None else gradient * clip / max(norm, clip) for gradient in gradients]
        for index, gradient in enumerate(gradients):
            if gradient is not None or case.name == "ScheduleFreeAdamW":
                weights[index] = case.step(weights[index], gradient, states[index], rate, **case.arguments | changes)
    for tensor, weight in zip(parameters, weights):
        np.testing.assert_allclose(read(tensor), weight, rtol=tolerance, atol=tolerance)
    return weights, states


@each_case
@pytest.mark.parametrize("dtype", TOLERANCES)
@settings(max_examples=25)
@given(
    SHAPES,
    st.lists(st.sampled_from([0.0, 0.1, 0.5]), min_size=4, max_size=4),
    st.sampled_from([0, 0.1]),
    st.sampled_from([None, 0.5, 99.0]),
)
def test_follows_the_oracle(case, fused, dtype, shapes, rates, decay, clip):
    random = np.random.default_rng(len(shapes))
    shapes = [shape for shape, count in shapes for _ in range(count)]
    parameters = [parameter(random.normal(size=shape) * random.choice([0, 1, 1]), dtype) for shape in shapes]
    grad_clip = clip and paddle.nn.ClipGradByGlobalNorm(clip)
    optimizer = case.built(1.0, parameters, fused, weight_decay=decay, grad_clip=grad_clip)
    factors = random.choice([None, 0, 1, 1, 1, 1, 1, 1, 1], (len(rates), len(shapes)))
    steps = [
        (rate, [None if factor is None else factor * random.normal(size=shape) for factor, shape in zip(row, shapes)])
        for rate, row in zip(rates, factors)
    ]
    weights, states = follow(case, optimizer, parameters, steps, TOLERANCES[dtype], clip, weight_decay=decay)
    with averaged_weights(optimizer):
        for tensor, weight, state in zip(parameters, weights, states):
            np.testing.assert_allclose(read(tensor), state.get("x", weight), atol=TOLERANCES[dtype] * 10)


@each_case
def test_a_tensor_of_several_blocks(case, fused):
    random = np.random.default_rng(0)
    tensor = parameter(random.normal(size=(40_000, 30)))
    steps = [(0.1, [random.normal(size=tensor.shape).round(1) + 0.03]) for _ in range(2)]
    follow(case, case.built(1.0, [tensor], fused), [tensor], steps, 1e-4)


@each_case
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("count", [1, 5])
def test_master_weights(case, fused, dtype, count):
    random = np.random.default_rng(0)
    parameters = [parameter(random.normal(size=(3, 2)), dtype) for _ in range(count)]
    optimizer = case.built(1.0, parameters, fused, multi_precision=True)
    steps = [(1e-3, list(random.integers(-9, 9, (count, 3, 2)) + 0.5)) for _ in range(4)]
    weights, _ = follow(case, optimizer, parameters, steps, 1e-2)
    masters = optimizer.state_dict()["master_weights"]
    np.testing.assert_allclose([masters[tensor.name].numpy() for tensor in parameters], weights, atol=1e-6)


@each_case
def test_main_grad(case, fused):
    from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionOptimizer

    tensor, gradient = parameter(np.eye(2), "float16"), np.array([[1e-6, 1], [3, -7e4]])
    optimizer = case.built(0.1, [tensor], fused, multi_precision=True)
    tensor.main_grad = paddle.to_tensor(gradient, "float32")
    MixPrecisionOptimizer(optimizer).step()
    expected = case.step(np.eye(2), gradient, {}, 0.1, **case.arguments)
    np.testing.assert_allclose(optimizer.state_dict()["master_weights"][tensor.name].numpy(), expected, atol=1e-5)


@each_case
@pytest.mark.parametrize("way", ["apply_update", "step", "minimize"])
def test_a_scaler_unscales_and_a_skipped_update_changes_no_state(case, fused, way):
    tensor, gradient = parameter(np.eye(2)), np.array([[1.0, 2], [-3, 4]])
    optimizer, expected, state = case.built(0.1, [tensor], fused), np.eye(2), {}
    # In its own methods the scale never falls, because Paddle's code fails at that with NumPy 2.4.
    scaler = enabled_scaler(init_loss_scaling=64.0, decr_every_n_nan_or_inf=1 if way == "apply_update" else 2)
    assert scaler.is_enable()
    for factor in (np.inf, 1, np.inf, 1):
        backward([tensor], [gradient * factor], scaler)
        if way == "apply_update":
            assert paddle_lr.apply_update(optimizer, scaler) == (factor == 1)
        elif way == "minimize":
            scaler.minimize(optimizer, tensor.sum())
        else:
            scaler.step(optimizer)
            scaler.update()
        if factor == 1:
            expected = case.step(expected, gradient, state, 0.1, **case.arguments)
        np.testing.assert_allclose(read(tensor), expected, atol=1e-5)


@each_case
def test_a_transposed_gradient_and_a_tied_weight(case, fused):
    tensor, gradient = parameter(np.ones((2, 3))), np.arange(1, 7, dtype="float32").reshape(3, 2)
    (tensor.T * paddle.to_tensor(gradient)).sum().backward()
    case.built(0.1, [tensor, tensor], fused).step()
    expected = case.step(np.ones((2, 3)), gradient.T, {}, 0.1, **case.arguments)
    np.testing.assert_allclose(read(tensor), expected, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if "Muon" not in name])
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("value", [1e18, 1e-18, 0.0, np.inf, np.nan])
def test_the_paths_agree_within_the_range_and_on_what_is_not_finite(device, name, count, value):
    pytest.importorskip("cupy" if device == "gpu" else "numba")
    if (name, value) == ("LARS", np.inf):
        pytest.skip("an infinite norm is outside the default path's range")
    results = []
    for fused in (False, True):
        parameters = [parameter([1, 2, 3]) for _ in range(count)]
        optimizer = CASES[name].built(0.1, parameters, fused)
        for gradient in ([value, -value, 0], [1, 1, 1]):
            backward(parameters, [gradient] * count)
            optimizer.step()
        results.append([read(tensor) for tensor in parameters])
    np.testing.assert_allclose(*results, rtol=1e-5, equal_nan=True)
    assert np.isfinite(results).all() == (np.isfinite(value) or (CASES[name].takes_infinity and value == np.inf))


@pytest.mark.parametrize("value", [1e30, 1e-30])
def test_the_fused_norms_have_no_range(device, value):
    pytest.importorskip("cupy" if device == "gpu" else "numba")
    tensor = parameter([[3, 4]])
    backward([tensor], [[[value, 0]]])
    paddle_lr.LARS(0.1, parameters=[tensor], eta=1, fused=True).step()
    assert read(tensor) == pytest.approx(np.array([[2.5, 4]]))


def test_need_clip_and_a_gradient_that_stays_as_it_was(fused):
    clipped, free = parameter([0, 0]), parameter([0, 0], need_clip=False)
    backward([clipped, free], [[3, 4], [30, 40]])
    paddle_lr.LARS(1.0, parameters=[clipped, free], grad_clip=paddle.nn.ClipGradByGlobalNorm(1), fused=fused).step()
    assert [*read(clipped), *read(free)] == pytest.approx([-0.6, -0.8, -30, -40])
    assert not fused or read(clipped.grad).tolist() == [3, 4]  # Paddle's clip writes into it.


def test_a_state_tensor_that_was_moved_is_followed(fused):
    tensor = parameter([0.0])
    optimizer = paddle_lr.LARS(1.0, 0.5, [tensor], fused=fused)
    backward([tensor], [[1]])
    optimizer.step()
    paddle.full([1], 4.0)._share_buffer_to(optimizer.state_dict()[f"{tensor.name}_velocity_0"])
    optimizer.step()
    assert read(tensor).tolist() == [-4]


def test_muon_in_bfloat16(device):
    tensor, gradient = parameter(np.zeros((4, 6))), np.random.default_rng(0).normal(size=(4, 6))
    case = CASES["Muon"]
    optimizer = case.built(1.0, [tensor], False, ns_dtype="bfloat16")
    if device == "gpu":
        follow(case, optimizer, [tensor], [(1.0, [gradient])], 0.1)
        return
    backward([tensor], [gradient])
    with pytest.raises(ValueError, match="remove ns_dtype"):
        optimizer.step()
    assert not read(tensor).any() and optimizer.state_dict() == {}
