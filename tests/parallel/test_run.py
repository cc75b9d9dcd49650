"""`Run` through fleet's wrappers, and with `main_grad`."""

import os
import signal
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import paddle_lr
from paddle_lr.paddle_internals.fleet import data_rank_and_count

from ..devices import enabled_scaler
from ..ranks import on_ranks
from ..run.small import log_in
from .features import ADAMW, EMA, LARS
from .test_checkpoints import error_of
from .test_modes import needs_paddle_3
from .training import BATCH, INPUTS, TARGETS, connect, distance, started

SAMPLES = list(zip(INPUTS.reshape(-1, 6), TARGETS.reshape(-1, 4)))
SCALING = {"scale_lr": {"reference_batch_size": 12, "rule": "linear"}}
CASES = {
    "AdamW": (ADAMW | EMA | SCALING, False, False),
    "LARS with main_grad and a scaler": (LARS, True, True),
    "AdamW with a scaler": (ADAMW, False, True),
}


def trained(case, mode="", folder=None, stops=False):
    """The second update overflows, on the last rank alone."""
    (section, has_main_gradients, scales), model, norms = CASES[case], started(mode.split("+")), []
    wrapped = MixPrecisionLayer(model, "bfloat16") if has_main_gradients else model
    wrapped = fleet.distributed_model(wrapped) if mode else wrapped
    loader = paddle_lr.create_dataloader(SAMPLES, "train", BATCH // data_rank_and_count()[1], seed=0)
    options = {"scaler": enabled_scaler() if scales else None, "output_dir": folder, "progress": False}
    run = paddle_lr.Run({"epochs": 2, "OPTIMIZER": section}, wrapped, loader, accumulate=2, **options)
    is_last, has_overflowed = dist.get_rank() == dist.get_world_size() - 1, False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "after update 1, the gradient")
        for inputs, targets in run:
            overflows = is_last and run.step == 1 and not has_overflowed
            has_overflowed |= overflows
            run.backward(nn.functional.mse_loss(wrapped(inputs), targets) * (np.inf if overflows else 1))
            norms += [run.grad_norm] * run.updated
            if stops and is_last and run.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
    with run.evaluating():
        return run.step, norms, {name: tensor.numpy() for name, tensor in model.named_parameters()}


def check_alike(found, expected):
    assert found[0] == expected[0] == 5
    assert found[1] == pytest.approx(expected[1], rel=1e-4)
    assert distance(found[2], expected[2]) < 2e-5


def try_run(folder, mode, case, expected):
    connect(mode)
    check_alike(whole := trained(case, mode), expected)
    with pytest.raises(SystemExit, match="143"):
        trained(case, mode, folder, stops=True)
    _, norms, weights = trained(case, mode, folder)
    model, loader = started(mode.split("+")), paddle_lr.create_dataloader(SAMPLES)
    unwrapped = error_of(lambda: paddle_lr.Run({"epochs": 1, "OPTIMIZER": ADAMW}, model, loader))
    return len(norms), distance(weights, whole[2]), unwrapped


def run_under(folder, mode, case):
    (expected,) = on_ranks(1, trained, case)  # A loader's thread in this process could hold a lock as it forks.
    return on_ranks(2 ** len(mode.split("+")), try_run, folder, mode, case, expected)


@needs_paddle_3
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("mode", ["dp", "v1", "v2", "mp", "dp+mp", "dp+v2", "v2+mp"])
def test_a_run_equals_one_process_with_a_skip_and_a_preemption(job, mode, case):
    if CASES[case][2]:
        enabled_scaler()
    for updates, gap, unwrapped in job(run_under, mode, case):
        assert (updates, gap) == (2, 0)
        assert ("DataParallel(model)" if mode == "dp" else "fleet.distributed_model(model)") in unwrapped


