"""`Run` on one rank, judged by the weights."""

import os
import signal
import sys
import warnings

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import ConfigError, Run, create_dataloader, describe

from ..devices import enabled_scaler
from .small import (
    CursorStream,
    Stream,
    config,
    finished,
    linear,
    loss_of,
    names_in,
    on_whole_windows,
    rows,
    started,
    token_loss,
    token_rows,
    values_of,
)

pytestmark = pytest.mark.usefixtures("device")

CLIP = {"name": "ClipGradByGlobalNorm", "value": 0.5}


@pytest.mark.parametrize(
    "section",
    [
        {},
        {"name": "LARS", "eta": 0.5},
        {"grad_clip": CLIP},
        {"grad_clip": CLIP | {"per_group": True}, "groups": {"own": {"params": "bias"}}},
    ],
)
@pytest.mark.parametrize(("batch_size", "accumulate"), [(2, 4), (1, 8), (8, 1), (4, 2)])
def test_accumulation_equals_one_large_batch(section, batch_size, accumulate):
    ending = finished(*started(config(**section), batch_size=batch_size, accumulate=accumulate))
    assert ending == pytest.approx(on_whole_windows(config(**section), rows(), 8, 2), rel=1e-5)


@pytest.mark.parametrize("has_scaler", [False, True])
def test_token_counts_weigh_the_batches_and_an_empty_one_adds_nothing(has_scaler):
    scaler = enabled_scaler(init_loss_scaling=8) if has_scaler else None
    run, model = started(data=token_rows(), batch_size=1, accumulate=5, scaler=scaler)
    for batch in run:
        run.backward(*token_loss(model, batch))
    assert values_of(model) == pytest.approx(on_whole_windows(config(), token_rows(), 5, 3), rel=1e-5)


def test_a_count_far_above_the_first_one():
    run, model = started(config({"max_steps": 1}, learning_rate=1), accumulate=2)
    for (count, gradient), _ in zip([(1, 1000), (999, 0)], run):
        run.backward(model.bias.sum() * gradient, count)
    assert (model.bias.item(), run.grad_norm) == pytest.approx((-1, 1))


def test_a_window_without_a_count_is_no_update():
    run, model = started(config({"epochs": 1}))
    with pytest.warns(UserWarning, match="epoch 0 made no update, because every count was 0"):
        for _ in run:
            run.backward(float("nan"), count=0)
    assert (run.step, values_of(model)) == (0, values_of(linear()))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        ({"epochs": 2}, "0.. 0.. 0.. 0u. 0.. 0ue 1.. 1.. 1.. 1u. 1.. 1ue"),
        ({"epochs": 1.5}, "0.. 0.. 0.. 0u. 0.. 0ue 1.. 1.. 1.. 1ue"),
        ({"max_steps": 3}, "0.. 0.. 0.. 0u. 0.. 0ue 1.. 1.. 1.. 1ue"),
    ],
)
@pytest.mark.parametrize("kind", [list, Stream])
def test_what_the_loop_can_see(length, expected, kind):
    if kind is Stream and length.get("epochs") == 1.5:
        with pytest.raises(ConfigError, match="must be whole"):
            started(config(length, learning_rate=0.1), data=Stream(rows()))
        return
    run, model = started(config(length, learning_rate=0.1), data=kind(rows()), accumulate=4)
    seen = []
    for batch in run:
        run.backward(loss_of(model, batch))
        seen.append(f"{run.epoch}{'.u'[run.updated]}{'.e'[run.epoch_ended]}")
    assert (" ".join(seen), run.step, run.scheduler.last_epoch) == (expected, *[expected.count("u")] * 2)


def test_it_derives_the_epochs_length_and_the_batch_size_and_prints_the_table(capsys):
    run, _ = started(config(learning_rate=0.5, scale_lr={"reference_batch_size": 4}), accumulate=4)
    assert (run.scheduler.num_iters, run.scheduler()) == (2, 1)
    assert capsys.readouterr().out == f"{describe(run.optimizer)}\n"


def test_a_gradient_that_is_not_finite_is_skipped_and_the_run_ends_with_its_data():
    run, model = started(config({"epochs": 1}, name="SGD", learning_rate=1))
    with pytest.warns(UserWarning, match="after update 2, the gradient of bias has NaN") as caught:
        for gradient, _ in zip([1, 1, np.nan, 1, 1, 1, 1], run):
            run.backward(model.bias.sum() * gradient)
            assert run.updated == (gradient == 1)
    assert (len(caught), run.step, run.scheduler.last_epoch, model.bias.item()) == (1, 5, 5, -5)


def test_ten_skips_in_a_row_are_an_error():
    warnings.filterwarnings("ignore", "after update")
    run, model = started(config({"max_steps": 50}))
    gradients = iter([np.inf] * 9 + [1] + [np.inf] * 11)
    with pytest.raises(FloatingPointError, match="10 times in a row"):
        for _ in run:
            run.backward(model.bias.sum() * next(gradients))
    assert len(list(gradients)) == 1


