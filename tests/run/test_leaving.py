"""A loop that is left by `break` or an exception."""

import contextlib
import signal
import sys

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import load_checkpoint, set_seed

from ..support import run as run_command
from .small import config, loss_of, names_in, rows, started, values_of

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.usefixtures("device"),
]


def noisy_run(folder, **options):
    set_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1D(4), nn.Dropout(0.3), nn.Linear(4, 1))
    return started(config({"epochs": 3}, name="AdamW", ema={}), model, data=rows(12), output_dir=folder, **options)


def train(folder, leave=lambda run, moment: False, **options):
    run, model = noisy_run(folder, **options)
    with contextlib.suppress(KeyError):
        for batch in run:
            loss = loss_of(model, batch + np.random.rand())
            if leave(run, "forward"):
                break
            run.backward(loss)
            with run.evaluating():
                paddle.rand([1])
            if leave(run, "backward"):
                break
    return values_of(model)


def _raise():
    raise KeyError


@pytest.mark.parametrize("how", [lambda: True, _raise], ids=["break", "exception"])
@pytest.mark.parametrize("after", ["forward", "backward"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_last_update_is_saved_and_the_resume_is_exact(tmp_path, capsys, how, after, accumulate):
    train(tmp_path, lambda run, moment: (run.step, moment) == (4, after) and how(), accumulate=accumulate)
    assert "step-4" in names_in(tmp_path) and "left after 4 updates, and saved in" in capsys.readouterr().err
    assert train(tmp_path, accumulate=accumulate) == train(None, accumulate=accumulate)


def test_an_evaluation_that_fails_comes_again(tmp_path, capsys):
    def observed_steps(failing_step=None):
        (run, model), steps = noisy_run(tmp_path, best="min"), []
        with contextlib.suppress(KeyError):
            for batch in run:
                run.backward(loss_of(model, batch))
                if run.epoch_ended:
                    run.observe(_raise() if run.step == failing_step else 1)
                    steps.append(run.step)
        return steps

    assert observed_steps(12) == [6] and "before this epoch's observe()" in capsys.readouterr().err
    assert observed_steps() == [12, 18]


def test_that_save_removes_and_replaces_nothing(tmp_path):
    train(tmp_path, lambda run, _: run.step == 7, keep=1)
    assert names_in(tmp_path) == ["step-6", "step-7"]
    manifest = (tmp_path / "step-7/checkpoint.json").read_bytes()
    train(tmp_path, lambda *_: True, keep=1)
    assert (tmp_path / "step-7/checkpoint.json").read_bytes() == manifest
    train(tmp_path, keep=1)
    assert names_in(tmp_path) == ["step-18"]


def test_an_error_of_the_dataset_saves_too(tmp_path):
    class Failing(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index) if self.reads < 7 else {}[index]

    run, model = started(data=Failing(rows()), output_dir=tmp_path)
    with pytest.raises(KeyError):
        for batch in run:
            run.backward(loss_of(model, batch))
    assert names_in(tmp_path) == ["step-3"]


def test_there_is_none_in_the_middle_of_an_accumulation(tmp_path):
    train(tmp_path, lambda run, moment: (run.step, moment, run.updated) == (1, "backward", False), accumulate=2)
    assert not names_in(tmp_path)


def test_there_is_none_after_an_error_inside_an_update(tmp_path):
    run, model = started(output_dir=tmp_path)
    with pytest.raises(KeyError):
        for batch in run:
            if run.step == 2:
                run.optimizer._finish_update = lambda *_: _raise()
            run.backward(loss_of(model, batch))
    assert not names_in(tmp_path)


def test_there_is_none_after_a_second_ctrl_c(tmp_path):
    run, model = started(output_dir=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        for batch in run:
            run.backward(loss_of(model, batch))
            for _ in range(2):
                signal.raise_signal(signal.SIGINT)
    assert not names_in(tmp_path)


def _scale_in_place(model, _):
    with paddle.no_grad():
        model.weight.scale_(2)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.set_state_dict({"weight": paddle.ones([2, 1]), "bias": paddle.ones([1])}),
        lambda model, folder: load_checkpoint(folder / "step-6", model=model, optimizer=None),
        _scale_in_place,
    ],
)
def test_there_is_none_if_the_iterator_is_closed_late(tmp_path, capsys, change):
    run, model = started(output_dir=tmp_path)
    batches = enumerate(run)
    for index, batch in batches:
        run.backward(loss_of(model, batch))
        if index == 7:
            break
    change(model, tmp_path)
    del batches
    assert names_in(tmp_path) == ["step-6"] and "Nothing was saved" in capsys.readouterr().err


def test_a_loop_that_clamps_its_weights_is_saved(tmp_path):
    run, model = started(output_dir=tmp_path)
    for batch in run:
        run.backward(loss_of(model, batch))
        model.weight.set_value(model.weight.clip(-0.1, 0.1))
        if run.step == 3:
            break
    assert names_in(tmp_path) == ["step-3"]


def test_a_failed_save_is_reported_and_the_loops_error_stays(tmp_path, capsys):
    (tmp_path / "step-1").write_text("in the way")
    run, model = started(output_dir=tmp_path)
    with pytest.raises(KeyError):
        for batch in run:
            run.backward(loss_of(model, batch))
            _raise()
    assert "left after 1 updates, and the save failed" in capsys.readouterr().err


def _exit(*_):
    sys.exit(7)


@pytest.mark.parametrize(
    ("number", "handler", "error"),
    [(signal.SIGINT, signal.default_int_handler, KeyboardInterrupt), (signal.SIGTERM, _exit, SystemExit)],
)
def test_a_pending_signal_is_delivered_after_the_save(tmp_path, number, handler, error):
    run, model = started(output_dir=tmp_path)
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    before = signal.signal(number, handler)
    try:
        with pytest.raises(error):
            for batch in run:
                run.backward(loss_of(model, batch))
                signal.raise_signal(number)
                break
            values_of(model)
    finally:
        signal.signal(number, before)
    assert names_in(tmp_path) == ["step-1"]
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers


@pytest.mark.slow
def test_an_iterator_that_lives_until_python_exits_saves_nothing(tmp_path):
    script = (
        "from tests.run.small import *\n"
        f"run, model = started(output_dir={str(tmp_path)!r}); batches = iter(run)\n"
        "run.backward(loss_of(model, next(batches)))"
    )
    run_command(sys.executable, "-c", script)
    assert not names_in(tmp_path)
