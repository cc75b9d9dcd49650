"""The host's share of a fused update, `compact`, and Muon, on one CPU thread. Exits with 1 if a target is missed.

On tensors of one element, all the time is the Python before the kernels. A GPU has to wait for just that.

Last measured, as the median of three runs. The first three rows have groups, a clip and `ema`, on 400 tensors:

    fused AdamW, to Paddle's with the clip                0.39 ms   0.064   target 0.06, missed
    fused Momentum, the same                              0.38 ms   0.072   target 0.07, missed
    all of Run's update, to Paddle's AdamW with the clip  0.90 ms   0.135   target 0.1, missed
    fused AdamW on 1,000 of 64 x 64, to PyTorch's fused    3.9 ms   0.68    target 0.6, missed
    Muon without its products, to plain Paddle ops          42 ms   0.06    target 0.5
    the same, fused                                         17 ms   0.03    target 0.5

The first four make 20 steps in a row; with cold caches, a step on the tiny tensors takes about twice as long. Most of
that time goes into asking Paddle about each tensor and its gradient, which raw pointers require. `Run` also clears each
gradient. Muon has two layers of BERT-base.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

from support import HEADER, MODELS, Shapes, Step, median_seconds, model_of, report, seconds_of, torch_adamw  # isort: skip
import numpy as np
import paddle

import paddle_lr
from paddle_lr.paddle_internals.ops import sum_of_squares

TINY: Shapes = [(1, 1), (1,)] * 200
# Those of two of BERT-base's twelve layers. The products for all would take a minute a step.
MATRICES: Shapes = [*[(768, 768)] * 4, (768, 3072), (3072, 768)] * 2
MANY_ROUNDS = 400
# Steps in a row. The first of each finds the caches cold, as a step after a large model's backward pass does.
BURST = 20
Seconds = dict[str, float]


def config_of(name: str) -> dict[str, Any]:
    section = {
        "name": name,
        "fused": True,
        "learning_rate": {"name": "WarmupCosine", "learning_rate": 1e-3, "warmup": "5%"},
        "weight_decay": 0.01,
        "one_dim_param_no_weight_decay": True,
        "grad_clip": {"name": "ClipGradByGlobalNorm", "value": 1.0},
        "ema": {"decay": 0.999},
        "groups": {"head": {"params": "3??", "learning_rate": {"ref": "default", "scale": 10}}},
    }
    return {"max_steps": 10_000, "OPTIMIZER": section}


def paddles_step(name: str) -> Step:
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    return getattr(paddle.optimizer, name)(parameters=model_of(TINY).parameters(), grad_clip=clip).step


def tiny_tensors(name: str) -> Seconds:
    optimizer, scheduler = paddle_lr.from_config(config_of(name), model_of(TINY))

    def step() -> None:
        optimizer.step()
        scheduler.step()

    return median_seconds({"ours": step, "peer": paddles_step(name)}, MANY_ROUNDS // BURST, BURST)


@contextlib.contextmanager
def clocked(holder: Any, *names: str) -> Iterator[list[float]]:
    """List the seconds of each call of these functions."""
    seconds: list[float] = []

    def with_clock(function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return timed

    with contextlib.ExitStack() as stack:
        for name in filter(partial(hasattr, holder), names):
            stack.enter_context(mock.patch.object(holder, name, with_clock(getattr(holder, name))))
        yield seconds


def whole_update() -> Seconds:
    """All of `run.backward`, less the backward pass. That includes clearing the gradients, and the progress bar."""
    model = model_of(TINY)
    loader = paddle_lr.create_dataloader(np.ones((MANY_ROUNDS, 1), "float32"))
    peer = paddles_step("AdamW")
    ours = []
    theirs = []
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        run = paddle_lr.Run({**config_of("AdamW"), "max_steps": MANY_ROUNDS}, model, loader)
        with clocked(paddle.Tensor, "backward") as passes:
            for _ in run:
                loss = paddle.add_n([tensor.sum() for tensor in model])
                ours.append(seconds_of(partial(run.backward, loss)) - passes[-1])
                if len(ours) % BURST == 0:
                    theirs += [seconds_of(peer) for _ in range(BURST)]
    return {"ours": statistics.median(ours), "peer": statistics.median(theirs)}


def beside_torch() -> Seconds | None:
    if not find_spec("torch"):
        return None
    shapes = MODELS["1,000 small"]
    ours = paddle_lr.AdamW(parameters=model_of(shapes).parameters(), fused=True)
    return median_seconds({"ours": ours.step, "peer": torch_adamw(shapes)}, burst=BURST)


def compact() -> Seconds:
    shapes = MODELS["BERT-base"]
    ours = paddle_lr.AdamW(parameters=model_of(shapes, "bfloat16").parameters(), fused=True, compact=True)
    peer = paddle_lr.AdamW(parameters=model_of(shapes).parameters(), fused=True)
    return median_seconds({"ours": ours.step, "peer": peer.step})


def plain_muon(weights: list[paddle.Tensor]) -> Step:
    """Return Muon's step for matrices, with each formula as plain arithmetic on stacks of one shape."""
    momenta = {weight: paddle.zeros_like(weight) for weight in weights}
    batches = []
    for shape in {tuple(weight.shape) for weight in weights}:
        alike = [weight for weight in weights if tuple(weight.shape) == shape]
        height = 2**24 // (shape[0] * shape[1])
        batches += [alike[first : first + height] for first in range(0, len(alike), height)]

    @paddle.no_grad()
    def step() -> None:
        for batch in batches:
            g = paddle.stack([weight.grad for weight in batch])
            m = 0.95 * paddle.stack([momenta[weight] for weight in batch]) + 0.05 * g
            x = 0.95 * m + 0.05 * g
            x = x / paddle.concat([sum_of_squares(matrix) for matrix in x.unbind()]).sqrt().reshape([-1, 1, 1])
            is_tall = x.shape[1] > x.shape[2]
            for _ in range(5):
                gram = paddle.matmul(x, x, is_tall, not is_tall)
                factor = -4.775 * gram + 2.0315 * paddle.matmul(gram, gram)
                x = 3.4445 * x + (paddle.matmul(x, factor) if is_tall else paddle.matmul(factor, x))
            for weight, momentum, direction in zip(batch, m.unbind(), x.unbind()):
                paddle.assign(momentum, momenta[weight])
                weight.scale_(0.999).subtract_(1e-3 * direction)

    return step


