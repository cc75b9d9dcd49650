"""What `Run` does about 16 bits, scalers, modes and `set_epoch`, without being asked."""

import warnings

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.grad_scaler import amp_global_state
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

from paddle_lr import Run, apply_update, create_dataloader, from_config

from ..devices import enabled_scaler, skip_if_second
from ..support import any_run_length
from .small import config, linear, loss_of, rows, started

pytestmark = pytest.mark.usefixtures("device")

SGD = {"name": "SGD", "learning_rate": 1}
CLIP = {"name": "ClipGradByGlobalNorm", "value": 1}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_many_16_bit_gradients_are_added_in_float32(dtype):
    skip_if_second("sum in 16 bits")
    (model := linear()).to(dtype=dtype)
    run, _ = started(config({"max_steps": 1}, **SGD), model, 1, rows(600), accumulate=600)
    for index, _ in enumerate(run):
        run.backward(model.bias.astype("float32").sum() * (1 + index % 2), count=1 if index < 599 else 4000)
    mean = (299 * 3 + 1 + 2 * 4000) / 4599
    assert (run.grad_norm, -model.bias.astype("float32").item()) == pytest.approx((mean, mean), rel=0.02)


@pytest.mark.parametrize("section", [SGD, {"name": "Lion", "learning_rate": 1, "fused": True}])
@pytest.mark.parametrize("size", [1e20, 1e38])
def test_a_huge_gradient_is_clipped(section, size):
    if "fused" in section:
        skip_if_second("fused kernels")
    run, model = started(config({"max_steps": 1}, **section, grad_clip=CLIP))
    for _ in run:
        run.backward(model.bias.sum() * size)
    assert (run.grad_norm, model.bias.item()) == pytest.approx((size, -1), rel=1e-5)


def test_without_a_clip_it_is_skipped_and_adams_state_stays_finite():
    run, model = started(config({"max_steps": 1}, name="Adam", learning_rate=1))
    with pytest.warns(UserWarning, match="bias .* too large to square"):
        for size, _ in zip([1e20, 1], run):
            run.backward(model.bias.sum() * size)
    assert model.bias.item() == pytest.approx(-1, abs=1e-4)


@pytest.mark.parametrize("has_main_gradients", [False, True])
def test_a_scaler_that_turns_itself_off_is_as_good_as_none(has_main_gradients):
    model, scaler = linear(), enabled_scaler(init_loss_scaling=1024.0)
    if has_main_gradients:
        MixPrecisionLayer(model, "bfloat16")
    run, _ = started(config({"max_steps": 2}, **SGD), model, scaler=scaler)
    amp_global_state().amp_dtype = "bfloat16"
    with pytest.warns(UserWarning, match="GradScaler is disable|bias has NaN"):
        for gradient, _ in zip([1, np.nan, 1], run):
            run.backward(model.bias.sum() * gradient)
    assert (run.step, model.bias.item()) == (2, -2)


def test_apply_update_skips_for_such_a_scaler_too():
    model, scaler = linear(), enabled_scaler()
    optimizer, _ = from_config(config({"max_steps": 2}, **SGD), model)
    amp_global_state().amp_dtype, applied = "bfloat16", []
    with pytest.warns(UserWarning, match="GradScaler is disable"):
        for gradient in (np.nan, 1):
            scaler.scale(model.bias.sum() * gradient).backward()
            applied.append(apply_update(optimizer, scaler))
    assert (applied, model.bias.item()) == ([False, True], -1)


@pytest.mark.filterwarnings("ignore:after update")
@pytest.mark.parametrize(
    ("loss", "skips"),
    [(lambda bias: bias.sum() * np.nan, 10), (lambda bias: bias.sqrt().sum(), 26)],
    ids=["nan", "inf"],
)
@any_run_length
def test_a_gradient_that_no_scale_makes_finite_is_an_error(loss, skips):
    scaler = enabled_scaler(init_loss_scaling=2.0**16, decr_every_n_nan_or_inf=1)
    run, model = started(config({"max_steps": 1}), scaler=scaler)
    with pytest.raises(FloatingPointError, match="the gradient of bias has NaN"):
        for _ in run:
            run.backward(model.weight.sum() + loss(model.bias))
    assert scaler.state_dict()["scale"].tolist() == [2.0 ** (16 - skips)]


