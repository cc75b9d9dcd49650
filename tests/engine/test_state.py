"""The state of each rule, through `state_dict` and `set_state_dict`."""

import numpy as np
import paddle
import pytest

from paddle_lr import LARS, custom_lr

from .rules import CASES, each_case
from .tensors import backward, parameter, read

pytestmark = pytest.mark.filterwarnings("ignore:.*needs no decay")
# With the correction, LARS also keeps the last rate.
CORRECTED = CASES["LARS"]._replace(arguments=CASES["LARS"].arguments | {"momentum_correction": True})
each_state = pytest.mark.parametrize("case", [*CASES.values(), CORRECTED], ids=[*CASES, "corrected LARS"])


def started(case, fused, dtype="float32"):
    with paddle.utils.unique_name.guard():
        parameters = [parameter(np.eye(3), dtype) for _ in range(6)]
    rate = custom_lr.LinearWarmup(0.1, 4, 0.01, 0.1)
    return parameters, case.built(rate, parameters, fused, multi_precision=True), rate


def train(run, steps):
    """The first parameter has no gradient in the first three steps."""
    parameters, optimizer, scheduler = run
    for step in steps:
        gradients = np.random.default_rng(step).normal(size=(6, 3, 3))
        backward(parameters, [None if step < 3 else gradients[0], *gradients[1:]])
        optimizer.step()
        scheduler.step()
    return [read(tensor) for tensor in parameters]


def tensors_of(optimizer):
    return {key: value.tolist() for key, value in optimizer.state_dict().items() if paddle.is_tensor(value)}


@each_state
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("saved_fused", [False, True])
def test_a_state_resumes_bit_for_bit_and_also_on_the_other_path(case, device, fused, saved_fused, dtype, tmp_path):
    if saved_fused:
        pytest.importorskip("cupy" if device == "gpu" else "numba")
    first, second = started(case, saved_fused, dtype), started(case, fused, dtype)
    train(first, range(3))
    paddle.save(first[1].state_dict(), str(tmp_path / "run.pdopt"))
    second[1].set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
    for source, target in zip(first[0], second[0]):
        target.set_value(source)
    tolerance = 0 if fused == saved_fused else 1e-5 if dtype == "float32" else 1e-3
    np.testing.assert_allclose(train(second, range(3, 6)), train(first, range(3, 6)), tolerance, tolerance / 10)


@each_case
def test_a_loaded_state_is_a_copy_and_survives_disuse(case, fused):
    first, second = started(case, fused), started(case, fused)
    train(first, [3])
    before = tensors_of(first[1])
    second[1].set_state_dict(first[1].state_dict())
    train(second, [0])
    assert tensors_of(first[1]) == before
    after, unused = tensors_of(second[1]), first[0][0].name
    matrices = [key for key in before if np.shape(before[key]) == (3, 3)]
    assert [key for key in matrices if after[key] == before[key]] == [key for key in matrices if unused in key]
    assert matrices or case.name == "SGD"


@each_state
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, key: state.update(stranger=state[key].clone()), "other parameters"),
        (lambda state, key: state.update({key: paddle.ones([2])}), "shape"),
        (lambda state, key: state.pop("LR_Scheduler"), "LR_Scheduler"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(case, damage, message):
    if case.name == "SGD":
        pytest.skip("SGD keeps nothing for a float32 weight")
    first, second = started(case, False), started(case, False)
    train(first, [3])
    state = first[1].state_dict()
    damage(state, next(key for key in state if key.startswith(first[0][1].name) and state[key].shape == [3, 3]))
    with pytest.raises(ValueError, match=message):
        second[1].set_state_dict(state)
    assert second[1].state_dict() == started(case, False)[1].state_dict()


def test_a_state_that_lacks_a_tensor_changes_nothing():
    first, second = started(CORRECTED, False), started(CORRECTED, False)
    train(first, [3])
    state = first[1].state_dict()
    del state[f"{first[0][1].name}_velocity_0"]
    with pytest.raises(ValueError, match="this optimizer keeps"):
        second[1].set_state_dict(state)
    assert second[1].state_dict() == started(CORRECTED, False)[1].state_dict()


def test_paddles_model_class_resumes(tmp_path):
    def prepared():
        with paddle.utils.unique_name.guard():
            model = paddle.Model(paddle.nn.Linear(2, 1))
        optimizer = LARS(0.1, parameters=model.parameters())
        model.prepare(optimizer, paddle.nn.MSELoss())
        return model, optimizer

    (first, saved), (second, loaded) = prepared(), prepared()
    first.train_batch([np.ones((1, 2), "float32")], [np.full((1, 1), 5, "float32")])
    first.save(str(tmp_path / "model"))
    second.load(str(tmp_path / "model"))
    assert len(saved.state_dict()) == 4
    assert all(np.array_equal(value, loaded.state_dict()[key]) for key, value in saved.state_dict().items())


def test_parameters_with_one_name_are_refused():
    with paddle.utils.unique_name.guard():
        first = paddle.nn.Linear(2, 2)
    with paddle.utils.unique_name.guard():
        second = paddle.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="2 parameters have the name"):
        LARS(0.1, parameters=first.parameters() + second.parameters()).state_dict()
