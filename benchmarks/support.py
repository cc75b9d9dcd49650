"""What the benchmarks of optimizers share: models, a clock and PyTorch's step. Import it before Paddle."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

os.environ["OMP_NUM_THREADS"] = "1"

import paddle_lr  # isort: skip  # noqa: F401  It must come before Paddle 2.6.
import paddle

Shapes = list[tuple[int, ...]]
Step = Callable[[], Any]
ROUNDS = 7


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


def seconds_of(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def median_seconds(runs: Mapping[str, Callable[[], Any]], rounds: int = ROUNDS, burst: int = 1) -> dict[str, float]:
    """The runs take turns, with `burst` calls each, so that all meet the same machine. The first two rounds warm up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 2):
        for name, run in runs.items():
            times[name] += [seconds_of(run) for _ in range(burst)]
    return {name: statistics.median(seconds[2 * burst :]) for name, seconds in times.items()}


def model_of(shapes: Shapes, dtype: str = "float32") -> paddle.nn.ParameterList:
    """Return parameters that have gradients."""
    uniform = paddle.nn.initializer.Uniform(-1, 1)
    model = paddle.nn.ParameterList(
        paddle.create_parameter(shape, "float32", default_initializer=uniform) for shape in shapes
    )
    model.to(dtype=dtype)
    for tensor in model:
        (tensor.astype("float32") * paddle.rand(tensor.shape)).sum().backward()
    return model


def torch_adamw(shapes: Shapes, clips: bool = False, device: str = "cpu") -> Step:
    import torch

    torch.set_num_threads(1)
    tensors = [torch.rand(shape, requires_grad=True, device=device) for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.rand_like(tensor)
    optimizer = torch.optim.AdamW(tensors, fused=True)
    return lambda: (clips and torch.nn.utils.clip_grad_norm_(tensors, 1.0), optimizer.step())


def report(label: str, seconds: Mapping[str, float], target: float | None) -> bool:
    """Print `ours` beside `peer` and any others, and say whether the target is missed."""
    ratio = seconds["ours"] / seconds["peer"]
    is_missed = target is not None and ratio > target
    figures = f"{seconds['ours'] * 1e3:10.2f}{seconds['peer'] * 1e3:10.2f}{ratio:8.3f}{target or '':>8}"
    for other in sorted(seconds.keys() - {"ours", "peer"}):
        figures += f"  {seconds['ours'] / seconds[other]:.2f} of {other}"
    print(f"{label:44}{figures}{'  MISSED' if is_missed else ''}", flush=True)
    return is_missed


HEADER = f"{'':44}{'ms':>10}{'peer':>10}{'ratio':>8}{'target':>8}"
