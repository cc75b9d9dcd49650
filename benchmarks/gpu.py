"""The time of a whole step on a GPU, with the Python before it. Exits with 1 if a target is missed.

The peer is PyTorch's fused AdamW in float32, if it is installed. Beside it stands the floor: the bytes that a step must
move, at the bandwidth of a copy.

It needs CuPy. If Paddle sees no GPU, its CPU tensors stand in: the host does all its usual work for them, and each
launch gets the addresses of CuPy's arrays in place of theirs.

Today's code has not been timed. On an H100, a prototype that kept its plan, as the update now does, took 0.27 ms for
ResNet-50, 1.06 for BERT-base, 11.6 for Llama-1B and 0.54 for 1,000 of 64 x 64. One with the format of `compact` took
0.43 of PyTorch's time on 2^30 elements. With it, a transformer of 19M parameters ended at the same loss as with float32
masters and moments: 0.740 after pre-training and 0.567 after fine-tuning.
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

from support import HEADER, MODELS, Shapes, Step, median_seconds, model_of, report, torch_adamw  # isort: skip
import numpy as np
import paddle

import paddle_lr
from paddle_lr.optim.engine import backends, proof
from paddle_lr.optim.kernels import arguments as columns

REPEATS = 20


class Row(NamedTuple):
    """`moved` is the bytes that a step must read and write for each element."""

    build: Callable[..., Any]
    moved: int
    dtype: str = "float32"
    clips: bool = False


ROWS = {
    "AdamW": Row(paddle_lr.AdamW, 28),
    "AdamW with a clip": Row(partial(paddle_lr.AdamW, grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0)), 32, clips=True),
    "compact AdamW": Row(partial(paddle_lr.AdamW, compact=True), 14, "bfloat16"),
    "Momentum": Row(paddle_lr.Momentum, 20),
    "LARS": Row(partial(paddle_lr.LARS, 0.1, weight_decay=1e-4, exclude_1d=False), 28),
    "Lamb": Row(paddle_lr.Lamb, 44),
    "Lion": Row(paddle_lr.Lion, 20),
    "ScheduleFreeAdamW": Row(paddle_lr.ScheduleFreeAdamW, 28),
}
# PyTorch's kernel is at the floor of a large float32 model too, so only `compact` can halve its time there.
TARGETS = {("ResNet-50", "AdamW"): 0.5, ("1,000 small", "AdamW"): 0.5, ("BERT-base", "compact AdamW"): 0.5}


class StandIn:
    """A launcher whose tables point to arrays on the GPU, one for each of Paddle's tensors on the CPU."""

    def __init__(self, cupy: Any, launcher: Any) -> None:
        self._cupy = cupy
        self._launcher = launcher
        self._arrays: dict[int, Any] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self.active = launcher.active
        self.zeros = launcher.zeros
        self.address_of = launcher.address_of

    def step(self, launch: columns.Launch, shared: columns.Shared) -> None:
        self._launcher.step(launch._replace(table=self._on_gpu(launch.table)), shared)

    def add_gradient_squares(self, dtype: str, table: np.ndarray, totals: int) -> None:
        self._launcher.add_gradient_squares(dtype, self._on_gpu(table), totals)

    def _on_gpu(self, table: np.ndarray) -> np.ndarray:
        if id(table) not in self._tables:  # The optimizer keeps its tables.
            moved = table.copy()
            for row in moved:
                size = row[columns.SIZE]
                row[columns.GRADIENT :] = [address and self._twin(address, size) for address in row[columns.GRADIENT :]]
            self._tables[id(table)] = moved
        return self._tables[id(table)]

    def _twin(self, address: int, size: int) -> int:
        if address not in self._arrays:  # These bits are an ordinary number in float32, and in both bfloat16 halves.
            self._arrays[address] = self._cupy.full(int(size), 0x3F003F00, "uint32")
        return self._launcher.address_of(self._arrays[address])


def repeated(cupy: Any, step: Step) -> None:
    for _ in range(REPEATS):
        step()
    cupy.cuda.Device().synchronize()


def seconds_per_byte(cupy: Any) -> float:
    source, copy = (cupy.zeros(2**28, "float32") for _ in range(2))
    copying = partial(copy.data.copy_from_device_async, source.data, source.nbytes)
    return median_seconds({"copy": partial(repeated, cupy, copying)})["copy"] / (2 * source.nbytes * REPEATS)


def whole_step(cupy: Any, row: Row, shapes: Shapes, has_torch: bool) -> dict[str, float]:
    if paddle.get_device().startswith("gpu"):
        standing_in: Any = nullcontext()
        proving: Any = nullcontext()
    else:
        launcher = import_module("paddle_lr.optim.kernels.cuda").Launcher(0, cupy.cuda.get_current_stream().ptr)
        stand_in = StandIn(cupy, launcher)
        standing_in = mock.patch.object(backends, "backend_for", lambda _: stand_in)
        proving = mock.patch.object(proof, "prove", lambda *_, **__: None)  # Paddle's tensors do not move.
    with standing_in, proving:
        steps = {"ours": row.build(parameters=model_of(shapes, row.dtype).parameters(), fused=True).step}
        if has_torch:
            steps["peer"] = torch_adamw(shapes, row.clips, "cuda")
        seconds = median_seconds({name: partial(repeated, cupy, step) for name, step in steps.items()})
    return {name: total / REPEATS for name, total in seconds.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    cupy: Any = find_spec("cupy") and import_module("cupy")
    if not cupy or not cupy.cuda.is_available():
        print("No GPU with CuPy here: the CUDA kernels did not run.")
        return 0
    has_torch = bool(find_spec("torch")) and import_module("torch").cuda.is_available()
    byte = seconds_per_byte(cupy)
    print(HEADER if has_torch else f"PyTorch is missing or sees no GPU, so the peer is the floor.\n{HEADER}")
    missed = False
    for model in args.models:
        for name in args.rows:
            seconds = whole_step(cupy, ROWS[name], MODELS[model], has_torch)
            seconds["floor" if has_torch else "peer"] = ROWS[name].moved * sum(map(math.prod, MODELS[model])) * byte
            missed |= report(f"{model:14}{name}", seconds, TARGETS.get((model, name)) if has_torch else None)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
