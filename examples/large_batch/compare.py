"""LARS beside Momentum on scikit-learn's digits, at growing batch sizes and a fixed number of epochs."""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import paddle_lr

HERE = Path(__file__).parent
CONFIGS = {"LARS": HERE / "lars.yaml", "Momentum": HERE / "momentum.yaml"}
RATE_MULTIPLES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 8, 16)
Split = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Split, Split, Split]:
    """Return 1,024 images to train on, 273 to choose the rate on, and 500 to report on."""
    images, labels = load_digits(return_X_y=True)
    x, rest_x, y, rest_y = train_test_split((images / 16).astype("float32"), labels, train_size=1024, random_state=0)
    return (x, y), (rest_x[:273], rest_y[:273]), (rest_x[273:], rest_y[273:])


def train(config: Any, multiple: float, batch_size: int, seed: int, data: Split) -> paddle.nn.Layer:
    config = copy.deepcopy(config)
    schedule = config["OPTIMIZER"]["learning_rate"]
    schedule["cosine_base_lr"] *= multiple
    paddle_lr.set_seed(seed)
    nn = paddle.nn
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    images, labels = data
    num_iters = math.ceil(len(labels) / batch_size)
    optimizer, scheduler = paddle_lr.from_config(config, model, num_iters)
    for _ in range(schedule["max_epoch"]):
        for batch in np.array_split(np.random.permutation(len(labels)), num_iters):
            logits = model(paddle.to_tensor(images[batch]))
            loss = nn.functional.cross_entropy(logits, paddle.to_tensor(labels[batch]))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            scheduler.step()
    return model


def accuracy(model: paddle.nn.Layer, data: Split) -> float:
    images, labels = data
    predictions = model(paddle.to_tensor(images)).numpy().argmax(axis=1)
    return float(np.mean(predictions == labels))


def plot(results: dict[str, np.ndarray], batch_sizes: list[int], output: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, accuracies in results.items():
        axes.plot(batch_sizes, 100 * accuracies.mean(axis=1), marker="o", label=name)
        axes.fill_between(batch_sizes, 100 * accuracies.min(axis=1), 100 * accuracies.max(axis=1), alpha=0.15)
    axes.set_xscale("log", base=2)
    axes.set_xticks(batch_sizes, map(str, batch_sizes))
    axes.set(xlabel="Batch size", ylabel="Test accuracy (%)", title="Digits: mean and range over seeds")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128, 256, 512, 1024])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--output", type=Path, default=Path("large_batch.png"))
    args = parser.parse_args()
    if min(args.batch_sizes) < 1:
        parser.error("batch sizes must be at least 1")
    training, validation, test = digits()
    results = {}
    for name, path in CONFIGS.items():
        config = paddle_lr.load_config(path)
        rows = []
        for size in args.batch_sizes:
            scores = {}
            for multiple in RATE_MULTIPLES:
                model = train(config, multiple, size, args.seeds[0], training)
                scores[multiple] = accuracy(model, validation)
            best = max(scores, key=scores.__getitem__)
            rows.append([accuracy(train(config, best, size, seed, training), test) for seed in args.seeds])
            print(f"{name}, batch {size}: accuracy {np.mean(rows[-1]):.3f} at {best:g} times the rate", flush=True)
        results[name] = np.array(rows)
    plot(results, args.batch_sizes, args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