@pytest.mark.filterwarnings("ignore:after update")
def test_a_scale_may_fall_for_long():
    run, model = started(config({"max_steps": 1}, **SGD), scaler=enabled_scaler(init_loss_scaling=2.0**90))
    for _ in run:
        run.backward(model.bias.sum() * 2.0**60)
    assert model.bias.item() == -(2.0**60)


@pytest.mark.parametrize("kind", ["dynamic", "fixed", "off"])
def test_apply_update_does_not_skip_for_ever(kind):
    model, scaler = linear(), enabled_scaler(init_loss_scaling=4.0, use_dynamic_loss_scaling=kind != "fixed")
    if kind == "off":
        amp_global_state().amp_dtype = "bfloat16"
    optimizer, _ = from_config(config({"max_steps": 2}, **SGD), model)
    with pytest.raises(FloatingPointError, match="the gradient of bias has NaN or infinity"):
        for _ in range(60):
            scaler.scale(model.weight.sum() + model.bias.sum() * np.nan).backward()
            apply_update(optimizer, scaler)


def test_a_model_that_is_left_in_evaluation_mode_gets_its_modes_back():
    model = nn.Sequential(linear(), nn.Dropout(), nn.Dropout())
    model[1].eval()
    run, modes = started(model=model)[0], []
    for batch in run:
        modes.append([layer.training for layer in model])
        run.backward(loss_of(model, batch))
        model.eval() if run.step % 2 else model[2].eval()  # The second is the user's choice.
    assert modes[:3] == [[True, False, True], [True, False, True], [True, False, False]]


class Adapter(nn.Linear):
    """As PaddleNLP's LoRA layers: in evaluation mode, the bias is a part of the weight."""

    def __init__(self):
        super().__init__(2, 1)
        self.merge_weights, self.merged = True, False

    def eval(self):
        super().eval()
        self.merged = True

    def train(self):
        super().train()
        self.merged = False


def test_an_adapter_does_not_stay_merged_after_an_evaluation():
    run, model = started(model=Adapter())
    with run.evaluating():
        assert model.merged
    assert not model.merged and model.training


def batches_of(request, folder=None, stop=None, is_late=False):
    loader, model = create_dataloader(np.arange(10, dtype="float32")[:, None], seed=0), nn.Linear(1, 1)
    whole, seen = config({"epochs": 1}, learning_rate=1e-4), []
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        is_late or loader.batch_sampler.set_epoch(0, request)
        run = Run(whole, model, loader, output_dir=folder, progress=False)
        is_late and loader.batch_sampler.set_epoch(0, request)
    for batch in run:
        run.backward(model(batch).mean())
        seen.append(batch.item())
        if len(seen) == stop:
            run.stop()
    return seen


@pytest.mark.parametrize("is_late", [False, True], ids=["before the Run", "before its loop"])
def test_set_epoch_is_obeyed_and_on_a_resume_only_if_it_points_further(tmp_path, is_late):
    order = batches_of(0)
    assert batches_of(2, tmp_path, 2, is_late) == order[2:4]
    assert batches_of(2, tmp_path, 1, is_late) == order[4:5]
    assert batches_of(8, tmp_path, None, is_late) == order[8:]


def test_a_run_continues_in_the_middle_of_an_epoch_that_it_has_left():
    (run, model), seen = started(config({"epochs": 1})), []
    for stop in (3, None):
        for batch in run:
            run.backward(loss_of(model, batch))
            seen += batch.tolist()
            if run.step == stop:
                break
    assert sorted(seen) == sorted(paddle.to_tensor(rows()).tolist())
