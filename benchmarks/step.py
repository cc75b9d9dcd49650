"""The cost of `scheduler.step()`, against Paddle's cosine in the same run. Exits with 1 if a target is missed.

Last measured: a step at 1,000,000 takes as long as one at 10, within 15%.
"""

import sys
import timeit
from functools import partial
from pathlib import Path
from typing import Any, Callable

import paddle

import paddle_lr

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.custom_lr.catalogue import ARGUMENTS, config_of

EARLY = 10
LATE = 1_000_000
STEPS = 200
ROUNDS = 60
MOST_AGAINST_PADDLE = 3.0
# A late step may take another branch than an early one, and timings jitter. Growth with the step would be far larger.
MOST_LATE_AGAINST_EARLY = 1.25

COSINE = {"name": "CosineAnnealingDecay", "learning_rate": 0.1, "T_max": 2 * LATE}
WARMED = {"name": "LinearWarmup", "warmup_steps": 1, "start_lr": 0, "end_lr": 0.1, "learning_rate": COSINE}


def at_step(scheduler: Any, position: int) -> Any:
    scheduler.set_state_dict(scheduler.state_dict() | {"last_epoch": position})
    return scheduler


def ratios(build: Callable[[], Any]) -> tuple[float, float]:
    """Return the slower of an early and a late step against Paddle's, and the late one against the early one."""
    peer = paddle.optimizer.lr.CosineAnnealingDecay(0.1, 2 * LATE)
    late = at_step(build(), LATE)
    # No scheduler is timed twice on the same steps, which some would remember.
    rounds = [
        [timeit.timeit(scheduler.step, number=STEPS) for scheduler in (peer, at_step(build(), EARLY), late)]
        for _ in range(ROUNDS)
    ]
    peer_time, early_time, late_time = map(min, zip(*rounds))
    return max(early_time, late_time) / peer_time, late_time / early_time


def main() -> int:
    builders = {name: partial(paddle_lr.build_lr, config_of(name), 5) for name in ARGUMENTS}
    builders["warm-up and cosine, per epoch, as a staircase"] = partial(
        paddle_lr.schedule_from_config, {"OPTIMIZER": {"learning_rate": WARMED}}, 5
    )
    print(f"{'scheduler':48}{'against Paddle':>16}{'late / early':>14}")
    missed = False
    for name, build in builders.items():
        against_paddle, growth = ratios(build)
        miss = against_paddle > MOST_AGAINST_PADDLE or growth > MOST_LATE_AGAINST_EARLY
        missed |= miss
        mark = "  MISSED" if miss else ""
        print(f"{name:48}{against_paddle:16.2f}{growth:14.2f}{mark}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
