"""The time of a step of our optimizers. Exits with 1 if a target is missed.

On the CPU the peers are Paddle's own optimizers, on one thread. Beside AdamW stand the memory's floor, and PyTorch's
fused AdamW if it is installed.
On a GPU, where CuPy sees one, the floor is the bytes that a step must move, at the bandwidth of a copy.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import paddle_lr  # isort: skip  It must come before Paddle 2.6.
import numba
import numpy as np
import paddle

from paddle_lr.optim.kernels import arguments
from paddle_lr.optim.rules import adamw, lamb, lars, lion, schedule_free

Shapes = list[tuple[int, ...]]
Step = Callable[[], Any]
ROUNDS = 7
# For large and for small tensors.
TARGETS = {
    "fused AdamW": (0.4, 0.5),
    "with a clip": (0.33, 0.3),
    "fused Lamb": (0.2, 0.35),
    "fused EMA": (0.25, 0.6),
    "default LARS": (1.25, 1.0),
    "fused LARS": (0.8, 0.35),
}
GPU_TARGET = 1.25


def resnet50() -> Shapes:
    convolutions = [(64, 3, 7, 7)]
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        convolutions.append((4 * width, inputs, 1, 1))
        for _ in range(blocks):
            convolutions += [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            inputs = 4 * width
    with_norms: Shapes = [shape for kernel in convolutions for shape in (kernel, kernel[:1], kernel[:1])]
    return [*with_norms, (2048, 1000), (1000,)]


def bert_base() -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return [(inputs, outputs), (outputs,)]

    norm: Shapes = [(768,), (768,)]
    layer = linear(768, 768) * 4 + norm + linear(768, 3072) + linear(3072, 768) + norm
    return [(30522, 768), (512, 768), (2, 768), *norm, *layer * 12, *linear(768, 768)]


MODELS: dict[str, Shapes] = {"ResNet-50": resnet50(), "BERT-base": bert_base(), "1,000 small": [(64, 64)] * 1000}


def median_seconds(runs: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS) -> dict[str, float]:
    """The runs take turns, so that all meet the same machine. The first two rounds warm up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 2):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def model_of(shapes: Shapes) -> paddle.nn.ParameterList:
    uniform = paddle.nn.initializer.Uniform(-1, 1)
    tensors = [paddle.create_parameter(shape, "float32", default_initializer=uniform) for shape in shapes]
    for tensor in tensors:
        (tensor * paddle.rand(tensor.shape)).sum().backward()
    return paddle.nn.ParameterList(tensors)


def plain_ema(model: paddle.nn.Layer, decay: float = 0.9999) -> Step:
    weights = model.parameters()
    averages = [weight.detach().clone() for weight in weights]

    @paddle.no_grad()
    def update() -> None:
        for index, weight in enumerate(weights):
            averages[index] = decay * averages[index] + (1 - decay) * weight

    return update


def torch_adamw(shapes: Shapes, clips: bool) -> Step:
    import torch

    torch.set_num_threads(1)
    tensors = [torch.rand(shape, requires_grad=True) for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.rand(tensor.shape)
    optimizer = torch.optim.AdamW(tensors, fused=True)
    return lambda: (clips and torch.nn.utils.clip_grad_norm_(tensors, 1.0), optimizer.step())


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


def on_cpu(model: str, rows: list[str]) -> Iterator[tuple[str, dict[str, float], float]]:
    paddle.set_device("cpu")
    for row in rows:
        yield row, median_seconds(steps_for(row, MODELS[model])), TARGETS[row][model == "1,000 small"]


def on_gpu(model: str, _: list[str], repeats: int = 50) -> Iterator[tuple[str, dict[str, float], float]]:
    """Time the kernels alone, on CuPy's arrays. So Paddle's build for the CPU will do."""
    import cupy

    from paddle_lr.optim.kernels.cuda import Launcher

    sizes = [math.prod(shape) for shape in MODELS[model]]
    launcher = Launcher(0, cupy.cuda.get_current_stream().ptr)
    source, copy = (cupy.zeros(2**28, "float32") for _ in range(2))

    def repeated(launch: Step) -> None:
        with launcher.active():
            for _ in range(repeats):
                launch()
        cupy.cuda.Device().synchronize()

    for module in (adamw, lamb, lars, lion, schedule_free):
        formula = module.FORMULA
        columns = [arguments.GRADIENT, arguments.PARAMETER, *range(arguments.STATES, arguments.COLUMNS)]
        tensors = [[cupy.random.rand(size, dtype="float32") for _ in range(2 + len(formula.states))] for size in sizes]
        table = np.zeros((len(sizes), arguments.COLUMNS), np.int64)
        table[:, columns[: len(tensors[0])]] = [[array.data.ptr for array in row] for row in tensors]
        table[:, arguments.SIZE] = sizes
        table[:, arguments.ADAPTS] = bool(formula.trust)
        layout = arguments.Layout("float32", "float32")
        launch = arguments.Launch(formula, layout, table, np.full((len(sizes), formula.width), 0.01))
        copying = partial(copy.data.copy_from_device_async, source.data, source.nbytes)
        seconds = median_seconds(
            {"step": partial(repeated, partial(launcher.step, launch, 1.0, 0.0)), "copy": partial(repeated, copying)}
        )
        # A step reads every tensor, and writes all but the gradient. Norms take another reading.
        passes = 2 * len(tensors[0]) - 1 + {lars: 2, lamb: 4}.get(module, 0)
        floor = 4 * passes * sum(sizes) * seconds["copy"] / (2 * source.nbytes * repeats)
        yield (
            f"CUDA {module.__name__.rpartition('.')[2]}",
            {"ours": seconds["step"] / repeats, "peer": floor},
            GPU_TARGET,
        )


def has_gpu() -> bool:
    return find_spec("cupy") is not None and __import__("cupy").cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-only", action="store_true")
    parser.add_argument("--rows", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    missed = False
    devices: list[Any] = [] if args.gpu_only else [on_cpu]
    if args.gpu_only or has_gpu():
        devices.append(on_gpu)
    print(f"{'shapes':14}{'step':20}{'ms':>9}{'peer or floor':>15}{'ratio':>8}{'target':>8}  others")
    for model in args.models:
        for row, seconds, target in (found for device in devices for found in device(model, args.rows)):
            ratio = seconds["ours"] / seconds["peer"]
            missed |= ratio > target
            figures = f"{seconds['ours'] * 1e3:9.2f}{seconds['peer'] * 1e3:15.2f}{ratio:8.2f}{target:8.2f}"
            for other in sorted(seconds.keys() - {"ours", "peer"}):
                figures += f"  {seconds['ours'] / seconds[other]:.2f} of {other}"
            mark = "  MISSED" if ratio > target else ""
            print(f"{model:14}{row:20}{figures}{mark}", flush=True)
    if on_gpu not in devices:
        print("No GPU with CuPy here: the CUDA kernels did not run.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