def logged_ratios(folder, mode):
    if mode:
        connect(mode)
    model = fleet.distributed_model(started(mode.split("+"))) if mode else started()
    loader = paddle_lr.create_dataloader(SAMPLES, "train", BATCH // data_rank_and_count()[1], seed=0)
    section = {"name": "SGD", "learning_rate": 0.01}
    run = paddle_lr.Run({"max_steps": 100, "OPTIMIZER": section}, model, loader, output_dir=folder, progress=False)
    for inputs, targets in run:
        run.backward(nn.functional.mse_loss(model(inputs), targets))
    return log_in(Path(folder))[-1]


def log_under(folder, mode):
    return on_ranks(1, logged_ratios, f"{folder}/alone", "")[0], on_ranks(2, logged_ratios, f"{folder}/run", mode)[0]


@needs_paddle_3
@pytest.mark.parametrize("mode", ["v1", "v2"])
def test_a_sharded_run_logs_what_one_process_does(job, mode):
    alone, sharded = job(log_under, mode)
    assert sharded == pytest.approx(alone, rel=1e-3) and sharded["update_ratio/default"] > 0


def with_an_idle_layer(folder, mode):
    def weights(stop=None, **options):
        model = started()
        wrapped, loader = fleet.distributed_model(model), paddle_lr.create_dataloader(SAMPLES, "train", 6, seed=0)
        run = paddle_lr.Run({"max_steps": 4, "OPTIMIZER": ADAMW}, wrapped, loader, progress=False, **options)
        for inputs, _ in run:
            run.backward((model[0] if run.step else model)(inputs).square().mean())
            if run.step == stop:
                run.stop()
        return {name: tensor.numpy() for name, tensor in model.named_parameters()}

    connect(mode)
    weights(2, output_dir=folder)
    return distance(weights(output_dir=folder), weights())


@needs_paddle_3
def test_a_sharded_run_with_an_idle_layer_resumes_exactly(on_two_ranks):
    assert on_two_ranks(with_an_idle_layer, "v1") == [0, 0]


def test_main_gradients_train_as_plain_ones(monkeypatch):
    monkeypatch.setitem(CASES, "main", (CASES["AdamW"][0], True, False))
    check_alike(trained("main"), trained("AdamW"))


@pytest.mark.parametrize("scales", [False, True])
@pytest.mark.filterwarnings("ignore:the loss did not fall")
def test_the_range_test_takes_main_gradients_and_leaves_no_trace(scales):
    def losses(model):
        optimizer, _ = paddle_lr.from_config({"OPTIMIZER": {"name": "Momentum", "learning_rate": 0.1}}, model)
        batches, scaler = (
            list(zip(map(paddle.to_tensor, INPUTS), map(paddle.to_tensor, TARGETS))),
            scales and enabled_scaler(),
        )
        return paddle_lr.find_lr(
            model, optimizer, batches, nn.MSELoss(), steps=12, start_lr=1e-3, scaler=scaler or None
        ).losses

    model = MixPrecisionLayer(started(), "bfloat16")
    assert losses(model) == pytest.approx(losses(started()), rel=1e-4)
    assert all(tensor.main_grad is None and tensor.grad is None for tensor in model.parameters())


def test_a_parameter_that_comes_without_a_gradient_sits_out():
    model = nn.Linear(2, 2)
    before, optimizer = model.weight.tolist(), paddle_lr.LARS(1.0, parameters=model.parameters(), weight_decay=0.5)
    optimizer._apply_optimize(None, None, [(model.weight, None), (model.bias, paddle.ones([2]))])
    assert (model.weight.tolist(), model.bias.tolist()) == (before, [-1, -1])


def test_context_parallel_ranks_read_the_same_batches(monkeypatch):
    def batches(rank):
        topology = SimpleNamespace(
            _cp_degree=2,
            get_data_parallel_rank=lambda: 0,
            get_data_parallel_world_size=lambda: 1,
            get_sharding_parallel_rank=lambda with_context_parallel=False: rank // (1 + with_context_parallel),
            get_sharding_parallel_world_size=lambda with_context_parallel=False: 4 // (1 + with_context_parallel),
        )
        monkeypatch.setattr(fleet.fleet, "_hcg", topology, raising=False)
        return list(paddle_lr.ShardedBatchSampler(range(8), 2))

    assert batches(0) == batches(1) != batches(2) == batches(3)
