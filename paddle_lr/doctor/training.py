"""One small training, in a plain loop for reference, and in `Run`."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..builders.section import from_config
from ..data.loader import create_dataloader
from ..distributed import ranks
from ..optim.apply_update import apply_update
from ..optim.averaged_weights import averaged_weights
from ..paddle_internals.dtypes import numbers_of
from ..run.run import Run
from ..run.seeding import set_seed

_SAMPLES_OF_A_RANK = 4
# The matrix is larger than a kernel's chunk, and no size is a multiple of one.
_SHAPES = ([131, 129], [129])
# About the norm of each update's gradient. The clip takes some and not others, so it hides no wrong factor.
_NORMS = (3.0, 0.2, 0.6, 5.0, 0.1, 0.4)
UPDATES = len(_NORMS)


@dataclass(frozen=True)
class Case:
    """With `overflows`, a scaler must skip one extra batch."""

    keys: Mapping[str, Any]
    dtype: str = "float32"
    overflows: bool = False
    dropout: float = 0

    def config(self) -> dict[str, Any]:
        rate = {"name": "WarmupLinear", "learning_rate": 0.02, "warmup": 0}
        clip = {"name": "ClipGradByGlobalNorm", "value": 1.0}
        section = {"learning_rate": rate, "weight_decay": 0.5, "grad_clip": clip, "ema": {"decay": 0.5}, **self.keys}
        return {"max_steps": UPDATES, "OPTIMIZER": section}


class Model(nn.Layer):
    """It has no matrix product, which a GPU would round. So any difference is the optimizer's."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self._dropout = case.dropout
        initializers = map(nn.initializer.Assign, start_values())
        self.weight, self.bias = (
            self.create_parameter(shape, default_initializer=initializer)
            for shape, initializer in zip(_SHAPES, initializers)
        )
        self.to(dtype=case.dtype)

    def forward(self, samples: paddle.Tensor, update: int) -> paddle.Tensor:
        """The gradient has other signs in each update, so an optimizer's moments matter."""
        outputs = samples * self.weight.astype("float32") + self.bias.astype("float32")
        direction = np.random.default_rng(update).normal(size=_SHAPES[0]).astype("float32")
        direction *= _NORMS[update] / np.linalg.norm(direction) / 1.5
        return (nn.functional.dropout(outputs, self._dropout) * paddle.to_tensor(direction)).mean(0).sum()


def start_values() -> list[np.ndarray]:
    """They are exact in 16 bits."""
    generator = np.random.default_rng(0)
    return [generator.integers(-64, 64, shape).astype("float32") / 256 for shape in _SHAPES]


def _samples() -> np.ndarray:
    """Each update takes all of them."""
    count = _SAMPLES_OF_A_RANK * paddle.distributed.get_world_size()
    return np.random.default_rng(1).uniform(0.2, 2, [count, *_SHAPES[0]]).astype("float32")


def _movement(model: Model, optimizer: Any) -> np.ndarray:
    """Return how far the weights have moved, and then their average."""

    def moved() -> list[np.ndarray]:
        return [(numbers_of(tensor) - start).ravel() for tensor, start in zip(model.parameters(), start_values())]

    of_weights = moved()
    with averaged_weights(optimizer):
        return np.concatenate([*of_weights, *moved()])


def in_plain_loop(case: Case) -> np.ndarray:
    """Train in float32, in one process, without the fused kernels."""
    plain = Case({key: value for key, value in case.keys.items() if key != "fused"})
    model = Model(plain)
    optimizer, _ = from_config(plain.config(), model)
    batch = paddle.to_tensor(_samples())
    for update in range(UPDATES):
        model(batch, update).backward()
        apply_update(optimizer)
    return _movement(model, optimizer)


def in_run(case: Case, folder: str | None = None, stop: int | None = None, seed: int = 0) -> np.ndarray:
    """Train on the current device, with all ranks."""
    set_seed(seed)
    model = Model(case)
    wrapped = paddle.DataParallel(model) if ranks.are_connected() else model
    loader = create_dataloader(_samples(), "train", _SAMPLES_OF_A_RANK // 2, seed=0)
    scaler = paddle.amp.GradScaler(init_loss_scaling=128.0) if case.overflows else None
    with redirect_stdout(io.StringIO()):
        run = Run(case.config(), wrapped, loader, output_dir=folder, accumulate=2, scaler=scaler, progress=False)
    for index, batch in enumerate(run):
        with paddle.amp.auto_cast(enable=case.overflows):  # A scaler turns itself off without it.
            loss = wrapped(batch, run.step)
        run.backward(loss * math.inf if case.overflows and index == 2 else loss)
        if run.step == stop:
            run.stop()
    if scaler and scaler.is_enable() != (paddle.get_device() != "cpu"):
        raise RuntimeError("the GradScaler has turned itself off")
    return _movement(model, run.optimizer)
