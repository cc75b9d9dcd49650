"""16-bit weights under every optimizer that a builder makes."""

import copy
import gc
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import apply_update, averaged_weights, from_config, load_checkpoint, save_checkpoint
from paddle_lr.optim.traits import PADDLES

OURS = [{"name": name} for name in ("LARS", "Lion", "Muon", "ScheduleFreeAdamW")]
FUSED = [{"name": name, "fused": True} for name in ("AdamW", "Lamb", "Lion")]
PADDLE_NAMES = [cls.__name__ for cls in PADDLES if cls.__name__ != "LBFGS"]
MIXED = {"name": "Lion", "groups": {"all": {"params": "weight", "optimizer": "Momentum", "weight_decay": 0}}}
SECTIONS = [*({"name": name} for name in PADDLE_NAMES), *OURS, *FUSED, MIXED, {"name": "Signum"}]
each_section = pytest.mark.parametrize("section", SECTIONS, ids=lambda section: " ".join(map(str, section.values())))


class Signum(paddle.optimizer.Optimizer):
    """A user's, which knows nothing of master weights."""

    def _create_accumulators(self, block, parameters):
        for parameter in parameters:
            self._add_accumulator("momentum", parameter)

    def _append_optimize_op(self, block, param_and_grad):
        parameter, gradient = param_and_grad
        momentum = self._get_accumulator("momentum", parameter)
        momentum.set_value(0.9 * momentum + gradient)
        parameter.set_value(parameter - self._create_param_lr(param_and_grad) * momentum.sign())


@pytest.fixture(autouse=True)
def registered(clean_registries):
    paddle_lr.register_optimizer(Signum)


def ones(dtype="bfloat16"):
    model = nn.Linear(2, 2, nn.initializer.Constant(1.0), bias_attr=False)
    model.to(dtype=dtype)
    return model


def built(model, section, rate=1e-3, **keys):
    return from_config({"OPTIMIZER": {"learning_rate": rate, **section, **keys}}, model)[0]


def train(model, optimizer, steps=1):
    for _ in range(steps):
        model.weight.astype("float32").sum().backward()
        apply_update(optimizer)
    return value(model)


def value(model):
    return model.weight.astype("float32").mean().item()


def master(optimizer):
    (tensor,) = optimizer.state_dict()["master_weights"].values()
    return tensor.mean().item()


def threes(model):
    return paddle.full([2, 2], 3.0).astype(model.weight.dtype)


@each_section
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_updates_add_up_as_in_float32(section, dtype):
    wide, narrow = ones("float32"), ones("float32")
    optimizer = built(narrow, section)
    narrow.to(dtype=dtype)  # After the build, as amp.decorate does it.
    expected = train(wide, built(wide, section), 30)
    assert train(narrow, optimizer, 30) == pytest.approx(expected, abs=2**-8)
    is_rounded_at_start = section["name"] == "Rprop"  # Its first step size is in 16 bits.
    assert master(optimizer) == pytest.approx(expected, abs=1e-3 if is_rounded_at_start else 1e-6) and expected < 1


@each_section
def test_a_cast_in_the_middle_of_a_run_keeps_the_state(section):
    wide, cast = ones("float32"), ones("float32")
    optimizer, expected = built(cast, section), train(wide, built(wide, section), 15)
    for dtype in ("float32", "float16", "float32"):
        cast.weight.clear_gradient(False)
        cast.to(dtype=dtype)
        train(cast, optimizer, 5)
    assert value(cast) == pytest.approx(expected, abs=2**-10)


@pytest.mark.parametrize("section", [{"name": "SGD"}, {"name": "Lion", "fused": True}])
@pytest.mark.filterwarnings("ignore:Accumulating with")
def test_a_written_false_turns_them_off(section):
    optimizer = built(model := ones(), section, multi_precision=False)
    train(model, optimizer)
    assert "master_weights" not in optimizer.state_dict()
    assert not built(ones(), {"name": "RMSProp"}, multi_precision=False)._multi_precision


def test_an_optimizer_that_cannot_have_them_is_refused():
    with pytest.raises(paddle_lr.ConfigError, match=r"LBFGS keeps no master weights.*multi_precision: false"):
        built(ones(), {"name": "LBFGS"})


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "LARS", "Lion", "Muon", "ScheduleFreeAdamW"])
def test_our_classes_have_them(name):
    optimizer = getattr(paddle_lr, name)(1e-3, parameters=(model := ones()).parameters())
    train(model, optimizer)
    assert master(optimizer) < 1


def _in_place(model):
    with paddle.no_grad():
        paddle.assign(threes(model), model.weight)


WRITES = {
    "set_state_dict": lambda model: model.set_state_dict({"weight": threes(model)}),
    "set_value": lambda model: model.weight.set_value(threes(model).numpy()),
    "copy_": lambda model: model.weight.copy_(threes(model), False),
    "in place": _in_place,
}


