import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_lr import LARS, custom_lr

from .tensors import backward, parameter, read

GRADIENTS = np.random.default_rng(0).normal(size=(6, 2, 3, 3))


def new_run(fused, dtype):
    with paddle.utils.unique_name.guard():
        parameters = [parameter(np.ones((3, 3)), dtype) for _ in range(2)]
    scheduler = custom_lr.ExponentialDecay(0.5, 0.7)
    optimizer = LARS(
        scheduler, 0.9, parameters, 0.1, eta=0.1, momentum_correction=True, multi_precision=True, fused=fused
    )
    return parameters, optimizer, scheduler


def train(run, gradients):
    parameters, optimizer, scheduler = run
    for step in gradients:
        backward(parameters, step)
        optimizer.step()
        scheduler.step()
    return np.array([read(tensor) for tensor in parameters])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("saved_fused", [False, True])
def test_a_state_from_either_path_resumes(device, fused, saved_fused, dtype, tmp_path):
    if saved_fused:
        pytest.importorskip("cupy" if device == "gpu" else "numba")
    first, second = new_run(saved_fused, dtype), new_run(fused, dtype)
    train(first, GRADIENTS[:3])
    paddle.save(first[1].state_dict(), str(tmp_path / "run.pdopt"))
    second[1].set_state_dict(paddle.load(str(tmp_path / "run.pdopt")))
    for source, target in zip(first[0], second[0]):
        target.set_value(source)
    tolerance = 0 if fused == saved_fused else 1e-5 if dtype == "float32" else 1e-3
    np.testing.assert_allclose(train(second, GRADIENTS[3:]), train(first, GRADIENTS[3:]), rtol=tolerance)


def test_a_loaded_state_is_a_copy_and_survives_disuse(fused):
    first, second = new_run(fused, "float32"), new_run(fused, "float32")
    train(first, GRADIENTS[:1])
    before = {key: value.numpy().copy() for key, value in first[1].state_dict().items() if "velocity" in key}
    second[1].set_state_dict(first[1].state_dict())
    train(second, [(GRADIENTS[1][0], None)])
    assert [np.array_equal(first[1].state_dict()[key].numpy(), before[key]) for key in before] == [True, True]
    assert [np.array_equal(second[1].state_dict()[key].numpy(), before[key]) for key in before] == [False, True]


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


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state, key: state.update(stranger=state[key].clone()), "other parameters"),
        (lambda state, key: state.update({key: paddle.ones([2])}), "shape"),
        (lambda state, key: state.pop(key), "this optimizer keeps"),
        (lambda state, key: state.pop("LR_Scheduler"), "LR_Scheduler"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage, message):
    first, second = new_run(False, "float32"), new_run(False, "float32")
    train(first, GRADIENTS[:1])
    state = first[1].state_dict()
    damage(state, f"{first[0][1].name}_velocity_0")
    with pytest.raises(ValueError, match=message):
        second[1].set_state_dict(state)
    assert second[1].state_dict() == new_run(False, "float32")[1].state_dict()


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
