import numpy as np
import paddle
import pytest

from paddle_lr import FitCallback, apply_update, build_lr, build_optimizer, from_config

from ..devices import enabled_scaler

HALVING = {"name": "ExponentialDecay", "iter_step": True, "learning_rate": 0.5, "gamma": 0.5}
PLATEAU = {"name": "ReduceOnPlateau", "learning_rate": 1e-9, "patience": 0, "factor": 0.5, "epsilon": 0}


@pytest.mark.parametrize("name", ["SGD", "LARS"])
def test_the_rate_holds_when_the_scaler_skips(name):
    model = paddle.nn.Linear(1, 1)
    section = {"name": name, "learning_rate": 0, "groups": {"bias": {"params": "bias", "learning_rate": HALVING}}}
    optimizer, scheduler = from_config({"OPTIMIZER": section | ({"momentum": 0} if name == "LARS" else {})}, model, 1)
    scaler, applied = enabled_scaler(init_loss_scaling=4), []
    for gradient in (1, np.inf, 1):
        scaler.scale(model.bias.sum() * gradient).backward()
        applied.append(apply_update(optimizer, scaler))
    assert (applied, scheduler.last_epoch, model.bias.item()) == ([True, False, True], 2, -0.75)


@pytest.mark.parametrize("scaler", [None, paddle.amp.GradScaler(enable=False)])
@pytest.mark.parametrize("iter_step", [True, False])
def test_a_plain_update_steps_a_scheduler_that_counts_updates(scaler, iter_step):
    model, scheduler = paddle.nn.Linear(1, 1), build_lr(HALVING | {"iter_step": iter_step}, 5)
    model.bias.sum().backward()
    assert apply_update(build_optimizer({"name": "SGD"}, scheduler, model), scaler)
    assert (scheduler.last_epoch, model.bias.item(), model.bias.grad.item()) == (int(iter_step), -0.5, 0)


def loader(targets, batch_size=1):
    columns = [paddle.zeros([len(targets), 1]), paddle.to_tensor(targets, "float32").reshape([-1, 1])]
    return paddle.io.DataLoader(paddle.io.TensorDataset(columns), batch_size=batch_size)


def prepared(rate, num_iters, name="SGD", by_epoch=False):
    with paddle.utils.unique_name.guard():
        network = paddle.nn.Linear(1, 1)
    section = {"name": name, "learning_rate": rate, "groups": {"weight": {"params": "weight", "frozen": True}}}
    if by_epoch:
        optimizer = build_optimizer({"name": name}, scheduler := build_lr(rate, num_iters), network)
    else:
        optimizer, scheduler = from_config({"OPTIMIZER": section}, network, num_iters)
    model = paddle.Model(network)
    model.prepare(optimizer, paddle.nn.L1Loss())
    return model, scheduler


def fit(model, *data, **options):
    model.fit(*data, **{"callbacks": [FitCallback()], "verbose": 0, **options})


def test_fit_steps_once_an_update_under_accumulation():
    model, scheduler = prepared(HALVING, 3)
    fit(model, loader([99] * 9), accumulate_grad_batches=4)
    assert (scheduler.last_epoch, model.network.bias.item()) == (3, 4 * 0.5 + 4 * 0.25 + 0.125)


def test_fit_warns_of_a_schedule_built_for_batches():
    with pytest.warns(UserWarning, match="num_iters=8, but an epoch has 2 updates"):
        fit(prepared(HALVING, 8)[0], loader([99] * 8), accumulate_grad_batches=4)


def test_fit_steps_an_epoch_clock_once_an_epoch():
    model, scheduler = prepared(HALVING | {"iter_step": False}, 3, by_epoch=True)
    fit(model, loader([99] * 3), epochs=2)
    assert (scheduler.last_epoch, model.network.bias.item()) == (2, 2.25)


