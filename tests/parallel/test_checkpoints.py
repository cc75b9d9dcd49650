"""Checkpoints of split runs: other layouts, kills, damage, and what differs between the ranks."""

import os
import shutil
import signal
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet

import paddle_lr
from paddle_lr.cli.main import main

from ..kills import Killer
from ..ranks import on_ranks
from .features import ADAMW, EMA, LARS, SECTIONS
from .test_modes import HALF, alone, ending, gap, needs_paddle_3
from .training import START, Training, connect, distance, started

pytestmark = needs_paddle_3


def save_halfway(folder, mode, feature):
    connect(mode)
    Training(SECTIONS[feature], mode).until(HALF).save(folder)


def go_on(folder, mode, feature):
    connect(mode)
    return gap(ending(Training(SECTIONS[feature], mode, scale=0).load(folder)), alone(feature)[2])


def change_layout(folder, feature, first, first_ranks, second, second_ranks):
    alone(feature)
    on_ranks(first_ranks, save_halfway, folder, first, feature)
    return on_ranks(second_ranks, go_on, folder, second, feature)


@pytest.mark.parametrize(
    "layouts", [("v1", 2, "v1", 3), ("v2+mp", 4, "p_g_os", 3), ("auto3", 2, "v2", 3), ("pp", 2, "mp", 2)]
)
def test_a_run_goes_on_in_another_layout(job, layouts):
    assert max(job(change_layout, "`ema`", *layouts)) < 2e-5


def export_halfway(folder, mode):
    on_ranks(2, save_halfway, f"{folder}/run", mode, "`ema`")
    training, gaps = Training(SECTIONS["`ema`"]).until(HALF), []
    for options, expected in (([], training.averages()), (["--raw"], training.weights())):
        assert main(["export", f"{folder}/run", f"{folder}/model.pdparams", *options]) == 0
        model = started(scale=0)
        assert model.set_state_dict(paddle.load(f"{folder}/model.pdparams")) == ([], [])
        gaps.append(distance({name: tensor.numpy() for name, tensor in model.named_parameters()}, expected))
    return gaps


@pytest.mark.parametrize("mode", ["v2", "p_g_os", "mp", "pp"])
def test_export_joins_the_parts(job, mode):
    assert max(job(export_halfway, mode)) < 2e-5


def save_for_ever(folder, be_ready):
    connect("v1")
    training = Training(ADAMW, "v1").until(1)
    for number in count(1):
        state = training.inner.state_dict().values()
        for tensor in (*training.parameters.values(), *(value for value in state if paddle.is_tensor(value))):
            tensor.set_value(np.full(tensor.shape, number, "float32"))
        start = time.perf_counter()
        paddle_lr.save_checkpoint(folder, model=training.model, optimizer=training.optimizer, extra=number)
        be_ready(2 * (time.perf_counter() - start))


def kill_while_saving(folder, kills):
    path, interrupted = f"{folder}/run", 0
    killer = Killer(2, partial(save_for_ever, path))
    for index in range(kills):
        codes = killer.interrupt(rank=index % 2)
        assert codes[index % 2] == -signal.SIGKILL, codes
        interrupted += len(os.listdir(path)) > 2
        training = Training(ADAMW, scale=0)
        number = paddle_lr.load_checkpoint(path, model=training.model, optimizer=training.optimizer)
        state = [value for value in training.optimizer.state_dict().values() if paddle.is_tensor(value)]
        assert len(state) == 4 * len(START)
        assert all((tensor.numpy() == number).all() for tensor in (*state, *training.parameters.values()))
    return interrupted


def test_fifty_kills_of_a_rank_leave_a_whole_checkpoint(job):
    assert job(kill_while_saving, 50) > 0


def error_of(action):
    try:
        action()
    except (OSError, ValueError) as error:
        return str(error)
    return ""


def misuse(folder, mode):
    connect(mode)
    training, found = Training(ADAMW, mode).until(2).save(f"{folder}/good"), {}
    found["unwrapped"] = error_of(
        partial(paddle_lr.save_checkpoint, f"{folder}/x", model=training.model, optimizer=training.inner)
    )
    found["own folders"] = error_of(partial(training.save, f"{folder}/rank{dist.get_rank()}"))
    found["sizes"] = [file.stat().st_size for file in Path(folder).glob("good/*/*")]
    if dist.get_rank() == 0:
        file = next(Path(shutil.copytree(f"{folder}/good", f"{folder}/bad")).glob("*/tensors-1.*"))
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    dist.barrier()
    other = Training(ADAMW, mode, scale=0)
    found["damaged"] = error_of(partial(other.load, f"{folder}/bad"))
    found["unchanged"] = not any(array.any() for array in other.weights().values())
    paddle_lr.load_checkpoint(f"{folder}/good", model=other.model, optimizer=None)
    found["weights alone"] = distance(other.weights(), training.weights())
    return found


