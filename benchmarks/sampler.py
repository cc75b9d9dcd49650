"""`ShardedBatchSampler` against Paddle's sampler, and the evenness of its shuffle. Exits with 1 on a miss.

Last measured: the first batch from the middle of an epoch of 100M takes 5.9 ms and 0.6 MB. A chi-square test of the
first samples over many epochs, at 2, 3, 5, 17, 65,537 and 100M samples, gives p-values from 0.23 to 0.81.
"""

from __future__ import annotations

import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable

import numpy as np
import paddle
from scipy.stats import chisquare

from paddle_lr import ShardedBatchSampler

RANKS = 8
BATCH_SIZE = 256
LEAST_P = 0.001


def seconds_and_megabytes(work: Callable[[], object]) -> tuple[float, float]:
    """Tracing slows Python down, so time and memory are taken in separate runs."""
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak / 1e6


def epoch_of(sampler: type) -> Callable[[], int]:
    return lambda: sum(map(len, sampler(range(10**7), BATCH_SIZE, RANKS, 3, shuffle=True)))


def first_batch() -> list[int]:
    sampler = ShardedBatchSampler(range(10**8), BATCH_SIZE, RANKS, 3, shuffle=True)
    sampler.set_epoch(5, 61_234_567)
    return next(iter(sampler))


def evenness(size: int, places: int, bins: int) -> float:
    """Return the p-value of a chi-square test over epochs: are all outcomes in the first `places` equally likely?"""
    outcomes = np.prod(range(size - places + 1, size + 1)) if bins == size else bins**places
    sampler = ShardedBatchSampler(range(size), places, size // places, 0, shuffle=True)
    counts: Counter[object] = Counter()
    for epoch in range(30 * outcomes):
        sampler.set_epoch(epoch)
        counts[tuple(sample * bins // size for sample in next(iter(sampler)))] += 1
    return chisquare([*counts.values(), *[0] * (outcomes - len(counts))]).pvalue


def main() -> int:
    peer = seconds_and_megabytes(epoch_of(paddle.io.DistributedBatchSampler))
    ours = seconds_and_megabytes(epoch_of(ShardedBatchSampler))
    ratios = np.divide(ours, peer)
    print(f"an epoch of 10M: {ratios[0]:.3f} of Paddle's {peer[0]:.1f} s, {ratios[1]:.4f} of its {peer[1]:.0f} MB")
    seconds, megabytes = seconds_and_megabytes(first_batch)
    print(f"the first batch from mid-epoch of 100M: {seconds:.4f} s, {megabytes:.1f} MB")
    cases = [(2, 2, 2), (3, 3, 3), (5, 5, 5), (17, 2, 17), (2**16 + 1, 2, 10), (10**8, 2, 10)]
    p_values = {case[0]: round(float(evenness(*case)), 3) for case in cases}
    print(f"chi-square p-values, by the number of samples: {p_values}")
    return int(max(ratios) > 0.2 or seconds > 1 or megabytes > 50 or min(p_values.values()) < LEAST_P)


if __name__ == "__main__":
    sys.exit(main())
