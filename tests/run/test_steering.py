"""`every`, `observe`, `patience`, `skip_spikes`, and going back to a checkpoint."""

import shutil
import time
from pathlib import Path

import numpy as np
import paddle
import pytest

import paddle_lr

from ..devices import enabled_scaler
from .small import config, finished, linear, log_in, loss_of, names_in, started, values_of

pytestmark = pytest.mark.usefixtures("device")

STABLE = {"name": "ConstScheduleWithWarmup", "learning_rate": 0.1, "warmup": 1}


@pytest.mark.parametrize(
    ("duration", "steps"), [("4 steps", [4, 8, 9]), (3, [3, 6, 9]), ("2 epochs", [6, 9]), ("50%", [4, 8, 9])]
)
def test_every_is_true_once_under_accumulation_and_across_a_resume(tmp_path, duration, steps):
    seen = []
    for stop in (4, None):
        run, model = started(config({"epochs": 3}), output_dir=tmp_path, accumulate=2)
        for batch in run:
            assert not run.every(duration)
            run.backward(loss_of(model, batch))
            if run.every(duration):
                seen.append(run.step)
            if run.step == stop:
                run.stop()
    assert seen == steps


def test_every_cannot_follow_a_clock():
    with pytest.raises(ValueError, match="every: counts updates or epochs"):
        started()[0].every("5 minutes")


def test_loss_is_the_mean_of_the_window_also_after_a_resume(tmp_path):
    run, model = started(output_dir=tmp_path, accumulate=2)
    assert run.loss is None
    for value, count, _ in zip((1.0, 5.0, 0.0), (1, 3, 0), run):
        if not count:
            break
        run.backward(0 * model.bias.sum() + value, count)
    assert run.loss == started(output_dir=tmp_path, accumulate=2)[0].loss == 4


def observed_on_a_rank(folder):
    paddle.distributed.init_parallel_env()
    rank = paddle.distributed.get_rank()
    run, _ = started(model=paddle.DataParallel(linear()), output_dir=folder, best="min")
    results = [run.observe({"loss": [1.0, 5.0][rank], "acc": rank}, count=[3, 1][rank])]
    results.append(run.observe([3.0, np.nan][rank], count=[2, 0][rank]))
    with pytest.raises(ValueError, match="the same names"):
        run.observe({f"name {rank}": 1})
    with pytest.raises(TypeError, match="one number"):
        run.observe([1.0, "text"][rank])
    return results, log_in(folder)


def test_count_weighs_the_ranks(on_two_ranks):
    first, second = on_two_ranks(observed_on_a_rank)
    assert first == second
    assert first[0] == [{"loss": 2, "acc": 0.25}, 3]
    assert first[1][0] == {"step": 0, "epoch": 0, "eval/loss": 2, "eval/acc": 0.25}


def with_patience(folder, stop=None, patience=3):
    metrics = [None, 5, 4, 6, 3, 3, np.nan, 7, 1, 0, 0, 0, 0]
    run, model = started(output_dir=folder, best="min", patience=patience, save_every=1, keep=None)
    for batch in run:
        run.backward(loss_of(model, batch))
        run.observe({"loss": metrics[run.step], "other": -run.step})
        if run.step == stop:
            run.stop()
    return run.step


def test_patience_finishes_the_run_also_on_a_restart(tmp_path, capsys):
    assert with_patience(tmp_path) == 7 and "the last 3 metrics were no better" in capsys.readouterr().out
    assert with_patience(tmp_path) == 7 and "already finished" in capsys.readouterr().out
    assert with_patience(tmp_path, patience=4) == 12


def test_patience_resumes_exactly_where_best_is_from_a_later_step(tmp_path):
    with_patience(tmp_path, stop=4)
    shutil.rmtree(tmp_path / "step-4")
    assert with_patience(tmp_path) == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "patience needs best"),
        ({"keep_every": 2}, "need an output_dir"),
        ({"output_dir": "out", "best": "min", "patience": 0}, "patience"),
        ({"output_dir": "out", "resume_from": "out"}, "an output_dir of its own"),
        ({"output_dir": "out", "save_every": "0 minutes"}, "save_every"),
    ],
)
def test_arguments_that_cannot_work_are_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        started(**options)


def with_spikes(folder, factors, stop=None, **options):
    """The gradient of the bias is each batch's factor, with a little noise."""
    section = config({"epochs": 1}, name="SGD", learning_rate=1e-3)
    loader = paddle_lr.create_dataloader(np.arange(len(factors)), "eval")
    model = linear()
    run = paddle_lr.Run(section, model, loader, output_dir=folder, skip_spikes=True, progress=False, **options)
    for index in map(int, (batch.item() for batch in run)):
        run.backward(model.bias.sum() * (factors[index] + 0.01 * (index % 3)))
        if index == stop:
            run.stop()
    return model.bias.item(), [line["step"] for line in log_in(folder) if line.get("skipped") == "spike"]


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_spike_is_skipped_once_there_are_64_norms_and_also_after_a_resume(tmp_path, is_scaled):
    def options():
        return {"scaler": enabled_scaler(init_loss_scaling=4.0, incr_every_n_steps=35)} if is_scaled else {}

    factors = [1.0] * 80
    factors[10], factors[70] = 2.0, 50.0
    bias, skipped = with_spikes(tmp_path / "whole", factors, **options())
    assert skipped == [70] and bias == pytest.approx(-0.0808, abs=2e-4)
    with_spikes(tmp_path / "cut", factors, stop=66, **options())
    assert with_spikes(tmp_path / "cut", factors, **options()) == (bias, skipped)


