"""`compact: true`: state in bfloat16, no master for a bfloat16 weight, and stochastic rounding."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import paddle_lr
from paddle_lr import apply_update, from_config, load_checkpoint, save_checkpoint

from ..support import ROOT
from .rules import each_case
from .tensors import backward, parameter, read

pytest.importorskip("numba")
pytestmark = pytest.mark.filterwarnings("ignore:.*needs no decay")
COMPACT = {"fused": True, "compact": True}
SIZE = 20_000


def slots_of(optimizer, tensor):
    prefix = f"{tensor.name}_"
    return {key[len(prefix) : -2]: value for key, value in optimizer.state_dict().items() if key.startswith(prefix)}


def test_a_bfloat16_parameter_takes_6_bytes_under_adamw_in_place_of_14():
    def bytes_kept(**options):
        tensor = parameter(np.ones(1000), "bfloat16")
        optimizer = paddle_lr.AdamW(parameters=[tensor], fused=True, **options)
        backward([tensor], [np.ones(1000)])
        optimizer.step()
        state = optimizer.state_dict()
        tensors = [tensor, *state.pop("master_weights", {}).values(), *state.values()]
        return sum(each.element_size() for each in tensors if each.shape == [1000])

    assert (bytes_kept(compact=True), bytes_kept()) == (6, 14)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_copies_of_the_weight_stay_wide(dtype):
    model = nn.ParameterList([parameter([1, 2], dtype)])
    section = {"name": "ScheduleFreeAdamW", "learning_rate": 0.1, "ema": {}, **COMPACT}
    optimizer, _ = from_config({"OPTIMIZER": section}, model)
    backward(model, [[1, 1]])
    optimizer.step()
    slots, wide = slots_of(optimizer, model[0]), paddle.float64 if dtype == "float64" else paddle.float32
    assert [slots[name].dtype for name in ("moment2", "z", "ema")] == [paddle.bfloat16, wide, wide]
    assert ("master_weights" in optimizer.state_dict()) == (dtype == "float16")


@settings(max_examples=20)
@given(st.sampled_from([1.0, -1.5, 0.02, 300.0]), st.sampled_from([2**-6, -(2**-7), 2**-10]))
def test_updates_far_below_one_step_of_bfloat16_add_up_without_bias(weight, share_of_a_step):
    tensor = parameter(np.full(SIZE, weight), "bfloat16")
    start, updates = read(tensor)[0], 100
    step = 2.0 ** (np.floor(np.log2(abs(start))) - 7)
    optimizer = paddle_lr.SGD(step, [tensor], **COMPACT)
    backward([tensor], [np.full(SIZE, -share_of_a_step)])
    for _ in range(updates):
        optimizer.step()
    moved = (read(tensor) - start) / step
    variance = updates * abs(share_of_a_step)  # Each update is a rare jump by one step.
    assert moved.mean() == pytest.approx(updates * share_of_a_step, abs=4 * np.sqrt(variance / SIZE))
    assert moved.var() < 1.1 * variance  # Bits that repeat from update to update would give far more.


def test_a_second_moment_decays_at_beta2_0_999():
    tensor = parameter(np.ones(SIZE), "bfloat16")
    optimizer = paddle_lr.AdamW(0.0, beta2=0.999, parameters=[tensor], **COMPACT)
    for gradient, updates in ((1.0, 1), (0.0, 1000)):
        backward([tensor], [np.full(SIZE, gradient)])
        for _ in range(updates):
            optimizer.step()
    assert read(slots_of(optimizer, tensor)["moment2"]).mean() == pytest.approx(0.001 * 0.999**1000, rel=0.005)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "Lamb", "Lion"])
def test_gradients_of_a_millionth_train(name):
    moves = []
    for dtype, options in (("float32", {}), ("bfloat16", COMPACT)):
        tensor = parameter(np.ones(SIZE), dtype)
        optimizer = getattr(paddle_lr, name)(1e-3, parameters=[tensor], weight_decay=0.0, **options)
        backward([tensor], [np.full(SIZE, 1e-6)])
        for _ in range(100):
            optimizer.step()
        moves.append(1 - read(tensor).mean())
    assert moves[0] > 0.04 and moves[1] == pytest.approx(moves[0], rel=0.01)


@each_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_rule_follows_its_oracle_on_average(case, dtype):
    random = np.random.default_rng(0)
    tensor = parameter(random.normal(size=(100, 120)) / 8, dtype)
    optimizer, expected, state = case.built(0.01, [tensor], True, compact=True), read(tensor), {}
    start = expected
    for _ in range(8):
        backward([tensor], [random.normal(size=tensor.shape) + 0.5])
        expected = case.step(expected, read(tensor.grad), state, 0.01, **case.arguments)
        optimizer.step()
    move, error = (expected - start).ravel(), (read(tensor) - expected).ravel()
    assert abs(error @ move) < 0.02 * move @ move
    assert np.sqrt(np.mean(error**2)) < (2e-3 if dtype == "bfloat16" or case.name == "Lion" else 5e-4)


def started(section, dtype="bfloat16", decoy=False):
    """With a `decoy`, Paddle generates other names."""
    random = np.random.default_rng(0)
    with paddle.utils.unique_name.guard("decoy" if decoy else None):
        model = nn.ParameterList([parameter(random.normal(size=shape), dtype) for shape in ((8, 8), (8,), (8, 8))])
    return model, from_config({"OPTIMIZER": {"learning_rate": 0.01, **section}}, model)[0]


def train(model, optimizer, steps):
    for step in steps:
        backward(model, [np.random.default_rng(step).normal(size=tensor.shape) for tensor in model])
        apply_update(optimizer)
    return np.concatenate([read(tensor).ravel() for tensor in model])


@each_case
@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_resume_is_exact_also_if_it_saves_again_at_once(case, through, tmp_path):
    section = case.section(True, compact=True, ema={})
    first, second, third = (started(section, decoy=through == "checkpoint" and bool(index)) for index in range(3))
    train(*first, range(3))
    for source, target in ((first, second), (second, third)):
        if through == "checkpoint":
            save_checkpoint(tmp_path, model=source[0], optimizer=source[1])
            load_checkpoint(tmp_path, model=target[0], optimizer=target[1])
        else:
            target[0].set_state_dict(source[0].state_dict())
            target[1].set_state_dict(source[1].state_dict())
    assert np.array_equal(train(*third, range(3, 6)), train(*first, range(3, 6)))


def test_parameters_with_equal_values_get_other_bits():
    tensors = [parameter(np.ones(100), "bfloat16") for _ in range(2)]
    backward(tensors, np.ones((2, 100)))
    paddle_lr.SGD(2**-9, tensors, **COMPACT).step()
    assert not np.array_equal(*map(read, tensors))


@pytest.mark.parametrize("name", ["SGD", "Momentum", "AdamW", "Muon"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("other", [{}, {"fused": True}])
@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_a_state_loads_with_and_without_the_key(name, dtype, other, through, tmp_path):
    for saving, loading in ((COMPACT, other), (other, COMPACT)):
        first, second = (started({"name": name, **keys}, dtype) for keys in (saving, loading))
        with paddle.utils.unique_name.guard():
            train(*first, range(3))
        if through == "checkpoint":
            save_checkpoint(tmp_path, model=first[0], optimizer=first[1])
            load_checkpoint(tmp_path, model=second[0], optimizer=second[1])
        else:
            second[0].set_state_dict(first[0].state_dict())
            second[1].set_state_dict(first[1].state_dict())
        tolerance = {"float32": 5e-4, "float16": 2e-3, "bfloat16": 5e-2}[dtype]
        np.testing.assert_allclose(train(*second, range(3, 5)), train(*first, range(3, 5)), atol=tolerance)
        dtypes = {value.dtype for value in slots_of(second[1], second[0][0]).values() if value.shape == [8, 8]}
        assert dtypes <= {paddle.bfloat16 if loading is COMPACT else paddle.float32}


def test_a_run_continues_when_the_key_comes_or_goes(tmp_path):
    loader = paddle_lr.create_dataloader(np.ones((2, 2), "float32"))
    for epochs, keys in enumerate([{}, COMPACT, {}], 1):
        model, section = nn.Linear(2, 2), {"name": "AdamW", "learning_rate": 0.1, **keys}
        run = paddle_lr.Run({"epochs": epochs, "OPTIMIZER": section}, model, loader, output_dir=tmp_path)
        assert run.step == 2 * (epochs - 1)
        for batch in run:
            run.backward(model(batch).sum())


def test_version_1_of_a_compact_state_continues_with_the_same_bits():
    stored = json.loads(Path(__file__).with_name("compact_state_v1.json").read_text())
    tensor = parameter(stored["weight"], "bfloat16")
    tensor.name = "w"
    optimizer = paddle_lr.Momentum(2**-10, 0.75, [tensor], **COMPACT)
    optimizer.set_state_dict({key: np.array(*value) for key, value in stored["state"].items()})
    backward([tensor], [np.arange(16) + 1])
    optimizer.step()
    assert read(tensor).tolist() == stored["next weight"]


def with_bfloat16_weights(model):
    """The CPU has few ops for bfloat16, so each layer computes with a float32 copy of its parameters."""
    for layer in model.sublayers():
        names = [name for name, _ in layer.named_parameters(include_sublayers=False)]
        for name in names:
            narrow = parameter(getattr(layer, name).numpy(), "bfloat16")
            delattr(layer, name)
            layer.add_parameter(f"narrow_{name}", narrow)

        def widen(layer, _, names=names):
            for name in names:
                vars(layer)[name] = getattr(layer, f"narrow_{name}").astype("float32")

        layer.register_forward_pre_hook(widen)
    return model


@pytest.mark.slow
@pytest.mark.once
def test_the_language_model_ends_within_the_spread_of_its_seeds(monkeypatch, tmp_path_factory):
    folder = ROOT / "examples/language_model"
    monkeypatch.syspath_prepend(folder)
    import train_model

    def final_losses(**keys):
        config = paddle_lr.load_config(folder / "adamw.yaml")
        config["OPTIMIZER"] |= keys
        outputs = [tmp_path_factory.mktemp("run") for _ in range(3)]
        for seed, output in enumerate(outputs):
            train_model.train(config, seed, output_dir=output, progress=False)
        return [json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["eval/loss"] for output in outputs]

    monkeypatch.setattr(paddle_lr.Run, "every", lambda run, _: run.step == 300)
    wide, build = final_losses(fused=True), train_model.LanguageModel
    monkeypatch.setattr(train_model, "LanguageModel", lambda: with_bfloat16_weights(build()))
    compact = final_losses(**COMPACT)
    print(f"float32: {wide}; compact: {compact}")
    assert min(wide) <= np.mean(compact) <= max(wide)
