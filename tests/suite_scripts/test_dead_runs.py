import paddle
import pytest
from paddle import nn

from ..devices import enabled_scaler
from .running import taken_over


def train(section, factors, *, scaler=None, dtype="float32"):
    model = nn.Linear(1, 1)
    model.to(dtype=dtype)
    optimizer, scheduler = taken_over({"learning_rate": 0.1, **section}, model, len(factors))
    scaler = scaler or paddle.amp.GradScaler(enable=False)
    for factor in factors:
        loss = scaler.scale(model.weight.astype("float32").sum() + factor * model.bias.astype("float32").sum())
        loss.backward()
        scaler.minimize(optimizer, loss)
        optimizer.clear_grad()
        scheduler.step()
    return model


@pytest.mark.parametrize("section", [{"name": "Momentum"}, {"name": "AdamW"}, {"name": "Lion"}])
def test_a_scale_that_collapses_ends_the_run(section):
    with pytest.raises(FloatingPointError, match="skipped 50 updates in a row: the gradient of bias"):
        train(section, [1.0] + [float("nan")] * 50, scaler=enabled_scaler())


def test_overflows_now_and_then_do_not():
    model = train({"name": "SGD"}, ([float("inf")] * 3 + [1.0]) * 20, scaler=enabled_scaler())
    assert model.bias.item() == pytest.approx(-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nan_is_found_in_16_bits(dtype):
    with pytest.raises(FloatingPointError, match=r"^bias has become NaN"):
        train({"name": "SGD"}, [float("nan")] * 25, dtype=dtype)
