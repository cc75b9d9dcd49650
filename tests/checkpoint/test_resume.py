import math
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import build_lr, create_dataloader, from_config, load_checkpoint, save_checkpoint

from ..devices import enabled_scaler, skip_if_second
from .runs import Net, Run, section

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = [*sorted(set(paddle.optimizer.__all__) - {"Optimizer", "LBFGS", "Rprop"}), "LARS", "Lion", "Muon"]
HALVING = {"learning_rate": 1.0, "gamma": 0.5}
PADDLES_HALVING = partial(paddle.optimizer.lr.ExponentialDecay, **HALVING)


def saved_after(steps, path, run=None):
    """The run, and the rest of its updates."""
    run = run or Run()
    list(islice(updates := run.updates(), steps))
    run.save(path)
    return run, updates


@pytest.mark.parametrize(("name", "steps"), [*((name, 5) for name in OPTIMIZERS), *(("Adam", n) for n in (0, 1, 7, 8))])
def test_a_model_built_in_another_order_goes_on_exactly(tmp_path, name, steps):
    if name == "RMSProp":
        skip_if_second("RMSProp")
    first, rest = saved_after(steps, tmp_path, Run(section(name)))
    list(rest)
    second = Run(section(name), Net(("rare", "second", "first")), seed=9)
    second.load(tmp_path)
    assert second.finish() == first.weights()


@pytest.mark.parametrize("options", [{"name": "Adam", "use_multi_tensor": True}, {"name": "LARS", "fused": True}])
def test_a_run_can_go_back_to_its_checkpoint(tmp_path, options):
    if "fused" in options:
        skip_if_second("fused kernels")
    run, rest = saved_after(4, tmp_path, Run({"learning_rate": 0.01, **options}))
    list(rest)
    weights = run.weights()
    run.load(tmp_path)
    assert run.finish() == weights


def test_state_that_was_not_used_since_the_load_is_saved_again(tmp_path):
    first, rest = saved_after(4, tmp_path)
    first.save(tmp_path / "again")  # Each save reseeds Paddle 2.6.
    list(rest)
    between, last = Run(), Run()
    between.load(tmp_path)
    between.save(tmp_path)
    last.load(tmp_path)
    assert last.finish() == first.weights()


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_a_save_after_the_loop_was_left(tmp_path, steps):
    first, second = Run(), Run()
    for batch in islice(first.loader, steps):
        first.update(batch)
    first.save(tmp_path)
    second.load(tmp_path)
    second.finish()
    (whole := Run()).finish()
    assert first.seen + second.seen == whole.seen


@pytest.mark.parametrize("steps", [0, 3])
def test_peeks_are_not_saved(tmp_path, steps):
    run = Run()
    next(iter(run.loader))
    list(islice(updates := run.updates(), steps))
    next(iter(run.loader))
    run.save(tmp_path)
    updates.close()
    run.load(tmp_path)
    assert run.loader.batch_sampler.consumed_samples == 3 * steps


@pytest.mark.parametrize(("looks", "steps"), [(1, 0), (3, 1), (3, 2), (1, 3)])
def test_a_peek_that_is_still_open_is_not_saved(tmp_path, looks, steps):
    run = Run()
    list(islice(held := iter(run.loader), looks))
    saved_after(steps, tmp_path, run)
    held.close()
    run.load(tmp_path)
    assert run.loader.batch_sampler.consumed_samples == 3 * steps


@pytest.mark.parametrize("build", [partial(build_lr, {"name": "ExponentialDecay", **HALVING}, 2), PADDLES_HALVING])
def test_a_save_on_the_last_batch_keeps_the_step_between_epochs(tmp_path, build):
    def rates(resumes):
        model, scheduler, loader = nn.Linear(1, 1), build(), create_dataloader(range(4), "train", 2)
        parts = {"model": model, "optimizer": paddle.optimizer.SGD(scheduler, model.parameters()), "loader": loader}
        if resumes:
            load_checkpoint(tmp_path, **parts)
        for epoch in range(loader.batch_sampler.epoch, 3):
            for _ in loader:
                yield scheduler()
                if epoch == 0:
                    save_checkpoint(tmp_path, **parts)
            scheduler.step()

    assert list(rates(False))[2:] == list(rates(True)) == [0.5, 0.5, 0.25, 0.25]


def test_a_loop_that_comes_back_to_a_finished_epoch_does_not_repeat_it(tmp_path):
    saved_after(8, tmp_path)
    (run := Run()).load(tmp_path)
    assert run.loader.batch_sampler.epoch == 1
    run.loader.batch_sampler.set_epoch(0)
    assert [len(list(run.loader)) for _ in range(2)] == [0, 8]


def test_a_loop_that_starts_at_another_epoch_warns(tmp_path):
    saved_after(10, tmp_path)
    (run := Run()).load(tmp_path)
    with pytest.warns(UserWarning, match="drops the restored position in epoch 1"):
        run.loader.batch_sampler.set_epoch(0)


@pytest.mark.parametrize("changes", [{"optimizer": section(rate=0.5)}, {"epochs": 6}])
def test_the_config_wins(tmp_path, changes):
    old, _ = saved_after(20, tmp_path)
    new = Run(**changes)
    with pytest.warns(UserWarning, match=f"'default' from {old.scheduler():.8g} to {new.scheduler.lr_at(20):.8g}, 'fi"):
        new.load(tmp_path)
    assert new.optimizer.get_lr() == new.scheduler.lr_at(20) > old.scheduler()


