"""`EMA`, a section's `ema`, and `averaged_weights`."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_lr
from paddle_lr import EMA, ConfigError, Run, apply_update, averaged_weights, from_config

from ..devices import DEVICES, enabled_scaler, on, skip_if_second
from .tensors import backward
from .test_in_sections import SAMPLES, network, weights

pytestmark = pytest.mark.usefixtures("device")

MIXED = {"name": "AdamW", "groups": {"own": {"params": "0.*", "optimizer": {"name": "Lion"}}}}
SECTIONS = [{"name": "SGD"}, {"name": "Adam", "use_multi_tensor": True}, {"name": "LARS"}, MIXED]
SECTIONS += [{"name": "AdamW", "fused": True}, {"name": "Momentum", "one_dim_param_no_weight_decay": True}]


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    with on(request.param):
        yield request.param


def built(model, section=SECTIONS[0], ema=None):
    if section.get("fused"):
        skip_if_second("fused kernels")
        pytest.importorskip("numba")
    return from_config(
        {"OPTIMIZER": {"learning_rate": 0.1, "ema": ema or {"decay": 0.6, "warmup": False}, **section}}, model
    )[0]


def train(model, optimizer, scaler=None, factor=1):
    loss = model(paddle.to_tensor(SAMPLES)).square().mean() * factor
    (scaler.scale(loss) if scaler else loss).backward()
    apply_update(optimizer, scaler)


def averaged(model, holder):
    with averaged_weights(holder):
        return weights(model)


@pytest.mark.parametrize(
    ("warmup", "reads"),
    [(False, [3.7, 2.51, 2.853, 3.6559, 4.59677]), (True, [1.9, 1.98182, 2.74545, 3.62364, 4.58709])],
)
@pytest.mark.parametrize("count", [1, 5])
def test_the_average_starts_at_the_weights(fused, warmup, reads, count):
    model = nn.LayerList(nn.Linear(1, 1, nn.initializer.Constant(10), bias_attr=False) for _ in range(count))
    ema = EMA(model, 0.3, warmup=warmup, fused=fused)
    for value, expected in enumerate(reads, 1):
        for tensor in model.parameters():
            tensor.set_value(np.full((1, 1), value, "float32"))
        ema.update()
        assert averaged(model, ema) == pytest.approx([expected] * count, abs=1e-5)


def test_it_is_kept_in_float32_and_does_not_drift(fused):
    model = nn.Linear(1, 1, nn.initializer.Constant(1), nn.initializer.Constant(1)).to(dtype="float16")
    ema = EMA(model, warmup=False, fused=fused)
    model.bias.set_value(np.float16([2]))
    for _ in range(100):
        ema.update()
    averages = ema.state_dict()["averages"]
    assert averages["weight"].item() == 1 and averages["bias"].item() == pytest.approx(2 - 0.9999**100, abs=1e-5)


def test_statistics_are_covered_and_frozen_parameters_are_not_copied_until_they_train():
    model = network()
    model[0].weight.stop_gradient = True
    ema = EMA(model)
    assert set(model.state_dict()) - set(ema.state_dict()["averages"]) == {"0.weight"}
    model[0].weight.stop_gradient = False
    ema.update()
    assert "0.weight" in ema.state_dict()["averages"]
    groups = {"still": {"params": ["0.*", "1.*"], "frozen": True, "freeze_statistics": True}}
    train(model, optimizer := built(model, {"name": "SGD", "groups": groups}))
    assert sum(key.endswith("_ema_0") for key in optimizer.state_dict()) == 4


def test_its_state_goes_through_a_checkpoint(tmp_path):
    runs = [
        (model, EMA(model, 0.5, warmup=True), built(model, {"name": "SGD", "ema": None}))
        for model in (network(), network())
    ]
    for index, (model, ema, optimizer) in enumerate(runs):
        if index:
            paddle_lr.load_checkpoint(tmp_path, model=model, optimizer=optimizer, state={"ema": ema})
        for step in range(index * 2, 4):
            train(model, optimizer)
            ema.update()
            if step == 1:
                paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=optimizer, state={"ema": ema})
    assert np.array_equal(*(averaged(model, ema) for model, ema, _ in runs))
    with pytest.raises(ValueError, match="another model"):
        EMA(nn.Linear(1, 1)).set_state_dict(ema.state_dict())


@pytest.mark.parametrize("section", SECTIONS)
def test_a_sections_average_follows_each_update_but_no_skipped_one(section):
    optimizer, scaler = built(model := network(), section), enabled_scaler(init_loss_scaling=8.0)
    for tensor in model.parameters():  # As a suite loads pretrained weights after the build.
        tensor.set_value(tensor + 0.5)
    model(paddle.to_tensor(SAMPLES))
    expected = None
    for factor in (1, np.inf, 1, 1):
        loss = model(paddle.to_tensor(SAMPLES)).square().mean() * factor
        expected = weights(model) if expected is None else expected
        scaler.scale(loss).backward()
        if apply_update(optimizer, scaler):
            expected = 0.6 * expected + 0.4 * weights(model)
        optimizer.clear_grad(set_to_zero=False)
    np.testing.assert_allclose(averaged(model, optimizer), expected, atol=1e-6)
    assert not np.allclose(expected, weights(model))


def test_it_follows_the_master_weights(fused):
    model = nn.Linear(1, 1, nn.initializer.Constant(1), bias_attr=False).to(dtype="float16")
    optimizer = built(model, {"name": "Lion", "learning_rate": 1e-5, "multi_precision": True, "fused": fused})
    backward([model.weight], [[[1]]])
    optimizer.step()
    assert optimizer.state_dict()[f"{model.weight.name}_ema_0"].item() == pytest.approx(1 - 4e-6, abs=1e-7)


def test_an_optimizer_with_a_step_of_its_own():
    model = nn.Linear(1, 1, nn.initializer.Constant(1), bias_attr=False)
    optimizer = built(model, {"name": "LBFGS", "learning_rate": 1})

    def closure():
        optimizer.clear_grad()
        (loss := model.weight.square().sum()).backward()
        return loss

    optimizer.step(closure)
    assert averaged(model, optimizer) == pytest.approx([0.6], abs=1e-5)


@pytest.mark.parametrize("section", [*SECTIONS, {"name": "ScheduleFreeAdamW", "ema": None}])
def test_inside_nothing_may_change_and_afterwards_all_is_as_it_was(section, tmp_path):
    optimizer = built(model := network(), section)
    for _ in range(2):
        train(model, optimizer)
    paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=optimizer)
    before, inside = weights(model), averaged(model, optimizer)
    for mistake in (
        optimizer.step,
        optimizer.state_dict,
        lambda: paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=optimizer),
        lambda: paddle_lr.load_checkpoint(tmp_path, model=model, optimizer=None),
    ):
        with pytest.raises(RuntimeError, match="inside averaged_weights"), averaged_weights(optimizer):
            assert np.array_equal(averaged(model, optimizer), inside)
            mistake()
        assert np.array_equal(weights(model), before) and not np.array_equal(inside, before)


def test_an_update_by_paddles_own_optimizer_inside_is_noticed():
    ema = EMA(model := network())
    before = weights(model)
    with pytest.raises(RuntimeError, match="changed inside"), averaged_weights(ema):
        train(model, paddle.optimizer.SGD(0.1, model.parameters()))
    assert np.array_equal(weights(model), before)
    with pytest.raises(RuntimeError, match="another optimizer or EMA"), averaged_weights(ema):
        averaged(model, EMA(model))


def test_an_optimizer_without_an_average_changes_nothing():
    model = network()
    assert np.array_equal(averaged(model, paddle.optimizer.SGD(0.1, model.parameters())), weights(model))
    with pytest.raises(TypeError, match="an optimizer or an EMA"):
        averaged(model, model)


@pytest.mark.parametrize("section", [{"name": "SGD", "ema": {"decay": 0.9}}, {"name": "ScheduleFreeAdamW"}])
@pytest.mark.parametrize("observes_inside", [True, False])
def test_a_runs_best_model_has_the_weights_that_were_scored(tmp_path, section, observes_inside):
    model, config = network(), {"epochs": 3, "OPTIMIZER": {"learning_rate": 0.1, **section}}
    run = Run(
        config, model, paddle_lr.create_dataloader(SAMPLES, "train", 8), output_dir=tmp_path, best="min", progress=False
    )
    scored = []
    for batch in run:
        run.backward(model(batch).square().mean())
        if run.epoch_ended:
            with run.evaluating():
                scored.append(weights(model))
                if observes_inside:
                    run.observe(abs(run.epoch - 1))
            if not observes_inside:
                run.observe(abs(run.epoch - 1))
            assert not np.array_equal(scored[-1], weights(model))
    paddle_lr.load_checkpoint(tmp_path / "best", model=model, optimizer=None)
    assert np.array_equal(weights(model), scored[1])


def test_an_ema_that_is_added_or_removed_at_a_resume_is_reported(tmp_path):
    for before, after, message in ((None, True, "starts anew"), (True, None, "is dropped")):
        models = network(), network()
        first, second = (built(model, {"name": "Adam", "ema": ema}) for ema, model in zip((before, after), models))
        train(models[0], first)
        paddle_lr.save_checkpoint(tmp_path, model=models[0], optimizer=first)
        with pytest.warns(UserWarning, match=message):
            paddle_lr.load_checkpoint(tmp_path, model=models[1], optimizer=second)
        assert np.array_equal(averaged(models[1], second), weights(models[0]))


@pytest.mark.parametrize("section", SECTIONS)
def test_paddles_model_class_resumes(tmp_path, section):
    def prepared():
        model = paddle.Model(network())
        model.prepare(optimizer := built(model.network, section), nn.MSELoss())
        return model, optimizer

    results = []
    for resumes in (False, True):
        with paddle.utils.unique_name.guard():
            model, optimizer = prepared()
            if resumes:
                model.load(str(tmp_path / "model"))
            else:
                model.train_batch([SAMPLES], [SAMPLES[:, :1]])
                model.save(str(tmp_path / "model"))
            model.train_batch([SAMPLES], [SAMPLES[:, :1]])
        results.append(averaged(model.network, optimizer))
    assert np.array_equal(*results)


@pytest.mark.usefixtures("clean_registries")
def test_the_key_means_the_average_even_if_a_constructor_takes_it():
    @paddle_lr.register_optimizer
    class Own(paddle.optimizer.SGD):
        def __init__(self, learning_rate, parameters, ema=0.0):
            super().__init__(learning_rate, parameters)
            self.ema = ema

    optimizer = built(model := network(), {"name": "Own"}, ema={})
    train(model, optimizer)
    assert optimizer.ema == 0 and not np.array_equal(averaged(model, optimizer), weights(model))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ema": 0.99}, "expected a mapping"),
        ({"ema": {"decay": 1}}, r"ema\.decay: must be below 1"),
        ({"ema": {"decai": 0.9}}, "did you mean 'decay'"),
        ({"groups": {"own": {"params": "*", "optimizer": {"name": "SGD", "ema": True}}}}, "directly in the section"),
    ],
)
def test_errors(keys, message):
    with pytest.raises(ConfigError, match=message):
        built(network(), {"name": "SGD", **keys})


@pytest.mark.parametrize("form", ["evaluating", "observes after", "observes inside"])
def test_best_has_the_weights_of_an_ema_of_ones_own(tmp_path, form):
    model, loader = network(), paddle_lr.create_dataloader(SAMPLES, "train", 16)
    ema, config = EMA(model, 0.5), {"epochs": 1, "OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}
    run = Run(config, model, loader, output_dir=tmp_path, best="min", state={"ema": ema}, progress=False)
    for batch in run:
        run.backward(model(batch).square().mean())
        ema.update()
        with run.evaluating() if form == "evaluating" else averaged_weights(ema):
            scored = weights(model)
            if form == "observes inside":
                run.observe(0)
        run.observe(0)
    assert not np.array_equal(scored, weights(model))
    paddle_lr.load_checkpoint(tmp_path / "best", model=model, optimizer=None)
    assert np.array_equal(scored, weights(model))


def test_a_state_with_an_average_loads_into_a_section_without():
    train(model := network(), optimizer := built(model, {"name": "Lion"}))
    plain, _ = from_config({"OPTIMIZER": {"name": "Lion", "learning_rate": 0.1}}, model)
    with pytest.warns(UserWarning, match="average of the weights, which is dropped"):
        plain.set_state_dict(optimizer.state_dict())
    assert set(plain.state_dict()) == {key for key in optimizer.state_dict() if "_ema" not in key}


def test_a_load_into_the_averaged_weights_of_schedule_free_is_an_error():
    train(model := network(), optimizer := built(model, {"name": "ScheduleFreeAdamW", "ema": None}))
    state = optimizer.state_dict()
    with pytest.raises(RuntimeError, match="cannot load"), averaged_weights(optimizer):
        optimizer.set_state_dict(state)
    with pytest.raises(RuntimeError, match="weights were changed"), averaged_weights(optimizer):
        model.set_state_dict(network().state_dict())