def test_a_lasting_change_is_accepted(tmp_path):
    assert with_spikes(tmp_path, [1.0] * 128 + [50.0] * 20)[1] == [128] * 4


@pytest.mark.parametrize(("keep_every", "kept"), [("4 steps", [4, 8, 12, 16]), ("1 epoch", [6, 12])])
def test_keep_every_is_never_removed_even_by_a_later_run(tmp_path, keep_every, kept):
    def section(epochs):
        return config({"epochs": epochs}, learning_rate=STABLE)

    finished(*started(section(3), output_dir=tmp_path, keep=1, save_every=5, keep_every=keep_every))
    finished(*started(section(4), output_dir=tmp_path, keep=1, save_every=5))
    assert set(names_in(tmp_path)) - {"step-18"} == {f"step-{step}" for step in (*kept, 24)}


def saved_by_the_clock(folder):
    """Only the clock of rank 1 jumps."""
    paddle.distributed.init_parallel_env()
    run, model = started(model=paddle.DataParallel(linear()), output_dir=folder, save_every="10 minutes", keep=None)
    clock = time.monotonic
    for batch in run:
        run.backward(loss_of(model, batch))
        if run.step == 2 and paddle.distributed.get_rank():
            time.monotonic = lambda: clock() + 601
    return names_in(Path(folder))


def test_all_ranks_save_when_the_minutes_of_one_are_over(on_two_ranks):
    assert on_two_ranks(saved_by_the_clock) == [["step-2", "step-6"]] * 2


def test_a_branch_equals_a_run_with_its_section_from_the_start(tmp_path, capsys):
    finished(*started(config({"max_steps": 12}, learning_rate=STABLE), output_dir=tmp_path / "trunk", keep_every=4))
    before = log_in(tmp_path / "trunk")
    cooled = config({"max_steps": 8}, learning_rate={**STABLE, "name": "WarmupStableDecay", "decay": "4 steps"})
    options = {"output_dir": tmp_path / "branch", "resume_from": tmp_path / "trunk/step-4", "save_every": 3}
    whole = finished(*started(cooled))
    assert finished(*started(cooled, **options)) == whole
    assert "learning_rate.name: ConstScheduleWithWarmup -> WarmupStableDecay" in capsys.readouterr().out
    log = log_in(tmp_path / "branch")
    assert [line["step"] for line in log] == [5, 6, 7, 8] and log_in(tmp_path / "trunk") == before
    for lost in (["step-8"], ["step-8", "step-6"]):
        for name in lost:
            shutil.rmtree(tmp_path / "branch" / name)
        run, model = started(cooled, **options)
        assert run.step == 8 - 2 * len(lost)
        assert finished(run, model) == whole and log_in(tmp_path / "branch") == log


def test_a_branch_may_lower_the_rate_and_has_its_own_best(tmp_path):
    run, model = started(output_dir=tmp_path / "trunk", best="min")
    run.observe(0.0)
    finished(run, model)
    options = {"output_dir": tmp_path / "branch", "resume_from": tmp_path / "trunk", "best": "min", "patience": 1}
    run, branched = started(config({"epochs": 3}, learning_rate=0.001, momentum=0.5), **options)
    assert values_of(branched) == values_of(model)
    run.observe(9.0)
    finished(run, branched)
    assert run.step == 18 and "best" in names_in(tmp_path / "branch")


def test_resume_from_needs_a_runs_checkpoint(tmp_path):
    model = linear()
    paddle_lr.save_checkpoint(tmp_path, model=model, optimizer=paddle.optimizer.SGD(0.1, model.parameters()))
    with pytest.raises(ValueError, match="call load_checkpoint"):
        started(resume_from=tmp_path)


def test_an_error_in_a_periodic_evaluation_does_not_lose_its_metric(tmp_path):
    def train(folder, fails_at=None):
        run, model = started(config({"max_steps": 12}), output_dir=folder, best="min", patience=2, save_every=3)
        for batch in run:
            run.backward(loss_of(model, batch))
            if run.every(2):
                if run.step == fails_at:
                    raise MemoryError
                run.observe(abs(run.step - 4))
        return log_in(folder)

    with pytest.raises(MemoryError):
        train(tmp_path / "cut", fails_at=4)
    assert train(tmp_path / "cut") == train(tmp_path / "whole")


def test_only_the_runs_first_metric_steers_it_also_after_a_resume(tmp_path):
    for stop in (3, None):
        run, model = started(output_dir=tmp_path, best="min", patience=2)
        with pytest.warns(UserWarning, match="accuracy.* is only logged"):
            for batch in run:
                run.backward(loss_of(model, batch))
                if run.step % 3 == 0:
                    run.observe({"loss": 100 - run.step})
                if run.step >= 3:
                    run.observe({"accuracy": run.step})
                if run.step == stop:
                    run.stop()
    assert run.step == 12 and '"best": {"min": 88' in (tmp_path / "best/checkpoint.json").read_text()


def test_a_spike_does_not_stay_in_a_batch_norm():
    model = paddle.nn.Sequential(paddle.nn.BatchNorm1D(2), linear())
    run, _ = started(config({"max_steps": 72}, learning_rate=1e-4), model, batch_size=11, skip_spikes=True)
    for index, batch in enumerate(run):
        factor = 1000 if index in (69, 70) else 1
        run.backward(loss_of(model, batch * factor) * factor)
        assert run.updated == (factor == 1) and model[0]._variance.max().item() < 2


def test_a_branch_that_is_over_at_once_is_refused(tmp_path):
    finished(*started(output_dir=tmp_path / "a"))
    with pytest.raises(ValueError, match="is from step 12, where this run is already over"):
        started(config({"max_steps": 5}), output_dir=tmp_path / "b", resume_from=tmp_path / "a")