@each_section
@pytest.mark.parametrize("write", WRITES)
def test_a_weight_that_is_set_is_taken_up(section, write):
    if write == "in place" and section["name"] == "ScheduleFreeAdamW":
        pytest.skip("its z follows only the calls that tell it the old value")
    optimizer = built(model := ones(), section)
    train(model, optimizer, 2)
    WRITES[write](model)
    assert train(model, optimizer, 3) == pytest.approx(3, abs=0.1)


@each_section
def test_weights_that_are_swapped_out_and_back_lose_nothing(section):
    masters = []
    for is_swapped in (False, True):
        optimizer = built(model := ones(), section, ema={})
        train(model, optimizer, 3)
        if is_swapped:  # As a suite evaluates its own average.
            kept = model.weight.clone()
            model.set_state_dict({"weight": threes(model)})
            model.set_state_dict({"weight": kept})
        train(model, optimizer)
        masters.append((master(optimizer), optimizer.state_dict()[f"{model.weight.name}_ema_0"].tolist()))
    assert masters[0] == masters[1]


AVERAGED = [{"name": "SGD", "ema": {}}, {"name": "AdamW", "fused": True, "ema": {}}, {"name": "ScheduleFreeAdamW"}]


@pytest.mark.parametrize("section", AVERAGED, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("way", ["set_state_dict", "load_checkpoint"])
def test_a_load_restarts_the_average(tmp_path, section, dtype, way):
    WRITES["set_value"](other := ones(dtype))
    save_checkpoint(tmp_path, model=other, optimizer=built(other, {"name": "SGD"}))
    optimizer = built(model := ones(dtype), section)
    train(model, optimizer, 20)
    WRITES[way](model) if way in WRITES else load_checkpoint(tmp_path, model=model, optimizer=None)
    with averaged_weights(optimizer):
        assert value(model) == 3
    train(model, optimizer, 5)
    with averaged_weights(optimizer):
        assert value(model) == pytest.approx(3, abs=0.02)


def test_a_load_restarts_a_separate_ema():
    ema = paddle_lr.EMA(model := ones("float32"))
    WRITES["set_state_dict"](model)
    with averaged_weights(ema):
        assert value(model) == 3


def test_looking_at_an_ema_while_other_weights_are_swapped_in_does_not_restart_it():
    ema = paddle_lr.EMA(model := ones("float32"), 0.5, warmup=False)
    WRITES["set_value"](model)
    ema.update()
    model.set_state_dict({"weight": paddle.zeros([2, 2])})
    assert not ema.state_dict()["averages"]["weight"].any()
    WRITES["set_state_dict"](model)
    with averaged_weights(ema):
        assert value(model) == 2


@pytest.mark.parametrize("section", AVERAGED, ids=str)
@pytest.mark.parametrize("way", ["set_state_dict", "load_checkpoint"])
def test_a_load_right_after_a_resume_restarts_the_average(tmp_path, section, way):
    with paddle.utils.unique_name.guard():
        saved = built(first := ones(), section)
        train(first, saved, 5)
    save_checkpoint(tmp_path, model=first, optimizer=saved)
    with paddle.utils.unique_name.guard():
        optimizer = built(model := ones(), section)
        model.set_state_dict(first.state_dict())
        if way == "set_state_dict":
            optimizer.set_state_dict(saved.state_dict())
        else:
            load_checkpoint(tmp_path, model=model, optimizer=optimizer)
        with averaged_weights(optimizer), averaged_weights(saved):
            assert value(model) == value(first)
        WRITES["set_state_dict"](model)
        train(model, optimizer, 5)
    with averaged_weights(optimizer):
        assert value(model) == pytest.approx(3, abs=0.02)


def test_a_clamp_does_not_restart_the_average():
    optimizer = built(model := ones("float32"), {"name": "SGD", "ema": {"decay": 0.5, "warmup": False}}, 1)
    train(model, optimizer)
    WRITES["set_value"](model)
    train(model, optimizer)
    with averaged_weights(optimizer):
        assert value(model) == (0.5 + 2) / 2


@pytest.mark.parametrize("section", AVERAGED, ids=str)
@pytest.mark.parametrize("first", ["model", "optimizer"])
def test_a_resume_keeps_the_average_in_either_order(tmp_path, section, first):
    def started():
        with paddle.utils.unique_name.guard():
            model = ones()
            return {"model": model, "optimizer": built(model, section, 0.01)}

    unbroken, resumed = started(), started()
    with paddle.utils.unique_name.guard():
        train(*unbroken.values(), 5)
    for name in sorted(resumed, key=lambda name: name != first):
        paddle.save(unbroken[name].state_dict(), str(tmp_path / name))
        resumed[name].set_state_dict(paddle.load(str(tmp_path / name)))
    found = []
    for model, optimizer in (unbroken.values(), resumed.values()):
        with paddle.utils.unique_name.guard():
            train(model, optimizer, 2)
        with averaged_weights(optimizer):
            found.append(value(model))
        found.append(master(optimizer))
    assert found[:2] == found[2:]


@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_a_state_without_masters_goes_on_with_them(name):
    """As it would be from a GPU: its keys do not name a master, and a velocity has 16 bits."""
    optimizer = built(model := ones("float32"), {"name": name})
    train(model, optimizer, 3)
    state = {key: it.astype("bfloat16") if "velocity" in key else it for key, it in optimizer.state_dict().items()}
    (narrow := copy.deepcopy(model)).to(dtype="bfloat16")
    narrow.weight.name, start = model.weight.name, value(model)
    (resumed := built(narrow, {"name": name})).set_state_dict(state)
    first = value(narrow)
    train(narrow, resumed)
    assert master(resumed) - first == pytest.approx(train(model, optimizer) - start, rel=0.01)


@pytest.mark.parametrize("section", [{"name": "AdamW"}, {"name": "Lion"}, MIXED])
@pytest.mark.parametrize("clip", ["ClipGradByGlobalNorm", "ClipGradByNorm", "ClipGradByValue"])
def test_a_clip_takes_16_bit_gradients(section, clip):
    optimizer = built(model := ones("float16"), section, 0.125, grad_clip={"name": clip, "value": 0.5})
    assert train(model, optimizer) < 0.99


@pytest.mark.parametrize("clip", ["ClipGradByGlobalNorm", "ClipGradByNorm"])
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_a_huge_gradient_is_clipped_in_a_loop_of_ones_own(clip, size):
    optimizer = built(model := ones("float32"), {"name": "SGD"}, 1, grad_clip={"name": clip, "value": 1})
    (model.weight * size).sum().backward()
    optimizer.step()
    assert value(model) == pytest.approx(0.5, abs=1e-4)


def test_the_hooks_keep_nothing_alive_and_a_copy_has_its_own():
    optimizer = built(model := ones(), {"name": "Lion"}, 0.125, ema={})
    train(model, optimizer)
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    WRITES["set_state_dict"](twin)
    assert (train(twin, twins_optimizer), train(model, optimizer)) == (2.875, 0.75)
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    WRITES["set_value"](model)
    assert reference() is None and value(model) == 3


def test_the_fused_step_sees_another_dtype_and_other_strides_at_the_same_address():
    optimizer = paddle_lr.Lion(0.25, parameters=(model := ones()).parameters(), fused=True)
    train(model, optimizer)
    address = model.weight.data_ptr()
    model.weight.get_tensor().set(np.full([2, 2], 3, "float16"), paddle.CPUPlace())
    assert model.weight.data_ptr() == address and train(model, optimizer) == 2.75
    with paddle.no_grad():
        model.weight.transpose_([1, 0])
    if not model.weight.is_contiguous():  # Paddle 2.6 copies.
        with pytest.raises(ValueError, match="strided view"):
            train(model, optimizer)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", [paddle.regularizer.L1Decay, paddle.regularizer.L2Decay])
@pytest.mark.parametrize(
    "keys", [{}, {"weight_decay": 0.01}, {"groups": {"all": {"params": "*", "weight_decay": 0.01}}}]
)
@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW", "RMSProp"])
def test_a_16_bit_weight_keeps_its_own_regularizer(name, keys, kind, dtype):
    def trained(dtype):
        model = ones(dtype)
        model.weight.regularizer = kind(-4.0)  # It turns the gradient round, which also Adam shows.
        return train(model, built(model, {"name": name}, 0.125, **keys), steps=2)

    assert trained(dtype) == pytest.approx(trained("float32"), rel=0.01)


@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam"])
@pytest.mark.parametrize("kind", ["L1Decay", "L2Decay"])
def test_a_16_bit_layer_that_is_first_used_later_gets_its_decay(name, kind):
    def trained(dtype):
        model = nn.LayerList([ones(dtype), ones(dtype)])
        optimizer = built(model, {"name": name}, 0.125, weight_decay={"name": kind, "value": 0.5})
        return [train(layer, optimizer) for layer in model]

    assert trained("bfloat16") == pytest.approx(trained("float32"), rel=0.01)


@pytest.mark.parametrize("name", ["Momentum", "AdamW", "RMSProp"])
def test_a_state_of_arrays_loads_with_its_masters(name, tmp_path):
    model = ones()
    optimizer = built(model, {"name": name})
    train(model, optimizer)
    paddle.save(optimizer.state_dict(), str(tmp_path / "state"))
    copied = copy.deepcopy(model.weight.detach())
    train(model, optimizer)
    resumed = built(model, {"name": name})
    expected = master(optimizer)
    model.weight.set_value(copied)
    resumed.set_state_dict(paddle.load(str(tmp_path / "state"), return_numpy=True))
    train(model, resumed)
    assert master(resumed) == expected
