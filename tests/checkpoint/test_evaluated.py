"""What a load without an optimizer gives."""

import paddle
import pytest
from paddle import nn

from paddle_lr import EMA, load_checkpoint, save_checkpoint

from ..devices import skip_if_second
from ..run.small import config, linear, loss_of, started, values_of

pytestmark = pytest.mark.usefixtures("device")

KEYS = {
    "ema": {"ema": {}},
    "schedule-free": {"name": "ScheduleFreeAdamW"},
    "both": {"name": "ScheduleFreeAdamW", "ema": {}},
    "in a group": {"name": "AdamW", "groups": {"free": {"params": "0.*", "optimizer": "ScheduleFreeAdamW"}}},
    "separate": {},
}


def network(dtype="float32"):
    if dtype != "float32":
        skip_if_second("sum in 16 bits")
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2))
    model[0].to(dtype=dtype)
    return model


def loaded(path, model, **options):
    load_checkpoint(path, model=model, optimizer=None, **options)
    return values_of(model)


def train(folder, kind, model):
    state = {"ema": EMA(model)} if kind == "separate" else {}
    run, _ = started(config(learning_rate=0.01, **KEYS[kind]), model, output_dir=folder, state=state)
    for batch in run:
        run.backward(model[1](batch @ model[0].weight.astype("float32"))[0].sum())
        for ema in state.values():
            ema.update()
    return run


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_gives_the_weights_that_the_run_evaluates(tmp_path, kind, dtype):
    run = train(tmp_path, kind, model := network(dtype))
    with run.evaluating():
        averaged = values_of(model)
    assert loaded(tmp_path, network(dtype)) == averaged != values_of(model)
    assert loaded(tmp_path / "step-12", network(dtype), averaged=False) == values_of(model)


def test_a_wider_model_gets_the_masters_and_the_unrounded_average(tmp_path):
    state = train(tmp_path, "ema", model := network("bfloat16")).optimizer.state_dict()
    name = model[0].weight.name
    assert loaded(tmp_path, network())[:4] == state[f"{name}_ema_0"].flatten().tolist()
    assert loaded(tmp_path, network(), averaged=False)[:4] == state["master_weights"][name].flatten().tolist()
    with pytest.raises(ValueError, match=r"is bfloat16 .* and the model's is float16"):
        loaded(tmp_path, network("float16"))


def test_a_weight_that_was_set_before_the_save_outranks_its_master(tmp_path):
    run = train(None, "ema", model := network("bfloat16"))
    model[0].weight.set_value(paddle.ones([2, 2]).astype("bfloat16"))
    save_checkpoint(tmp_path, model=model, optimizer=run.optimizer)
    assert loaded(tmp_path, network(), averaged=False)[:4] == [1] * 4


def test_an_ema_of_a_part_of_the_model_goes_to_that_part(tmp_path):
    model = {"teacher": linear(), "student": linear()}
    ema = EMA(model["student"], 0.5, warmup=False)
    model["student"].bias.set_value(paddle.ones([1]))
    ema.update()
    save_checkpoint(tmp_path, model=model, optimizer=paddle.optimizer.SGD(1.0, ema.tensors), state={"ema": ema})
    load_checkpoint(tmp_path, model=model, optimizer=None)
    assert [layer.bias.item() for layer in model.values()] == [0, 0.5]


def test_best_gives_the_weights_that_were_scored(tmp_path):
    run, model = started(config(ema={}), output_dir=tmp_path, best="max")
    for batch in run:
        run.backward(loss_of(model, batch))
        run.observe(run.step)
    assert loaded(tmp_path / "best", linear()) == values_of(model)
