"""Training on digits at the suggestion of `find_lr`, against a grid. Exits with 1 if it is 2 points worse.

With a path, it also saves the plot of Adam's first range test there.
"""

from __future__ import annotations

import statistics
import sys
from typing import Any

import numpy as np
import paddle
from sklearn.datasets import load_digits

import paddle_lr

SEEDS = (10, 11, 12)
EPOCHS = 10
BATCH_SIZE = 64
TRAIN_SIZE = 1280
GRID = (10 ** np.arange(-3.5, 0.6, 0.5)).tolist()
LOSS = paddle.nn.CrossEntropyLoss()


def digits() -> tuple[list[Any], Any]:
    """Return the training batches, and the other images."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(1).permutation(len(images))
    tensors = paddle.to_tensor(images[order] / 16, "float32"), paddle.to_tensor(labels[order], "int64")
    batches = [[tensor[first : first + BATCH_SIZE] for tensor in tensors] for first in range(0, TRAIN_SIZE, BATCH_SIZE)]
    return batches, [tensor[TRAIN_SIZE:] for tensor in tensors]


def new_run(name: str, rate: float, seed: int) -> tuple[Any, Any]:
    paddle_lr.set_seed(seed)
    model = paddle.nn.Sequential(paddle.nn.Linear(64, 64), paddle.nn.ReLU(), paddle.nn.Linear(64, 10))
    return model, paddle_lr.build_optimizer({"name": name}, rate, model)


def accuracy(name: str, rate: float, seed: int, batches: list[Any], test: Any) -> float:
    model, optimizer = new_run(name, rate, seed)
    for images, labels in batches * EPOCHS:
        LOSS(model(images), labels).backward()
        paddle_lr.apply_update(optimizer)
    return float((model(test[0]).argmax(axis=1) == test[1]).numpy().mean())


def main() -> int:
    batches, test = digits()
    gaps = []
    for name in ("SGD", "Momentum", "Adam", "RMSProp"):
        results = [paddle_lr.find_lr(*new_run(name, 0.1, seed), batches, LOSS, progress=False) for seed in SEEDS]
        rates = [result.suggestion or 0.0 for result in results]
        found = statistics.mean(accuracy(name, rate, seed, batches, test) for rate, seed in zip(rates, SEEDS))
        grid = [(statistics.mean(accuracy(name, rate, seed, batches, test) for seed in SEEDS), rate) for rate in GRID]
        best, at = max(grid)
        print(f"{name}: {found:.3f} at {min(rates):.2g} to {max(rates):.2g}; the grid's best is {best:.3f} at {at:.2g}")
        gaps.append(best - found)
        if name == "Adam" and sys.argv[1:]:
            results[0].plot(sys.argv[1])
    return int(max(gaps) > 0.02)


if __name__ == "__main__":
    sys.exit(main())
