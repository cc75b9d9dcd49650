"""What groups cost, against the same optimizer without them in the same run. Exits with 1 if a target is missed."""

from __future__ import annotations

import os
import sys
import time
import timeit
from typing import Any, Callable

os.environ["OMP_NUM_THREADS"] = "1"
import paddle

import paddle_lr

TENSORS, GROUPS, ROUNDS = 200, 14, 60
MOST_AGAINST_PLAIN = 1.15
MOST_GROWTH_A_REF = 1.5  # From 1,000 refs to 4,000. Quadratic time would give 4.
RATE = {"name": "WarmupCosine", "learning_rate": 1e-3, "warmup": "5%"}


def model_of(groups: int, tensors: int, shape: list[int]) -> paddle.nn.Layer:
    counts = [len(range(group, tensors, groups)) for group in range(groups)]
    lists = (paddle.nn.ParameterList([paddle.create_parameter(shape, "float32") for _ in range(n)]) for n in counts)
    model = paddle.nn.LayerList(lists)
    for parameter in model.parameters():
        parameter.sum().backward()
    return model


def chained_groups(count: int) -> dict[str, Any]:
    """Each group has a rate of its own, and refers to one that is written after it."""
    targets = [*(f"g{index}" for index in range(1, count)), "default"]
    return {
        f"g{index}": {
            "params": f"{index}.*",
            "learning_rate": {"ref": ref, "scale": 0.999},
            "weight_decay": index % 3 / 50 + 0.01,
        }
        for index, ref in enumerate(targets)
    }


def stepper(name: str, model: paddle.nn.Layer, groups: dict[str, Any] | None) -> Callable[[], None]:
    section = {"name": name, "weight_decay": 0.01, "learning_rate": RATE, "groups": groups}
    optimizer, scheduler = paddle_lr.from_config({"OPTIMIZER": section}, model, 100, epochs=10)

    def step() -> None:
        optimizer.step()
        scheduler.step()

    return step


def against_plain(name: str) -> float:
    steps = [stepper(name, model_of(GROUPS, TENSORS, [64, 64]), groups) for groups in (None, chained_groups(GROUPS))]
    plain, grouped = map(min, zip(*([timeit.timeit(step, number=2) for step in steps] for _ in range(ROUNDS))))
    return grouped / plain


def chain_seconds(count: int) -> tuple[float, float]:
    model, groups = model_of(count, count, [1]), chained_groups(count)
    start = time.perf_counter()
    step = stepper("SGD", model, groups)
    return time.perf_counter() - start, min(timeit.repeat(step, number=1, repeat=10))


def main() -> int:
    missed = False
    for name in ("SGD", "Momentum", "Adam", "AdamW", "RMSProp", "Lamb", "LARS"):
        ratio = against_plain(name)
        missed |= ratio > MOST_AGAINST_PLAIN
        print(f"{name:10}{GROUPS} groups against none: {ratio:.2f}{'  MISSED' * (ratio > MOST_AGAINST_PLAIN)}")
    for what, short, long in zip(("build", "step"), chain_seconds(1000), chain_seconds(4000)):
        growth = long / short / 4
        missed |= growth > MOST_GROWTH_A_REF
        print(f"{what:10}1,000 refs: {short * 1e3:.0f} ms; time a ref at 4,000 against that: {growth:.2f}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
