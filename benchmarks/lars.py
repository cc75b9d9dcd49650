"""The time of a LARS step. Exits with 1 if a target is missed.

On the CPU the peer is Paddle's `LarsMomentumOptimizer`, on one thread. On a GPU, where CuPy sees one, the floor is
28 bytes an element at the bandwidth of a copy. `--gpu-only` needs no Paddle.
"""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import numpy as np

from paddle_lr.optim.kernels.arguments import Layout, Rule

Shapes = list[tuple[int, ...]]
ROUNDS = 15
BYTES_AN_ELEMENT = 28  # Read w and g for the norms; then read w, g and v, and write w and v.
TARGETS = {"default": (1.25, 1.0), "fused": (0.8, 0.35), "CUDA": (1.25, 1.5)}  # For large and for small tensors.


def resnet50() -> Shapes:
    convolutions, inputs = [(64, 3, 7, 7)], 64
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


def on_cpu(shapes: Shapes) -> Iterator[tuple[str, float, float]]:
    import paddle

    from paddle_lr import LARS

    def parameters() -> list[Any]:
        tensors = [paddle.create_parameter(shape, "float32", default_initializer=uniform) for shape in shapes]
        for tensor in tensors:
            (tensor * paddle.rand(tensor.shape)).sum().backward()
        return tensors

    paddle.set_device("cpu")
    uniform = paddle.nn.initializer.Uniform(-1, 1)
    # The peer adapts and decays every tensor, so ours do too.
    options = {"weight_decay": 1e-4, "exclude_1d": False}
    optimizers = {
        "peer": paddle.incubate.optimizer.LarsMomentumOptimizer(0.1, 0.9, 0.001, 1e-4, parameters()),
        "default": LARS(0.1, 0.9, parameters(), **options),  # type: ignore[arg-type]
        "fused": LARS(0.1, 0.9, parameters(), fused=True, **options),  # type: ignore[arg-type]
    }
    seconds = median_seconds({name: optimizer.step for name, optimizer in optimizers.items()})
    for name in ("default", "fused"):
        yield name, seconds[name], seconds["peer"]


def on_gpu(shapes: Shapes, steps: int = 50) -> Iterator[tuple[str, float, float]]:
    import cupy

    from paddle_lr.optim.kernels.cuda import Launcher

    sizes = [math.prod(shape) for shape in shapes]
    tensors = [[cupy.random.rand(size, dtype="float32") for _ in range(3)] for size in sizes]
    table = np.array([[*(array.data.ptr for array in row), 0, row[0].size] for row in tensors], np.int64)
    settings = np.tile([0.1, 0.9, 1e-4, 1.0], (len(sizes), 1))
    launcher, source = Launcher(0, cupy.cuda.get_current_stream().ptr), cupy.zeros(2**28, "float32")
    copy = cupy.empty_like(source)

    def repeated(launch: Callable[[], Any]) -> Callable[[], None]:
        def run() -> None:
            for _ in range(steps):
                launch()
            cupy.cuda.Device().synchronize()

        return run

    rule, layout = Rule(0.001, 0.0, 1.0), Layout("float32", "float32", has_master=False)
    seconds = median_seconds(
        {
            "step": repeated(lambda: launcher.step(rule, layout, table, settings)),
            "copy": repeated(lambda: copy.data.copy_from_device_async(source.data, source.nbytes)),
        }
    )
    bandwidth = 2 * source.nbytes * steps / seconds["copy"]
    yield "CUDA", seconds["step"] / steps, BYTES_AN_ELEMENT * sum(sizes) / bandwidth


def has_gpu() -> bool:
    return find_spec("cupy") is not None and __import__("cupy").cuda.is_available()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-only", action="store_true")
    os.environ["OMP_NUM_THREADS"] = "1"
    devices: list[Any] = [on_gpu] if parser.parse_args().gpu_only else [on_cpu, on_gpu] if has_gpu() else [on_cpu]
    print(f"{'shapes':14}{'path':10}{'ms':>9}{'peer or floor':>15}{'ratio':>8}{'target':>8}")
    missed = False
    for model, shapes in MODELS.items():
        for path, seconds, reference in (row for device in devices for row in device(shapes)):
            ratio, target = seconds / reference, TARGETS[path][model == "1,000 small"]
            missed |= ratio > target
            figures = f"{seconds * 1e3:9.2f}{reference * 1e3:15.2f}{ratio:8.2f}{target:8.2f}"
            print(f"{model:14}{path:10}{figures}{'  MISSED' * (ratio > target)}", flush=True)
    if on_gpu not in devices:
        print("No GPU with CuPy here: the CUDA kernels did not run.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
