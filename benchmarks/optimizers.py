"""The time of a step of our optimizers on one CPU thread. Exits with 1 if a target is missed.

The peers are Paddle's own optimizers. Beside AdamW stand the memory's floor, and PyTorch's fused AdamW if it is
installed. `gpu.py` does the same on a GPU.
"""

from __future__ import annotations

import argparse
import math
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

from support import HEADER, MODELS, Shapes, Step, median_seconds, model_of, report, torch_adamw  # isort: skip
import numba
import numpy as np
import paddle

import paddle_lr

# For large and for small tensors.
TARGETS = {
    "fused AdamW": (0.4, 0.5),
    "with a clip": (0.33, 0.3),
    "fused Lamb": (0.2, 0.35),
    "fused EMA": (0.25, 0.6),
    "default LARS": (1.2, 1.0),
    "fused LARS": (0.8, 0.35),
}


def plain_ema(model: paddle.nn.Layer, decay: float = 0.9999) -> Step:
    weights = model.parameters()
    averages = [weight.detach().clone() for weight in weights]

    @paddle.no_grad()
    def update() -> None:
        for index, weight in enumerate(weights):
            averages[index] = decay * averages[index] + (1 - decay) * weight

    return update


def memory_floor(shapes: Shapes) -> Step:
    """Return a step that reads and writes what AdamW must, in one loop with next to no arithmetic."""

    @numba.njit
    def touch(weight: np.ndarray, gradient: np.ndarray, first: np.ndarray, second: np.ndarray) -> None:
        for i, value in enumerate(gradient):
            weight[i] += value
            first[i] += value
            second[i] += value

    return partial(touch, *np.ones((4, sum(map(math.prod, shapes))), "float32"))


def steps_for(row: str, shapes: Shapes) -> dict[str, Step]:
    """Each has tensors of its own, so that none finds them in the cache."""

    def step(cls: Any, *args: Any, **options: Any) -> Step:
        return cls(*args, parameters=model_of(shapes).parameters(), **options).step

    if row == "fused EMA":
        return {"ours": paddle_lr.EMA(model_of(shapes), fused=True).update, "peer": plain_ema(model_of(shapes))}
    if row == "fused Lamb":
        return {"ours": step(paddle_lr.Lamb, fused=True), "peer": step(paddle.optimizer.Lamb)}
    if row.endswith("LARS"):  # The peer adapts and decays every tensor, so ours does too.
        ours = step(paddle_lr.LARS, 0.1, weight_decay=1e-4, exclude_1d=False, fused=row == "fused LARS")
        peer = paddle.incubate.optimizer.LarsMomentumOptimizer(0.1, 0.9, 0.001, 1e-4, model_of(shapes).parameters())
        return {"ours": ours, "peer": peer.step}
    clip = paddle.nn.ClipGradByGlobalNorm(1.0) if row == "with a clip" else None
    steps = {
        "ours": step(paddle_lr.AdamW, grad_clip=clip, fused=True),
        "peer": step(paddle.optimizer.AdamW, grad_clip=clip),
    }
    if clip is None:
        steps["floor"] = memory_floor(shapes)
    if find_spec("torch"):
        steps["torch"] = torch_adamw(shapes, clip is not None)
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    paddle.set_device("cpu")
    print(HEADER)
    missed = False
    for model in args.models:
        for row in args.rows:
            seconds = median_seconds(steps_for(row, MODELS[model]))
            missed |= report(f"{model:14}{row}", seconds, TARGETS[row][model == "1,000 small"])
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