def test_an_idle_layer_keeps_its_size_under_lars_and_a_sparse_one_trains():
    model = nn.LayerDict({"table": nn.Embedding(3, 2, sparse=True), "idle": linear()})
    groups = {"table": {"types": "Embedding", "optimizer": "SGD", "weight_decay": 0}}
    section = config({"epochs": 1}, name="LARS", learning_rate=1, momentum=0, weight_decay=0.5, groups=groups)
    run, _ = started(section, model, accumulate=4)
    before = model["table"].weight.numpy()
    for _ in run:
        run.backward(
            model["table"](paddle.to_tensor([1, 1])).sum() + (model["idle"].weight.sum() if not run.step else 0)
        )
        if run.updated and run.step == 1:
            idle = values_of(model["idle"])
    assert values_of(model["idle"]) == idle != values_of(linear())
    assert (before - model["table"].weight.numpy())[:, 0].tolist() == pytest.approx([0, 4, 0], abs=1e-5)
    assert run.grad_norm == pytest.approx(8**0.5)


def test_evaluating_gives_each_sublayer_its_own_mode_back():
    run, model = started(model=nn.Sequential(linear(), nn.Dropout(0.5), nn.Dropout(0.5)))
    model[1].eval()
    with pytest.raises(KeyError), run.evaluating():
        assert model(paddle.ones([64, 2])).tolist() == [[1]] * 64 and model(paddle.ones([1, 2])).stop_gradient
        raise KeyError
    assert [layer.training for layer in (model, *model)] == [True, True, False, True]
    assert not model(paddle.ones([1, 2])).stop_gradient


def test_observe_feeds_the_plateau():
    run, model = started(
        config(name="SGD", learning_rate={"name": "ReduceOnPlateau", "learning_rate": 1, "patience": 0})
    )
    for _ in run:
        run.backward(model.bias.sum())
        if run.updated and run.epoch == 0 and run.step >= 5:
            assert run.observe(paddle.to_tensor([run.step])) == run.step
    assert model.bias.item() == pytest.approx(-6.6)
    with pytest.warns(UserWarning, match="got no metric"):
        finished(*started(config(learning_rate={"name": "ReduceOnPlateau", "learning_rate": 0.1})))


def test_mistakes_in_the_body():
    run, model = started()
    with pytest.raises(RuntimeError, match="needs a new batch"):
        run.backward(model.bias.sum())
    with pytest.raises(RuntimeError, match=r"each batch needs one run.backward"):
        list(run)
    with pytest.raises(RuntimeError, match="needs a new batch"):
        for batch in run:
            for _ in range(2):
                run.backward(loss_of(model, batch))
    for loss, count, message in [(model.weight * 1, None, "one number"), (model.bias.sum(), -1, "not negative")]:
        with pytest.raises(ValueError, match=message):
            for _ in run:
                run.backward(loss, count)
    model.eval()
    with pytest.warns(UserWarning, match="evaluation mode"):
        finished(run, model)
    model.train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"whole": {"OPTIMIZER": {"name": "SGD", "learning_rate": 1}}}, "length of the run"),
        ({"whole": config(name="LBFGS", learning_rate=1)}, "LBFGS"),
        ({"accumulate": 0}, "accumulate"),
        ({"best": "min"}, "need an output_dir"),
        ({"output_dir": "out", "best": "lowest"}, "best"),
        ({"output_dir": "out", "keep": 0}, "keep"),
        ({"output_dir": "out", "save_every": "5 stpes"}, "did you mean 'steps'"),
        ({"output_dir": "out", "save_every": "0 steps"}, "greater than 0"),
        ({"output_dir": "out", "state": {"a": 1}}, "state.a must have state_dict"),
        ({"output_dir": "out", "data": Stream(rows()), "whole": config({"max_steps": 5})}, "needs save_every"),
        ({"data": Stream(rows())}, "a stream does not have"),
        ({"writer": "log"}, "add_scalar"),
    ],
)
def test_mistakes_in_the_arguments(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        started(**options)
    assert not names_in(tmp_path)


def test_the_loader_must_be_ours():
    with pytest.raises(TypeError, match="create_dataloader"):
        Run(config(), linear(), rows())


def test_break_restores_the_handlers_and_a_new_loop_takes_the_window_again(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)]
    run, model = started(accumulate=2, output_dir=tmp_path)
    for index, batch in enumerate(run):
        run.backward(loss_of(model, batch))
        if index == 2:
            break
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)] == handlers
    assert not names_in(tmp_path)
    assert finished(run, model) == finished(*started(accumulate=2))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, None])
