"""`accumulate` in a loop that unscales, updates, clears and steps after every batch."""

import json
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import ConfigError, build_optimizer, from_config
from paddle_lr.integrations.suite_scripts.accumulation import once_an_update
from paddle_lr.integrations.suite_scripts.guard import Takeovers

from ..devices import enabled_scaler
from .running import OURS, SCRIPTS, about, started, taken_over, trained
from .test_stand_ins import CLAS, OCR

SAMPLES = np.float32(np.sin(np.arange(48)).reshape(24, 2))
FALLING = {"name": "WarmupLinear", "learning_rate": 0.1}
CLIP = {"name": "ClipGradByGlobalNorm", "value": 0.5}


def weights_after(section, batch_size, scaler=None):
    model = nn.Linear(2, 1, nn.initializer.Constant(0.5))
    batches = paddle.to_tensor(SAMPLES).split(24 // batch_size)
    optimizer, scheduler = taken_over({"learning_rate": FALLING, **section}, model, len(batches), epochs=2)
    scaler = scaler or paddle.amp.GradScaler(enable=False)
    for batch in batches * 2:
        loss = scaler.scale((model(batch) - 3).square().mean())
        loss.backward()
        scaler.minimize(optimizer, loss)
        scheduler.step()
        optimizer.clear_grad()
    return np.concatenate([parameter.numpy().ravel() for parameter in model.parameters()])


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(
    "section",
    [
        {"name": "Momentum", "weight_decay": 0.1},
        {"name": "AdamW", "grad_clip": CLIP},
        {"name": "Adam", "fused": True, "grad_clip": CLIP},
        {"name": "LARS", "eta": 0.5},
        {"name": "SGD", "groups": {"late": {"params": "bias", "frozen": "1 epoch"}}},
    ],
    ids=lambda section: section["name"],
)
def test_four_batches_give_the_weights_of_one_that_is_four_times_as_large(section, is_scaled):
    # This scale doubles within each window.
    scaler = enabled_scaler(init_loss_scaling=4.0, incr_every_n_steps=3) if is_scaled else None
    assert weights_after({**section, "accumulate": 4}, 2, scaler) == pytest.approx(weights_after(section, 8), rel=1e-5)


def bias_after(factors, size, *, scaler=None, dtype="float32", epochs=1):
    model = nn.Linear(1, 1)
    model.to(dtype=dtype)
    section = {"name": "SGD", "learning_rate": 1.0, "accumulate": size}
    optimizer, scheduler = taken_over(section, model, len(factors), epochs)
    scaler = scaler or paddle.amp.GradScaler(enable=False)
    for factor in factors * epochs:
        scaler.scale(factor * model.bias.astype("float32").sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        model.clear_gradients()
    return model.bias.astype("float32").item(), scheduler.last_epoch


def test_a_window_ends_with_its_epoch():
    assert bias_after([1, 2, 3, 10], 3, epochs=2) == (-24, 4)


@pytest.mark.parametrize("position", [0, 1])
def test_an_overflow_drops_its_whole_window_and_no_other(position):
    factors = [5.0, 5.0, 1.0, 3.0]
    factors[position] = float("inf")
    assert bias_after(factors, 2, scaler=enabled_scaler(init_loss_scaling=8.0)) == (-2, 2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_are_added_in_float32(dtype):
    assert bias_after([2048] + [1] * 127, 128, dtype=dtype)[0] == pytest.approx(-17, abs=0.02)


def test_a_loop_that_accumulates_by_itself_is_stopped():
    _, scheduler = taken_over({"name": "SGD", "learning_rate": 1.0, "accumulate": 2}, nn.Linear(1, 1), 4)
    with pytest.raises(RuntimeError, match="once for each batch"):
        scheduler.step()


def test_a_teachers_one_copy_is_made_within_a_window():
    decays = []
    move = once_an_update(Takeovers([SimpleNamespace(has_updated=False)]), lambda decay=None: decays.append(decay))
    move()
    move(decay=0)
    assert decays == [0]


def test_a_loop_of_ones_own_is_pointed_to_run():
    section = {"name": "SGD", "learning_rate": 0.1, "accumulate": 2}
    with pytest.raises(ConfigError, match=r"OPTIMIZER.accumulate: .*paddle_lr.Run"):
        from_config({"OPTIMIZER": section}, nn.Linear(1, 1))
    with pytest.raises(ConfigError, match=r"paddle_lr\.Run"):
        build_optimizer(section, 0.1, nn.Linear(1, 1))


@pytest.mark.slow
def test_paddleocr_with_its_average_and_across_a_resume(tmp_path, monkeypatch):
    def config(warmup):
        rate = {"name": "LinearWarmupCosine", "learning_rate": 0.1, "warmup_steps": warmup}
        return {**OCR, "Optimizer": {**OCR["Optimizer"], "lr": rate}}

    monkeypatch.setenv("BATCH_SIZE", "4")
    large = trained(tmp_path, "ocr", config(2))
    monkeypatch.setenv("BATCH_SIZE", "1")
    prefix = (*OURS, "-o", "OPTIMIZER.accumulate=4")
    whole, resumed = (trained(tmp_path, "ocr", config(8), done=done, prefix=prefix) for done in (0, 2))
    assert whole.weights == pytest.approx(large.weights, abs=1e-5) and "EMA step 16" in whole.log
    assert np.array_equal(resumed.weights, whole.weights[8:]) and "checkpoint was saved at" not in resumed.log


@pytest.mark.slow
def test_paddleocr_on_windows_has_one_batch_less_in_an_epoch(tmp_path):
    section = {"name": "SGD", "accumulate": 3, "learning_rate": {"name": "WarmupLinear", "learning_rate": 0.04}}
    result = trained(tmp_path, "ocr", {**OCR, "OPTIMIZER": section}, "--windows")
    assert result.moves[:, 0] == about([0.04, 0.03, 0.02, 0.01])


@pytest.mark.slow
def test_paddleclas_has_its_own_key(tmp_path):
    (tmp_path / "config.yml").write_text(json.dumps(CLAS))
    result = started(tmp_path, *OURS, "-o", "OPTIMIZER.accumulate=4", SCRIPTS / "train_clas.py", "config.yml", 0)
    assert result.returncode == 1 and "Global.update_freq makes it 1" in result.stdout
