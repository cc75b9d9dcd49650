"""What groups cost, against the same optimizer without them in the same run. Exits with 1 if a target is missed.

It also builds AdamW for 10,000 parameters in 1,000 groups. Last measured, against matching every name with `fnmatch`:

    encoder.7.*       0.35 s   0.09
    *r.7.*            0.34 s   0.08
    *enc*r.7.?.w*     1.06 s   0.28

From 1,000 such groups to 4,000, the time to build each grows 1.2 times, because each glob is looked for in all names.
"""

from __future__ import annotations

import fnmatch
import os
import statistics
import sys
import timeit
from functools import partial
from typing import Any, Callable

os.environ["OMP_NUM_THREADS"] = "1"
import paddle

import paddle_lr

TENSORS = 200
GROUPS = 14
ROUNDS = 60
MOST_AGAINST_PLAIN = 1.15
MOST_GROWTH_A_REF = 1.5  # From 1,000 refs to 4,000. Quadratic time would give 4.
MOST_BUILD_SECONDS = 2
DECAY = {"phases": [{"shape": "cosine", "from": 0.04, "to": 0.4}]}
RATE = {"name": "WarmupCosine", "learning_rate": 1e-3, "warmup": "5%"}


def linears(groups: int, tensors: int, width: int) -> paddle.nn.Layer:
    counts = [len(range(group, tensors, groups)) for group in range(groups)]
    lists = (paddle.nn.LayerList(paddle.nn.Linear(width, width, bias_attr=False) for _ in range(n)) for n in counts)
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


def stepper(name: str, model: paddle.nn.Layer, **keys: Any) -> Callable[[], None]:
    section = {"name": name, "weight_decay": 0.01, "learning_rate": RATE, **keys}
    optimizer, scheduler = paddle_lr.from_config({"OPTIMIZER": section}, model, max_steps=1000)

    def step() -> None:
        optimizer.step()
        scheduler.step()

    return step


def against_plain(name: str) -> tuple[float, float]:
    """Return the ratios with a fixed and with a scheduled decay in each group. Without groups, Paddle's class runs."""
    fixed = chained_groups(GROUPS)
    scheduled = {group: {**keys, "weight_decay": DECAY} for group, keys in fixed.items()}
    steps = [stepper(name, linears(GROUPS, TENSORS, 64), groups=groups) for groups in (None, fixed, scheduled)]
    rounds = [[timeit.timeit(step, number=2) for step in steps] for _ in range(ROUNDS)]
    with_fixed, with_scheduled = (statistics.median(times[index] / times[0] for times in rounds) for index in (1, 2))
    return with_fixed, with_scheduled


def chain_seconds(count: int) -> tuple[float, float]:
    model = linears(count, count, 1)
    groups = chained_groups(count)
    build = partial(stepper, "SGD", model, groups=groups)
    # timeit turns the garbage collector off. One pass of it can take longer than the build.
    return min(timeit.repeat(build, number=1, repeat=5)), min(timeit.repeat(build(), number=1, repeat=10))


def build_seconds(model: paddle.nn.Layer, glob: str) -> float:
    groups = {name: {**keys, "params": glob.format(name[1:])} for name, keys in chained_groups(1000).items()}
    return timeit.timeit(lambda: stepper("AdamW", model, groups=groups), number=1)


def main() -> int:
    missed = False

    def report(text: str, figure: float, most: float) -> None:
        nonlocal missed
        missed |= figure > most
        mark = "  MISSED" if figure > most else ""
        print(f"{text}: {figure:.2f}{mark}")

    for name in ("SGD", "Momentum", "Adam", "AdamW", "RMSProp", "Lamb", "LARS"):
        for decay, ratio in zip(("fixed", "scheduled"), against_plain(name)):
            report(f"{name:10}{GROUPS} groups with a {decay} decay, against none", ratio, MOST_AGAINST_PLAIN)
    for what, short, long in zip(("build", "step"), chain_seconds(1000), chain_seconds(4000)):
        report(
            f"{what:10}1,000 refs: {short * 1e3:.0f} ms; a ref at 4,000 against that",
            long / short / 4,
            MOST_GROWTH_A_REF,
        )
    model = paddle.nn.LayerDict({"encoder": linears(1000, 10_000, 1)})
    names = [name for name, _ in model.named_parameters()]
    plain = timeit.timeit(lambda: [fnmatch.filter(names, f"*r.{index}.*") for index in range(1000)], number=1)
    for glob in ("encoder.{}.*", "*r.{}.*", "*enc*r.{}.?.w*"):
        seconds = build_seconds(model, glob)
        text = f"10,000 parameters in 1,000 groups like {glob}: {seconds / plain:.2f} of fnmatch alone; seconds"
        report(text, seconds, MOST_BUILD_SECONDS)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
