"""What the ranks copy, send and look for when they save and evaluate."""

import ctypes
import os
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_lr
from paddle_lr.distributed import ranks

from ..run.small import Counter, finished, linear, started
from .test_modes import needs_paddle_3
from .training import connect


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[1]) / 1024


def added_by(action):
    ctypes.CDLL(None).malloc_trim(0)  # Memory that is free, but still counted, would hide a copy.
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    action()
    return megabytes("VmHWM") - before


def memory_in_models(folder, mode, size):
    """The memory that an evaluation and a save add, as multiples of a model of `size` MB."""
    connect(mode)
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(size)))
    optimizer, _ = paddle_lr.from_config({"OPTIMIZER": {"name": "AdamW", "learning_rate": 0.01, "ema": {}}}, model)
    if mode == "os_g":
        model, optimizer, _ = dist.sharding.group_sharded_parallel(model, optimizer, mode)
    else:
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
    model(paddle.ones([1, 512])).sum().backward()
    paddle_lr.apply_update(optimizer)

    def evaluate():
        with paddle_lr.averaged_weights(optimizer):
            pass

    def save():
        paddle_lr.save_checkpoint(f"{folder}/run", model=model, optimizer=optimizer)

    return added_by(evaluate) / size, added_by(save) / size


@needs_paddle_3
@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak of the memory")
@pytest.mark.parametrize("size", [24, 240])
@pytest.mark.parametrize("mode", ["v2", "os_g"])
def test_evaluating_and_saving_add_at_most_twice_the_model(on_two_ranks, mode, size):
    added = on_two_ranks(memory_in_models, mode, size)
    assert np.max(added) <= 2, added


def save_states(folder):
    def state(own):
        return {
            "same": np.arange(2**20, dtype="float32"),
            "own": np.full(2**20 + 3, own, "float32"),
            "none": np.ones(0),
        }

    dist.init_parallel_env()
    model, holder = linear(), Counter(state(dist.get_rank()))
    parts = {"model": model, "optimizer": paddle_lr.Lion(0.1, parameters=model.parameters()), "state": {"a": holder}}
    loader = paddle_lr.create_dataloader(range(4), "eval", shard=True)
    with mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as spy:
        paddle_lr.save_checkpoint(f"{folder}/run", **parts)
        results = paddle_lr.gather_predictions([np.full(2**18, batch.item()) for batch in loader], loader)
    assert [result.mean() for result in results] == [0, 1, 2, 3]
    holder.value = None
    paddle_lr.load_checkpoint(f"{folder}/run", **parts)
    np.testing.assert_equal(holder.value, state(dist.get_rank()))
    largest = max(len(pickle.dumps(call.args[1])) for call in spy.call_args_list)
    return largest, sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors")) // 2**20


def test_arrays_stay_out_of_object_collectives_and_equal_ones_are_stored_once(on_two_ranks):
    for largest_object, stored_megabytes in on_two_ranks(save_states):
        assert largest_object < 2**16 and stored_megabytes == 12


def sum_in_float64(_):
    dist.init_parallel_env()
    with (
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as spy,
        mock.patch.object(dist, "all_reduce", None),
    ):
        return ranks.summed([2**40 + dist.get_rank(), 1e300]), spy.call_args.args[1].dtype == paddle.int32


def test_sums_are_exact_without_a_collective_in_float64(on_two_ranks):
    assert on_two_ranks(sum_in_float64) == [([2**41 + 1, 2e300], True)] * 2


def misses_of_a_run(folder):
    """What this rank looked for in the folder before it was there."""
    dist.init_parallel_env()
    misses = []

    def noting(function):
        def call(path, *others, **options):
            try:
                return function(path, *others, **options)
            except FileNotFoundError:
                misses.extend([str(path)] * str(path).startswith(folder))
                raise

        return call

    with mock.patch.object(os, "stat", noting(os.stat)), mock.patch.object(os, "lstat", noting(os.lstat)):
        paddle_lr.check_args(mock.Mock(output_dir=f"{folder}/new/checked"))
        run, model = started(model=paddle.DataParallel(linear()), output_dir=f"{folder}/new/run", best="min")
        run.observe(1)
        finished(run, model)
        paddle_lr.save_checkpoint(f"{folder}/own", model=model, optimizer=run.optimizer)
    return misses


def test_only_rank_0_looks_for_what_is_not_there_yet(on_two_ranks):
    first, second = on_two_ranks(misses_of_a_run)
    assert first and second == []
