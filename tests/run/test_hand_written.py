"""The checks of a loop without `Run`."""

import itertools
import warnings
from contextlib import contextmanager

import numpy as np
import paddle
import pytest

from paddle_lr import (
    apply_update,
    build_lr,
    build_optimizer,
    create_dataloader,
    find_lr,
    from_config,
    load_checkpoint,
    save_checkpoint,
)

from ..devices import enabled_scaler
from .small import CursorStream, config, linear, loss_of, rows, values_of

pytestmark = pytest.mark.usefixtures("device")

HALVING = {"name": "StepDecay", "learning_rate": 0.1, "step_size": 1, "gamma": 0.5}


def built(**section):
    model = linear()
    return model, *from_config(config({"max_steps": 60}, **section), model)


def update(model, optimizer, gradient=1.0):
    (model.bias.sum() * gradient).backward()
    optimizer.step()
    optimizer.clear_grad()


@contextmanager
def warns_once(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1


@pytest.mark.parametrize("section", [{}, {"name": "LARS"}, {"groups": {"own": {"params": "bias", "optimizer": "SGD"}}}])
@pytest.mark.parametrize(("steps", "figures"), [(0, "0 steps in 6 updates"), (2, "12 steps in 6 updates")])
def test_steps_and_updates_that_drift_apart(section, steps, figures):
    model, optimizer, scheduler = built(**section)
    with warns_once(figures):
        for _ in range(25):
            update(model, optimizer)
            for _ in range(steps):
                scheduler.step()


@pytest.mark.parametrize(("steps", "figures"), [(0, "0 steps in 21 updates"), (1, "11 steps in 11 updates")])
def test_a_scheduler_that_counts_epochs_and_is_not_stepped_so(steps, figures):
    optimizer = build_optimizer({"name": "SGD"}, scheduler := build_lr(HALVING, 5), model := linear())
    with warns_once(f"{figures}, but it counts epochs of 5"):
        for _ in range(30):
            update(model, optimizer)
            for _ in range(steps):
                scheduler.step()


def test_training_well_past_the_end():
    model, optimizer, _ = built()
    with warns_once("update 72, but the schedule was built for 60"):
        for _ in range(90):
            model.bias.sum().backward()
            apply_update(optimizer)


@pytest.mark.parametrize("kind", [list, CursorStream])
@pytest.mark.parametrize("rate", [{}, {"learning_rate": 0.1}])
def test_updates_that_outrun_the_batches(kind, rate, tmp_path):
    model, optimizer, _ = built(**rate)
    parts = {"model": model, "optimizer": optimizer, "loader": create_dataloader(kind(rows()), batch_size=2)}
    save_checkpoint(tmp_path, **parts)
    load_checkpoint(tmp_path, **parts)
    with warns_once(r"\d+ updates, but the loader has handed out only 6 new batches"):
        for batch in itertools.islice(itertools.cycle(parts["loader"]), 30):
            loss_of(model, batch).backward()
            apply_update(optimizer)


def test_correct_loops_are_quiet():
    loader, model = create_dataloader(rows(24), batch_size=2), linear()
    optimizer = build_optimizer({"name": "SGD"}, scheduler := build_lr(HALVING, 6, epochs=20), model)
    for _ in range(20):  # A scheduler that counts epochs, accumulation, and an epoch that is read at once.
        for _ in list(loader)[::2]:
            update(model, optimizer)
        scheduler.step()
    for rate in (0.1, {"name": "ReduceOnPlateau", "learning_rate": 0.1}):  # They need no step.
        model, optimizer, _ = built(learning_rate=rate)
        next(iter(loader))
        for _ in range(90):
            update(model, optimizer)
    model, optimizer, scheduler = built()
    for step in range(55):  # Jumps, as after a resume or a rollback.
        update(model, optimizer)
        scheduler.step(30 - step) if step in (3, 25) else scheduler.step()
    assert optimizer.get_lr() > 0


@pytest.mark.parametrize("steps_after_a_skip", [False, True])
def test_skipped_updates_are_quiet(steps_after_a_skip):
    (model, optimizer, scheduler), scaler = built(), enabled_scaler(use_dynamic_loss_scaling=False)
    for gradient in [np.inf] * 20 + [1] * 30:
        scaler.scale(model.bias.sum() * gradient).backward()
        if not apply_update(optimizer, scaler) and steps_after_a_skip:
            scheduler.step()
    assert scheduler.last_epoch == 30 + 20 * steps_after_a_skip


@pytest.mark.parametrize("turns", ["ab.", "a.b.", "aaaab."])
def test_two_optimizers_on_one_scheduler_are_quiet(turns):
    first, optimizer, scheduler = built()
    parts = {"a": (first, optimizer), "b": (second := linear(), build_optimizer({"name": "SGD"}, scheduler, second))}
    for turn in turns * 30:
        scheduler.step() if turn == "." else update(*parts[turn])
    assert second.bias.item() < 0


@pytest.mark.parametrize(
    "wrap", [lambda optimizer: optimizer, lambda optimizer: paddle.incubate.LookAhead(optimizer, k=50)]
)
@pytest.mark.parametrize("section", [{"name": "LARS"}, {"groups": {"own": {"params": "weight", "optimizer": "LARS"}}}])
def test_apply_update_steps_a_wrapped_scheduler_and_leaves_an_idle_layer_under_lars(wrap, section):
    model, optimizer, scheduler = built(learning_rate=1, weight_decay=0.5, **section)
    model.weight.sum().backward()
    apply_update(optimizer := wrap(optimizer))
    before = model.weight.tolist()
    for _ in range(3):
        model.bias.sum().backward()
        apply_update(optimizer)
    assert (scheduler.last_epoch, model.weight.tolist()) == (4, before)


@pytest.mark.parametrize("kind", [list, CursorStream])
def test_enumerate_goes_on_after_a_resume(tmp_path, kind):
    def train(resumes):
        (model, optimizer, _), loader = built(), create_dataloader(kind(rows(14)), batch_size=2, seed=0)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if resumes:
            load_checkpoint(tmp_path, **parts)
        for epoch in range(loader.batch_sampler.epoch, 2):
            for index, batch in enumerate(loader, loader.batch_index):
                loss_of(model, batch).backward()
                if index % 3 == 2 or index == 6:
                    apply_update(optimizer)
                    if (epoch, index) == (0, 2):
                        save_checkpoint(tmp_path, **parts)
        return values_of(model)

    assert train(False) == train(True)


@pytest.mark.parametrize("kind", [list, CursorStream])
def test_find_lr_accumulates_and_warns_of_no_loop(kind):
    def losses(batch_size, accumulate):
        model, optimizer, _ = built()
        loader = create_dataloader(kind(rows(12)), batch_size=batch_size, seed=0)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the loss")
            return find_lr(
                model,
                optimizer,
                loader,
                loss_of,
                start_lr=1e-3,
                end_lr=0.1,
                steps=20,
                accumulate=accumulate,
                progress=False,
            ).losses

    assert losses(2, 3) == pytest.approx(losses(6, 1), rel=1e-4)