def test_a_signal_or_stop_finishes_the_update_and_saves(tmp_path, number):
    run, model = started(accumulate=2, output_dir=tmp_path)
    with pytest.raises(SystemExit, match=str(128 + number)) if number else warnings.catch_warnings():
        for index, batch in enumerate(run):
            if index == 2:
                os.kill(os.getpid(), number) if number else run.stop()
            run.backward(loss_of(model, batch))
    assert (index, names_in(tmp_path)) == (3, ["step-2"])
    assert finished(*started(accumulate=2, output_dir=tmp_path)) == finished(*started(accumulate=2))


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    run, _ = started(output_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        for _ in run:
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
    assert not names_in(tmp_path) and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_bar_shows_loss_rate_and_time_left(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    finished(*started(config(learning_rate=0.125), progress=True))
    last = capsys.readouterr().err.strip().split("\r")[-1]
    assert all(text in last for text in ("12/12", "<00:00", "loss=", "lr=0.125"))


@pytest.mark.nlp
def test_visualdl_gets_the_loss_the_norm_and_each_groups_rate(tmp_path):
    from visualdl import LogReader, LogWriter

    groups = {"5%": {"params": "bias", "learning_rate": 0.5}}
    with LogWriter(str(tmp_path)) as writer:
        run, model = started(config({"max_steps": 3}, groups=groups), writer=writer)
        for _ in run:
            run.backward(model.bias.sum() * 3 - model.bias.detach().sum() * 3 + 7)
    reader = LogReader(file_path=str(next(tmp_path.iterdir())))
    expected = {"train/loss": [7] * 3, "train/grad_norm": [3] * 3, "learning_rate/default": [0, 0.1, 0.05]}
    for tag, values in {**expected, "learning_rate/5percent": [0.5] * 3}.items():
        records = reader.get_data("scalar", tag)
        assert ([record.id for record in records], [record.value for record in records]) == (
            [1, 2, 3],
            pytest.approx(values),
        )


def test_a_peek_at_a_stream_changes_nothing():
    loader = create_dataloader(CursorStream(rows()), "train", 2, seed=0)
    next(iter(loader))
    run = Run(whole := config({"max_steps": 8}), model := linear(), loader, progress=False)
    for batch in run:
        run.backward(loss_of(model, batch))
    assert values_of(model) == finished(*started(whole, data=Stream(rows())))


def test_a_bad_batch_does_not_stay_in_a_batch_norm():
    run, model = started(model=nn.Sequential(nn.BatchNorm1D(2), linear()), data=rows(12))
    with pytest.warns(UserWarning, match="is skipped"), pytest.warns(UserWarning, match="When training"):
        for index, batch in enumerate(run):
            before = values_of(model)
            run.backward(loss_of(model, batch * float("nan") if index in (0, 3) else batch))
            assert (values_of(model) == before) == (index in (0, 3))


@pytest.mark.parametrize(
    ("left_over", "message"),
    [
        (lambda run: run.optimizer.step(), r"does optimizer.step\(\) itself"),
        (lambda run: run.optimizer.clear_grad(), r"does optimizer.clear_grad\(\) itself"),
        (lambda run: run.scheduler.step(), "the scheduler was moved from step 0 to 1"),
    ],
)
def test_a_line_of_a_hand_written_loop_is_refused(left_over, message):
    run, model = started(accumulate=2)
    with pytest.raises(RuntimeError, match=message):
        for batch in run:
            run.backward(loss_of(model, batch))
            left_over(run)
    assert values_of(model) == values_of(linear())
    run.optimizer.step()


def test_the_loss_of_another_model_is_refused():
    with pytest.raises(ValueError, match="depends on no parameter that this Run trains"):
        finished(started()[0], linear())


def test_best_and_a_plateau_must_agree(tmp_path):
    rate = {"name": "ReduceOnPlateau", "learning_rate": 0.1, "patience": 0}
    with pytest.raises(ValueError, match="opposite directions"):
        started(config(learning_rate=rate | {"mode": "min"}), output_dir=tmp_path, best="max")
    run, _ = started(config(learning_rate=rate), output_dir=tmp_path, best="max")
    rates = [(run.observe(metric), run.scheduler())[1] for metric in (1, 2, 3, 2)]
    assert rates == pytest.approx([0.1, 0.1, 0.1, 0.01])


def test_a_pass_over_the_loader_before_the_loop_is_no_mistake():
    model, loader = linear(), create_dataloader(rows(), "train", 2, seed=0)
    run = Run(config({"epochs": 4}), model, loader, progress=False)
    list(loader)
    assert finished(run, model) == finished(*started(config({"epochs": 4})))


def test_the_sections_accumulate_is_the_argument():
    assert finished(*started(config(accumulate=3))) == finished(*started(accumulate=3)) != finished(*started())
    with pytest.raises(ValueError, match="is 3, but Run's argument `accumulate` makes it 2"):
        started(config(accumulate=3), accumulate=2)
