"""How soon each optimizer reaches the final validation loss of a tuned AdamW.

Each gets the same tuning: its file's learning rate, and a half and twice that, on a seed of their own. While the
best is at an edge, the next rate beyond it is tried too.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from train_model import HERE, train

import paddle_lr

NAMES = ("adamw", "muon", "schedule_free", "lion", "lamb")
TUNING_SEED = 100
MOST_RATES = 7


class Point(NamedTuple):
    """`seconds` leaves out the time of validation, and of the first update, which compiles a fused kernel."""

    updates: int
    seconds: float
    loss: float


def curve(config: Any, rate: float, seed: int) -> list[Point]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train(
            {**config, "OPTIMIZER": {**config["OPTIMIZER"], "peak_lr": rate}}, seed, output_dir=folder, progress=False
        )
        lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    observed = [line for line in lines if "eval/loss" in line]
    return [
        Point(line["step"], line["seconds"] - lines[0]["seconds"], line["eval/loss"] or np.nan) for line in observed
    ]


def tuned_rate(config: Any, most_rates: int) -> float:
    losses: dict[float, float] = {}
    best = config["OPTIMIZER"]["learning_rate"]["learning_rate"]
    while len(losses) < most_rates:
        untried = [rate for rate in (best, best / 2, best * 2) if rate not in losses]
        if not untried:
            break
        final_loss = curve(config, untried[0], TUNING_SEED)[-1].loss
        losses[untried[0]] = np.nan_to_num(final_loss, nan=np.inf)
        best = min(losses, key=losses.__getitem__)
    tried = ", ".join(f"{rate:g}: {losses[rate]:.3f}" for rate in sorted(losses))
    print(config["OPTIMIZER"]["name"], tried, flush=True)
    return best


def time_to_reach(goal: float, points: list[Point]) -> str:
    for point in points:
        if point.loss <= goal:
            return f"{point.updates} updates in {point.seconds:.1f} s"
    return "never"


def report(name: str, rate: float, curves: list[list[Point]], goals: list[float]) -> None:
    """Print one optimizer's results. Each seed has the goal that AdamW set with that seed."""
    reached = ", ".join(time_to_reach(goal, points) for goal, points in zip(goals, curves))
    finals = ", ".join(f"{points[-1].loss:.3f}" for points in curves)
    print(f"{name} at {rate:g}: final loss {finals}; reaches AdamW's after {reached}", flush=True)


def plot(results: dict[str, list[list[Point]]], output: Path) -> None:
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curves in results.items():
        updates, _, losses = np.array(curves).transpose(2, 0, 1)
        axes.plot(updates[0], losses.mean(axis=0), label=name)
        axes.fill_between(updates[0], losses.min(axis=0), losses.max(axis=0), alpha=0.15)
    axes.set(xlabel="Updates", ylabel="Validation loss (nats a byte)", title="Mean and range over seeds")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(output, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--max-steps", type=int, help="in place of the files' length; a multiple of 20")
    parser.add_argument("--most-rates", type=int, default=MOST_RATES, help="to try for each optimizer")
    parser.add_argument("--output", type=Path, default=Path("language_model.png"))
    args = parser.parse_args()
    results: dict[str, list[list[Point]]] = {}
    for file in NAMES:
        config = paddle_lr.load_config(HERE / f"{file}.yaml")
        config["max_steps"] = args.max_steps or config["max_steps"]
        name = config["OPTIMIZER"]["name"]
        rate = tuned_rate(config, args.most_rates)
        results[name] = [curve(config, rate, seed) for seed in args.seeds]
        report(name, rate, results[name], [points[-1].loss for points in results["AdamW"]])
    plot(results, args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
