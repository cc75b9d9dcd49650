"""Whose an `output_dir` is."""

import errno
import os
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from paddle_lr import load_checkpoint
from paddle_lr.checkpoint import folder

from ..support import ROOT
from .small import config, finished, linear, loss_of, names_in, rows, started, values_of


def observed(run, model, metric):
    for batch in run:
        run.backward(loss_of(model, batch))
        if run.epoch_ended:
            run.observe(metric / run.step)
    return values_of(model)


def best_in(path):
    load_checkpoint(path / "best", model=(model := linear()), optimizer=None)
    return values_of(model)


def test_it_is_resolved_at_the_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, model = started(output_dir="out")
    monkeypatch.chdir(tmp_path / "out")
    finished(run, model)
    assert names_in(tmp_path / "out") == ["step-12", "step-6"]


def test_a_checkpoint_or_a_folder_that_takes_no_file_is_refused(tmp_path):
    finished(*started(output_dir=tmp_path))
    with pytest.raises(ValueError, match=f"is a checkpoint.*pass {tmp_path};"):
        started(output_dir=tmp_path / "step-6")
    refusal = PermissionError(errno.EROFS, "Read-only file system")
    with mock.patch("tempfile.TemporaryFile", side_effect=refusal), pytest.raises(OSError, match="cannot be written"):
        started(output_dir=tmp_path / "new")


def test_an_empty_name_is_refused():
    with pytest.raises(ValueError, match="output_dir is empty"):
        started(output_dir="")


def test_the_newest_run_of_a_process_takes_it_over(tmp_path):
    older, model = started(output_dir=tmp_path, best="min")
    newer = started(output_dir=tmp_path)
    for use in (lambda: finished(older, model), lambda: older.observe(1)):
        with pytest.raises(RuntimeError, match="a newer Run has taken over"):
            use()
    assert finished(*newer) == finished(*started())


def test_a_run_that_is_refused_takes_nothing_over(tmp_path):
    finished(*started(config({"epochs": 1}), output_dir=tmp_path))
    with pytest.warns(UserWarning, match="changes the learning rate"):
        run, model = started(output_dir=tmp_path)
    with pytest.raises(ValueError, match="another OPTIMIZER"):
        started(config(momentum=0.1), output_dir=tmp_path)
    finished(run, model)
    assert "step-12" in names_in(tmp_path)


@pytest.mark.slow
def test_another_process_is_refused_until_it_is_killed_even_if_its_children_live(tmp_path):
    script = (
        "import os, sys; from tests.run.small import started\n"
        f"run = started(output_dir={str(tmp_path)!r})\n"
        "if os.fork(): print('locked', flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, text=True, **pipes) as other:
        assert "locked\n" in other.stdout
        with pytest.raises(ValueError, match="another process is training"):
            started(output_dir=tmp_path)
        other.kill()
        other.wait()
        assert finished(*started(output_dir=tmp_path)) == finished(*started())


def test_a_second_loop_notices_that_the_folder_has_moved_on(tmp_path):
    run, model = started(output_dir=tmp_path)
    for batch in run:
        run.backward(loss_of(model, batch))
        run.stop()
    shutil.copytree(tmp_path / "step-1", tmp_path / "step-5")
    with pytest.raises(RuntimeError, match="have changed since"):
        finished(run, model)


@pytest.mark.skipif(os.name != "posix", reason="it replaces lockf")
def test_a_file_system_without_locks_warns(tmp_path):
    with (
        mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOLCK, "No locks")),
        pytest.warns(UserWarning, match="has no locks"),
    ):
        run, model = started(output_dir=tmp_path)
    assert finished(run, model) == finished(*started())


def test_another_dataset_size_needs_allow_changes(tmp_path):
    run, model = started(config({"max_steps": 9}), data=rows(12), output_dir=tmp_path)
    for batch in run:
        run.backward(loss_of(model, batch))
        if run.step == 3:
            run.stop()
    with pytest.raises(ValueError, match=r"dataset of 12 samples, and this one has 24.*allow_changes"):
        started(config({"max_steps": 9}), data=rows(24), output_dir=tmp_path)
    run, model = started(config({"max_steps": 9}), data=rows(24), output_dir=tmp_path, allow_changes=True)
    finished(run, model)
    assert (run.step, run._progress.position.epoch, run._progress.position.samples) == (9, 1, 0)


def test_a_best_of_another_section_is_refused_or_replaced(tmp_path):
    observed(*started(output_dir=tmp_path, best="min"), metric=0.01)
    for path in tmp_path.glob("step-*"):
        shutil.rmtree(path)
    with pytest.raises(ValueError, match=r"best is from another OPTIMIZER(?s:.*)momentum"):
        started(config(momentum=0.1), output_dir=tmp_path, best="min")
    weights = observed(*started(config(momentum=0.1), output_dir=tmp_path, best="min", allow_changes=True), metric=9)
    assert best_in(tmp_path) == weights


def test_a_best_from_before_an_allowed_change_stays_the_runs_own(tmp_path):
    warnings.filterwarnings("ignore", "these parameters continue|the current config")
    best = observed(*started(config({"epochs": 1}), output_dir=tmp_path, best="min"), metric=0.01)
    observed(*started(config(momentum=0.1), output_dir=tmp_path, best="min", allow_changes=True), metric=9)
    observed(*started(config({"epochs": 3}, momentum=0.1), output_dir=tmp_path, best="min"), metric=9)
    assert best_in(tmp_path) == best


@pytest.mark.parametrize("name", ["checkpoint.json", "tensors.safetensors"])
def test_a_damaged_best_is_replaced(tmp_path, name):
    observed(*started(config({"epochs": 1}, learning_rate=0.1), output_dir=tmp_path, best="min"), metric=0.01)
    next((tmp_path / "best").rglob(name)).write_bytes(b"{")
    with pytest.warns(UserWarning, match="best.*damaged.*will replace it"):
        run, model = started(config(learning_rate=0.1), output_dir=tmp_path, best="min")
    assert observed(run, model, metric=9) == best_in(tmp_path)


@pytest.mark.parametrize("keep", [None, 100])
def test_a_save_reads_no_earlier_checkpoint(tmp_path, keep):
    run, model = started(config({"max_steps": 20}), output_dir=tmp_path, save_every=1, keep=keep)
    reads = []
    with mock.patch.object(folder, "_read_manifest", wraps=folder._read_manifest) as read:
        for batch in run:
            run.backward(loss_of(model, batch))
            reads.append(read.call_count)
    assert reads[-1] - reads[-2] == reads[1] - reads[0] and len(names_in(tmp_path)) == 20