def test_the_config_wins_with_paddles_own_scheduler(tmp_path):
    model = nn.Linear(1, 1)
    schedulers = [paddle.optimizer.lr.CosineAnnealingDecay(1.0, length) for length in (4, 8)]
    old, new = (paddle.optimizer.SGD(scheduler, model.parameters()) for scheduler in schedulers)
    for _ in range(4):
        schedulers[0].step()
    save_checkpoint(tmp_path, model=model, optimizer=old)
    with pytest.warns(UserWarning, match=r"to 0\.5"):
        load_checkpoint(tmp_path, model=model, optimizer=new)
    assert new.get_lr() == pytest.approx(0.5)


def test_the_config_wins_with_a_scheduler_of_ones_own(tmp_path):
    class Halving(paddle.optimizer.lr.LRScheduler):
        def get_lr(self):
            return self.base_lr * 0.5**self.last_epoch

    model, schedulers = nn.Linear(1, 1), [Halving(1.0), Halving(8.0)]
    old, new = (paddle.optimizer.SGD(scheduler, model.parameters()) for scheduler in schedulers)
    schedulers[0].step()
    save_checkpoint(tmp_path, model=model, optimizer=old)
    with pytest.warns(UserWarning, match=r"from 0\.5 to 4"):
        load_checkpoint(tmp_path, model=model, optimizer=new)


def test_a_run_without_a_scheduler_goes_on_under_a_constant_one(tmp_path):
    old, new = nn.Linear(1, 1), nn.Linear(1, 1)
    extra = paddle.to_tensor(1.5).astype("bfloat16")
    save_checkpoint(tmp_path, model=old, optimizer=paddle.optimizer.SGD(0.1, old.parameters()), extra=extra)
    optimizer, _ = from_config({"OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}, new, 1)
    assert load_checkpoint(tmp_path, model=new, optimizer=optimizer) == 1.5
    assert new.weight.tolist() == old.weight.tolist()


def test_the_plateau_the_scaler_and_extra_are_carried(tmp_path):
    plateau = {"name": "ReduceOnPlateau", "learning_rate": 1, "patience": 0, "factor": 0.5}
    first, second = (Run({"name": "SGD", "learning_rate": plateau}) for _ in range(2))
    for metric in (1, 2):
        first.scheduler.observe(metric)
    first.save(tmp_path, scaler=enabled_scaler(init_loss_scaling=8), extra={"best": math.inf, "é": [np.float32(0.5)]})
    scaler = enabled_scaler(incr_ratio=3.0)
    assert second.load(tmp_path, scaler=scaler) == {"best": math.inf, "é": [0.5]}
    assert (second.scheduler(), scaler.scale(paddle.ones([1])).item(), scaler.get_incr_ratio()) == (0.5, 8, 3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_master_weights_are_carried(tmp_path, dtype):
    def build():
        model = nn.Layer()
        model.weight = paddle.base.framework.EagerParamBase.from_tensor(paddle.ones([2, 2]).astype(dtype))
        config = {"OPTIMIZER": {"name": "LARS", "learning_rate": 0.1, "multi_precision": True}}
        return {"model": model, "optimizer": from_config(config, model, 1)[0]}

    def step(parts):
        parts["model"].weight.astype("float32").sum().backward()
        parts["optimizer"].step()
        parts["optimizer"].clear_grad(set_to_zero=False)
        return next(iter(parts["optimizer"].state_dict()["master_weights"].values())).tolist()

    first, second = build(), build()
    step(first)
    save_checkpoint(tmp_path, **first)
    load_checkpoint(tmp_path, **second)
    assert step(second) == step(first)


def test_tied_weights_in_another_order(tmp_path):
    def build(*names):
        model = nn.LayerDict({name: nn.Linear(2, 2) for name in names})
        model[names[1]].weight = model[names[0]].weight
        return {"model": model, "optimizer": paddle.optimizer.Adam(0.1, parameters=model.parameters())}

    first, second = build("a", "b"), build("b", "a")
    first["model"]["a"].weight.sum().backward()
    first["optimizer"].step()
    first["optimizer"].clear_grad()
    save_checkpoint(tmp_path, **first)
    load_checkpoint(tmp_path, **second)
    assert second["model"]["b"].weight.tolist() == first["model"]["a"].weight.tolist()


def test_what_is_skipped_is_not_read(tmp_path):
    model, read = nn.Linear(1, 1), []
    parts = {"model": model, "optimizer": paddle.optimizer.SGD(0.1, model.parameters())}
    loader = create_dataloader(list(range(40)), "train", 2)
    seen = [sample for batch in islice(loader, 3) for sample in batch.tolist()]
    save_checkpoint(tmp_path, **parts, loader=loader)
    loader = create_dataloader(list(range(40)), "train", 5, trans_fn=lambda sample: read.append(sample) or sample)
    load_checkpoint(tmp_path, **parts, loader=loader)
    list(loader)
    assert sorted(seen + read) == list(range(40))


def test_version_1_opens():
    run = Run()
    assert run.load(Path(__file__).with_name("checkpoint_v1")) == {"note": "version 1"}
    assert (run.scheduler.last_epoch, run.loader.batch_sampler.consumed_samples) == (10, 6)
    assert run.net.rare.bias.tolist() == [0.21760790050029755, 0.20674851536750793, 0.2310446947813034]
    moment = run.optimizer.state_dict()[f"{run.net.rare.bias.name}_moment1_0"]
    assert (moment.tolist(), np.random.rand()) == (
        [-0.2308746725320816, -0.14071308076381683, -0.14590992033481598],
        0.8121687287754932,
    )
    assert next(iter(run.loader))[1].tolist() == [5, 16, 9]