@pytest.mark.parametrize("mode", ["v1", "os_g", "p_g_os"])
def test_mistakes_are_refused_on_all_ranks(on_two_ranks, mode):
    for found in on_two_ranks(misuse, mode):
        # Stage 3 has no wrapper for the optimizer.
        assert ("pass what fleet.distributed_optimizer" in found["unwrapped"]) == (mode != "p_g_os")
        assert "need a shared folder" in found["own folders"]
        assert "tensors-1.safetensors is damaged" in found["damaged"] and found["unchanged"]
        assert found["weights alone"] == 0
        assert max(found["sizes"]) < (0.8 if mode == "p_g_os" else 0.6) * sum(
            found["sizes"]
        )  # It slices only large tensors.


def with_experts(scale):
    model = started(scale=scale)
    model[1].wide.weight.no_sync = True
    model[1].wide.weight.set_value(model[1].wide.weight * (dist.get_rank() + 1))
    optimizer, _ = paddle_lr.from_config({"max_steps": 6, "OPTIMIZER": ADAMW | EMA | {"grad_clip": None}}, model)
    return {"model": model, "optimizer": optimizer}


def train_experts(folder):
    dist.init_parallel_env()
    endings = []
    for resumes in (False, True):
        parts = with_experts(scale=not resumes)
        model = paddle.DataParallel(parts["model"])
        for step in range(2 * resumes, 4):
            if step == 2:
                (paddle_lr.load_checkpoint if resumes else paddle_lr.save_checkpoint)(f"{folder}/run", **parts)
            model(paddle.full([2, 6], step + dist.get_rank(), "float32")).square().mean().backward()
            paddle_lr.apply_update(parts["optimizer"])
        with paddle_lr.averaged_weights(parts["optimizer"]):
            endings.append(parts["model"][1].wide.weight.tolist())
    return endings, f"{folder}/run"


def test_each_rank_keeps_its_own_expert(on_two_ranks):
    (first, path), (second, _) = on_two_ranks(train_experts)
    assert first[0] == first[1] != second[0] == second[1]
    with pytest.raises(ValueError, match=r"other values of .*1\.wide\.weight.* for each of 2 ranks"):
        paddle_lr.load_checkpoint(path, **with_experts(1))


class InHalves(nn.Layer):
    """A CPU computes next to nothing in float16, so only the weights have it."""

    def __init__(self):
        super().__init__()
        self.tensors = nn.ParameterList([self.create_parameter([size, 7], dtype="float32") for size in (30, 11, 20)])
        for tensor in self.tensors:
            tensor.set_value(np.linspace(-1, 1, 7 * tensor.shape[0], dtype="float32").reshape(-1, 7))
        self.to(dtype="float16")

    def forward(self):
        return sum(tensor.astype("float32").sum() for tensor in self.tensors)


def train_halves(path, name, mode, loads):
    model, section = InHalves(), {"name": name, "learning_rate": 1e-4, "multi_precision": True, **EMA}
    optimizer, scheduler = paddle_lr.from_config({"OPTIMIZER": section}, model)
    optimizer = fleet.distributed_optimizer(optimizer) if mode else optimizer
    if loads:
        paddle_lr.load_checkpoint(path, model=model, optimizer=optimizer)
    while scheduler.last_epoch < 12:
        model().backward()
        paddle_lr.apply_update(optimizer)
        if scheduler.last_epoch == 2:
            paddle_lr.save_checkpoint(path, model=model, optimizer=optimizer)
    with paddle_lr.averaged_weights(optimizer):
        averages = [tensor.tolist() for tensor in model.parameters()]
    return averages, [tensor.tolist() for tensor in model.parameters()]


def resume_halves(folder, mode, name):
    connect(mode)
    return [train_halves(f"{folder}/run", name, mode, loads) for loads in (False, True)], f"{folder}/run"


@pytest.mark.parametrize(("mode", "name"), [("v1", "Lion"), ("v2", "Lion")])
def test_master_weights_are_kept(on_two_ranks, tmp_path, mode, name):
    (whole, resumed), path = on_two_ranks(resume_halves, mode, name)[1]
    assert whole == resumed == train_halves(tmp_path, name, "", False) == train_halves(path, name, "", True)


def draw_after_a_load(folder):
    connect("mp")
    tracker, training = fleet.meta_parallel.get_rng_state_tracker(), Training(LARS, "mp")
    tracker.add("dropout", 7 + dist.get_rank())
    draws = []
    for action in (training.save, training.load):
        action(f"{folder}/run")
        with tracker.rng_state("dropout"):
            draws.append(paddle.rand([3]).tolist())
    return draws


def test_fleets_own_generators_are_kept(on_two_ranks):
    first, second = on_two_ranks(draw_after_a_load)
    assert first[0] == first[1] != second[0] == second[1]