def test_fit_feeds_the_plateau_the_mean_loss():
    model, scheduler = prepared(PLATEAU, 1)
    fit(model, loader([1]), loader([1, 1, 7], batch_size=2), epochs=3)
    model.evaluate(loader([9]), callbacks=[FitCallback()], verbose=0)
    assert scheduler() == 0.25e-9
    assert scheduler.state_dict()["plateaus"][0]["best"] == pytest.approx(3)


def test_the_files_of_an_epoch_have_its_metric(tmp_path):
    fit(prepared(PLATEAU, 1)[0], loader([1]), loader([7]), epochs=2, save_dir=str(tmp_path))
    states = [paddle.load(str(tmp_path / f"{epoch}.pdopt"))["LR_Scheduler"]["plateaus"][0] for epoch in (0, 1)]
    assert [state["reductions"] for state in states] == [0, 1] and states[0]["best"] == pytest.approx(7)


def test_fit_says_when_the_plateau_gets_no_metric():
    with pytest.warns(UserWarning, match="eval_data"):
        fit(prepared(PLATEAU, 1)[0], loader([1]), epochs=2)
    with pytest.raises(ValueError, match="did you mean 'loss'"):
        fit(prepared(PLATEAU | {"mode": "min"}, 1)[0], loader([1]), loader([1]), callbacks=[FitCallback("los")])


def test_fit_resumes(tmp_path):
    (whole, _), (first, _), (second, scheduler) = (prepared(HALVING, 2, "Momentum") for _ in range(3))
    options = {"accumulate_grad_batches": 2}
    fit(whole, loader([99] * 4), epochs=2, **options)
    with paddle.utils.unique_name.guard():
        fit(first, loader([99] * 4), save_dir=str(tmp_path), **options)
    with paddle.utils.unique_name.guard():
        second.load(str(tmp_path / "final"))
        fit(second, loader([99] * 4), **options)
    assert (scheduler.last_epoch, second.network.bias.item()) == (4, whole.network.bias.item())


def test_paddles_callback_beside_ours_is_refused():
    model = paddle.Model(network := paddle.nn.Linear(1, 1))
    model.prepare(build_optimizer({"name": "SGD"}, build_lr(HALVING, 4), network), paddle.nn.MSELoss())
    with pytest.raises(ValueError, match="another callback"):
        model.fit(loader([1] * 4), verbose=0, callbacks=[paddle.callbacks.LRScheduler(), FitCallback()])


def test_a_plateau_that_minimizes_an_accuracy_warns():
    model = paddle.Model(network := paddle.nn.Linear(1, 1))
    model.prepare(
        build_optimizer({"name": "SGD"}, build_lr(PLATEAU | {"mode": "min"}, 4), network), paddle.nn.MSELoss()
    )
    with pytest.warns(UserWarning, match="mode: max"):
        model.fit(loader([1] * 4), verbose=0, callbacks=[FitCallback("acc")])


@pytest.mark.parametrize(
    ("monitor", "rate_after_a_rise"),
    [("acc", 1), ("acc_top5", 1), ("mIoU", 1), ("f1_score", 1), ("loss", 0.1), ("cer", 0.1), ("top1_error", 0.1)],
)
def test_an_unwritten_mode_follows_the_metric(monitor, rate_after_a_rise):
    model = paddle.Model(network := paddle.nn.Linear(1, 1))
    scheduler = build_lr({"name": "ReduceOnPlateau", "learning_rate": 1, "patience": 0}, 1)
    model.prepare(build_optimizer({"name": "SGD"}, scheduler, network), paddle.nn.MSELoss())
    model.fit(loader([1]), verbose=0, callbacks=[FitCallback(monitor)])
    for metric in (1, 2):
        scheduler.observe(metric)
    assert scheduler() == rate_after_a_rise


def test_a_metric_without_a_known_direction_needs_a_mode():
    with pytest.raises(ValueError, match="whether 'quality' should rise or fall"):
        fit(prepared(PLATEAU, 1)[0], loader([1]), callbacks=[FitCallback("quality")])
