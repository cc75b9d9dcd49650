"""The checkpoints of a `Run`."""

import json
import warnings
from itertools import islice
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_lr import load_checkpoint, save_checkpoint

from ..suites.samples import WHOLE_FILES
from .small import (
    COSINE,
    Counter,
    CursorStream,
    Stream,
    config,
    finished,
    linear,
    loss_of,
    names_in,
    rows,
    started,
    values_of,
)

pytestmark = pytest.mark.usefixtures("device")


def left_after(batches, run, model):
    """As if the process were killed there, without a last save."""
    with mock.patch.object(run, "_save_on_leaving"):
        for batch in islice(run, batches):
            run.backward(loss_of(model, batch))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [12, 18]),
        ({"keep": None, "save_every": "5 steps"}, [5, 10, 15, 18]),
        ({"keep": 3, "save_every": 4}, [12, 16, 18]),
        ({"keep": 9, "save_every": "2 epochs"}, [12, 18]),
        ({"keep": 9, "save_every": "50%"}, [9, 18]),
        ({"keep": 1, "save_every": "0.5 epochs"}, [18]),
    ],
)
def test_which_checkpoints_stay(tmp_path, options, steps):
    finished(*started(config({"epochs": 3}), output_dir=tmp_path, **options))
    assert set(names_in(tmp_path)) == {f"step-{step}" for step in steps}


def test_it_says_where_it_resumes_and_when_it_is_finished(tmp_path, capsys):
    left_after(8, *started(output_dir=tmp_path, state={"counter": Counter(7)}))
    run, model = started(output_dir=tmp_path, state={"counter": (counter := Counter())})
    assert (run.step, run.epoch, counter.value) == (6, 1, 7)
    assert f"Resuming from {tmp_path / 'step-6'}, after 6 updates" in capsys.readouterr().out
    ending = finished(run, model)
    run, model = started(output_dir=tmp_path, state={"counter": Counter()})
    assert "already finished" in capsys.readouterr().out
    assert (list(run), run.step, values_of(model)) == ([], 12, ending) and ending == finished(*started())


@pytest.mark.parametrize("kind", [CursorStream, Stream])
def test_a_stream_goes_on_exactly(tmp_path, kind):
    warnings.filterwarnings("ignore", "the stream cannot save its position")

    def start(**options):
        return started(config({"max_steps": 7}), data=kind(rows()), accumulate=2, **options)

    left_after(9, *start(output_dir=tmp_path, save_every=2))
    assert finished(*start(output_dir=tmp_path, save_every=2)) == finished(*start())


def test_it_removes_only_what_a_run_wrote(tmp_path):
    model = linear()
    save_checkpoint(tmp_path / "step-99", model=model, optimizer=paddle.optimizer.SGD(1.0, model.parameters()))
    save_checkpoint(tmp_path / "step-1", model=model, optimizer=paddle.optimizer.SGD(1.0, model.parameters()))
    left_after(4, *started(output_dir=tmp_path, save_every=3))
    notes = [tmp_path / "notes.txt", tmp_path / "step-3/notes.txt", tmp_path / "step-2/notes.txt"]
    for file in notes:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert finished(*started(output_dir=tmp_path, save_every=3)) == finished(*started())
    assert names_in(tmp_path) == ["notes.txt", "step-1", "step-12", "step-2", "step-3", "step-9", "step-99"]
    assert names_in(tmp_path / "step-3") == ["notes.txt"] and "checkpoint.json" in names_in(tmp_path / "step-1")


def test_it_does_not_replace_a_checkpoint_that_no_run_wrote(tmp_path):
    model = linear()
    save_checkpoint(tmp_path / "step-6", model=model, optimizer=paddle.optimizer.SGD(1.0, model.parameters()))
    with pytest.raises(ValueError, match="no Run wrote"):
        finished(*started(output_dir=tmp_path))


@pytest.mark.parametrize("name", ["checkpoint.json", "tensors.safetensors"])
def test_it_falls_back_from_a_damaged_checkpoint(tmp_path, name):
    left_after(9, *started(output_dir=tmp_path, save_every=4))
    next((tmp_path / "step-8").rglob(name)).write_bytes(b"{")
    with pytest.warns(UserWarning, match="step-8.*damaged.*continues from .*step-4"):
        run, model = started(output_dir=tmp_path, save_every=5)
    left_after(7, run, model)
    assert {"step-5", "step-10"} <= set(names_in(tmp_path))
    assert finished(run, model) == finished(*started())


def test_it_does_not_start_anew_if_all_are_damaged_or_one_is_newer(tmp_path):
    left_after(7, *started(output_dir=tmp_path))
    manifest = tmp_path / "step-6/checkpoint.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(ValueError, match="upgrade"):
        started(output_dir=tmp_path)
    manifest.write_text("")
    with pytest.raises(ValueError, match="no older checkpoint"):
        started(output_dir=tmp_path)


