"""Turning samples into batches ahead of the loop, in Paddle's reading thread or in its workers."""

from __future__ import annotations

import copy
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..paddle_internals.generators import seed_cpu
from ..paddle_internals.loaders import stop_reading
from ..paddle_internals.signals import signals_blocked

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Job(NamedTuple):
    """What `make_batch` needs for one batch. In a worker, `seed` seeds all generators first."""

    samples: Any
    seed: Sequence[int]


@dataclass
class _Failure:
    error: BaseException


class _Passing:
    """Paddle looks up each "index" in a dataset. Ours are jobs, which only pass through."""

    def __getitem__(self, job: Job) -> Job:
        return job


def read_ahead(
    loader: paddle.io.DataLoader, jobs: Iterable[Job], make_batch: Callable[[Any], Any], is_shielded: bool = False
) -> Iterator[Any]:
    """With `is_shielded`, the workers outlive a signal to the whole process group, so that an update can finish."""
    has_workers = loader.num_workers > 0
    prefetcher = copy.copy(loader)
    prefetcher.batch_sampler, prefetcher.dataset = ([job] for job in jobs), _Passing()
    prefetcher.collate_fn = partial(_do, make_batch, has_workers)
    is_shielded = is_shielded and has_workers
    if is_shielded:
        prefetcher.worker_init_fn = partial(_end_only_with_parent, os.getpid())
    # Starting workers draws from NumPy, and a resumed run starts them at another moment.
    state = np.random.get_state() if has_workers else None
    with signals_blocked(_ENDING_SIGNALS if is_shielded else ()):
        batches = paddle.io.DataLoader.__iter__(prefetcher)
    if state is not None:
        np.random.set_state(state)
    # Python ends the workers that are left at its exit with SIGTERM, and would wait for shielded ones for ever.
    stop_workers = Finalize(None, stop_reading, (batches,), exitpriority=100) if is_shielded else lambda: None
    try:
        for _, batch in batches:
            if isinstance(batch, _Failure):
                raise batch.error
            yield batch
    finally:
        stop_workers()


def _do(make_batch: Callable[[Any], Any], is_worker: bool, jobs: Sequence[Job]) -> tuple[np.ndarray, Any]:
    (job,) = jobs
    if is_worker:  # Which worker reads a batch depends on where the run began, so each batch has its own seed.
        numbers = np.random.SeedSequence(job.seed).generate_state(4)
        np.random.seed(numbers)
        random.seed(numbers.tobytes())
        seed_cpu(int(numbers[0]))
    try:
        batch = make_batch(job.samples)
    except BaseException as error:
        if is_worker and not isinstance(error, SystemExit):
            raise  # Paddle passes it on, with the worker's traceback.
        batch = _Failure(error)  # Raised here, it would leave the training loop waiting for ever.
    # Paddle takes a batch that holds no array, such as a list of texts, for the end of the data.
    return np.zeros(1, "float32"), batch


def _end_only_with_parent(parent: int, worker_id: int) -> None:
    """The signals stay blocked, so the worker must notice by itself that its parent was killed."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