def muon(is_fused: bool) -> Seconds:
    """The time within the calls that multiply matrices is left out."""
    ours = paddle_lr.Muon(parameters=model_of(MATRICES).parameters(), fused=is_fused)
    steps = {"ours": ours.step, "peer": plain_muon(model_of(MATRICES).parameters())}
    seconds = {}
    for name, step in list(steps.items()) * 2:  # The first round warms up.
        with clocked(paddle, "matmul", "baddbmm") as products:
            seconds[name] = seconds_of(step) - sum(products)
    return seconds


ROWS: dict[str, tuple[str, Callable[[], Seconds | None], float]] = {
    "adamw": ("AdamW, 400 tiny; Paddle's", partial(tiny_tensors, "AdamW"), 0.06),
    "momentum": ("Momentum, 400 tiny; Paddle's", partial(tiny_tensors, "Momentum"), 0.07),
    "run": ("Run's update, 400 tiny; Paddle's AdamW", whole_update, 0.1),
    "torch": ("AdamW, 1,000 small; PyTorch's fused", beside_torch, 0.6),
    "compact": ("Compact AdamW, BERT-base; float32", compact, 0.8),
    "muon": ("Muon without products; plain ops", partial(muon, False), 0.5),
    "fused-muon": ("The same, fused", partial(muon, True), 0.5),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    paddle.set_device("cpu")
    print(HEADER)
    missed = False
    for label, measure, target in map(ROWS.__getitem__, parser.parse_args().rows):
        seconds = measure()
        if seconds is None:
            print(f"{label}: PyTorch is not installed")
        else:
            missed |= report(label, seconds, target)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