def test_weights_that_are_not_finite_replace_nothing(tmp_path):
    run, model = started(output_dir=tmp_path, save_every=1, keep=1)
    with pytest.raises(ValueError, match=r"\['bias'\] have NaN"):
        for batch in run:
            run.backward(loss_of(model, batch))
            if run.step == 3:
                model.bias.set_value(np.float32([np.nan]))
    assert started(output_dir=tmp_path)[0].step == 2


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_best_has_the_weights_that_were_scored_and_survives_a_resume(tmp_path, mode, sign):
    metrics, scored = [np.nan, 3, 1, 2, np.nan, 1], []
    for epochs in (4, 6):
        run, model = started(config({"epochs": epochs}, learning_rate=0.01), output_dir=tmp_path, best=mode)
        for batch in run:
            run.backward(loss_of(model, batch))
            if run.epoch_ended:
                scored.append(values_of(model))
                run.observe(sign * metrics[run.epoch])
                assert (tmp_path / "best").exists() == (run.epoch > 0)
    load_checkpoint(tmp_path / "best", model=(model := linear()), optimizer=None)
    assert values_of(model) == scored[2] != scored[5]


def test_another_section_is_an_error_that_shows_the_difference(tmp_path):
    left_after(7, *started(output_dir=tmp_path))
    changed = config(learning_rate=COSINE | {"learning_rate": "5e-2"}, momentum=0.5)
    with pytest.raises(
        ValueError, match=r"allow_changes(?s:.*)learning_rate: 0.1 -> 0.05\n  momentum: not written -> 0.5"
    ):
        started(changed, output_dir=tmp_path)
    with pytest.warns(UserWarning, match="changes the learning rate|momentum from 0.9 to 0.5"):
        assert started(changed, output_dir=tmp_path, allow_changes=True)[0].step == 6
    assert started(
        config(learning_rate=dict(reversed(COSINE.items())) | {"learning_rate": "1e-1"}), output_dir=tmp_path
    )


@pytest.mark.parametrize(
    ("length", "batch_size", "step", "total"), [({"epochs": 3}, 1, 11, 28), ({"max_steps": 9}, 1, 6, 9)]
)
def test_another_length_or_batch_size_is_no_error(tmp_path, length, batch_size, step, total):
    warnings.filterwarnings("ignore", "the current config|scheduler state")
    left_after(7, *started(output_dir=tmp_path))
    run, model = started(config(length), batch_size=batch_size, output_dir=tmp_path)
    assert (run.step, run.scheduler.last_epoch) == (6, step)
    finished(run, model)
    assert (run.step, run.scheduler()) == (total, 0)


def test_a_suites_file_may_get_another_length(tmp_path, write):
    warnings.filterwarnings("ignore", "the current config")
    left_after(7, *started(write(WHOLE_FILES["PaddleClas"]), output_dir=tmp_path / "out"))
    assert "epochs: 10" in WHOLE_FILES["PaddleClas"]
    assert (
        started(write(WHOLE_FILES["PaddleClas"].replace("epochs: 10", "epochs: 20")), output_dir=tmp_path / "out")[
            0
        ].step
        == 6
    )


def test_several_layers_and_only_what_trains(tmp_path):
    def start(**options):
        paddle.seed(0)
        layers = {"base": nn.Linear(2, 2), "head": linear()}
        whole = config(groups={"base": {"params": "base.*", "frozen": True}})
        return started(whole, layers, **options)[0], nn.Sequential(*layers.values())

    left_after(7, *start(output_dir=tmp_path, trainable_only=True))
    assert b"base.weight" not in next(tmp_path.rglob("*.safetensors")).read_bytes()
    assert finished(*start(output_dir=tmp_path, trainable_only=True)) == finished(*start())


def test_a_checkpoint_without_its_manifest_is_reported(tmp_path):
    finished(*started(output_dir=tmp_path))
    (tmp_path / "step-12" / "checkpoint.json").unlink()
    with pytest.warns(UserWarning, match="step-12 has no checkpoint.json"):
        assert started(output_dir=tmp_path)[0].step == 6


def test_a_load_in_the_loop_is_refused(tmp_path):
    run, model = started(output_dir=tmp_path)
    with pytest.raises(RuntimeError, match="moved from step 8 to 6"):
        for batch in run:
            run.backward(loss_of(model, batch))
            if run.step == 8:
                load_checkpoint(tmp_path / "step-6", model=model, optimizer=run.optimizer)


def test_trainable_only_keeps_a_weight_that_was_trained_and_then_frozen(tmp_path):
    for epochs in (1, 2):
        model = nn.Sequential(nn.Linear(2, 2, nn.initializer.Constant(0.5)), linear())
        model[0].weight.stop_gradient, model[1].weight.stop_gradient = True, epochs == 2
        run, _ = started(
            config({"epochs": epochs}, learning_rate=0.1),
            model,
            output_dir=tmp_path,
            trainable_only=True,
            allow_changes=True,
        )
        for batch in run:
            run.backward(loss_of(model, batch))
            model[1].weight.stop_gradient = run.step > 2
    fresh = nn.Sequential(nn.Linear(2, 2, nn.initializer.Constant(0.5)), linear())
    load_checkpoint(tmp_path / "step-12", model=fresh, optimizer=None)
    assert values_of(fresh) == values_of(model) and fresh[1].weight.tolist() != linear().weight.tolist()
