"""Turning samples into batches, ahead of the loop in Paddle's workers, or else when the loop asks for one."""

from __future__ import annotations

import copy
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..paddle_internals.generators import cpu_generator, seed_cpu
from ..paddle_internals.loaders import stop_reading
from ..paddle_internals.ops import on_current_device
from ..paddle_internals.signals import signals_blocked
from .failures import Failure, require_picklable

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGINT}


class Job(NamedTuple):
    """What `make_batch` needs for one batch. `seed` seeds all generators for it, wherever it is made."""

    samples: Any
    seed: Sequence[int]


class _PassThroughDataset:
    """Paddle looks up each "index" in a dataset. Ours are jobs, which only pass through."""

    def __getitem__(self, job: Job) -> Job:
        return job


def read_batches(
    loader: paddle.io.DataLoader, jobs: Iterable[Job], make_batch: Callable[[Any], Any], ignores_signals: bool = False
) -> Iterator[Any]:
    """Yield a batch for each job.

    With `ignores_signals`, the workers outlive a signal to the whole process group, so that an update can finish.
    """
    if not loader.num_workers:  # Paddle's reading thread would draw from the global generators beside the loop.
        yield from (_make_here(make_batch, job) for job in jobs)
        return
    prefetcher = copy.copy(loader)
    prefetcher.batch_sampler = ([job] for job in jobs)
    prefetcher.dataset = _PassThroughDataset()
    prefetcher.collate_fn = partial(_make_in_worker, make_batch)
    if ignores_signals:
        prefetcher.worker_init_fn = partial(_end_only_with_parent, os.getpid())
    # Starting workers draws from NumPy, and a resumed run starts them at another moment.
    state = np.random.get_state()
    with signals_blocked(_ENDING_SIGNALS if ignores_signals else ()):
        batches = paddle.io.DataLoader.__iter__(prefetcher)
    np.random.set_state(state)
    # Python ends the workers that are left at its exit with SIGTERM, and would wait for shielded ones for ever.
    stop_workers = Finalize(None, stop_reading, (batches,), exitpriority=100) if ignores_signals else None
    try:
        for _, batch in batches:
            if isinstance(batch, Failure):
                batch.raise_here()
            yield batch
    finally:
        if stop_workers is not None:
            stop_workers()


def _seed_generators(job: Job) -> None:
    """Seed all generators for one batch, as where and when it is made depends on where the run began."""
    numbers = np.random.SeedSequence(job.seed).generate_state(4)
    np.random.seed(numbers)
    random.seed(numbers.tobytes())
    seed_cpu(int(numbers[0]))


def _make_here(make_batch: Callable[[Any], Any], job: Job) -> Any:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    paddle_state = cpu_generator().get_state()
    try:
        _seed_generators(job)
        return _as_tensors(make_batch(job.samples))
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        cpu_generator().set_state(paddle_state)


def _as_tensors(batch: Any) -> Any:
    """Convert a batch as Paddle's loader does: arrays become tensors, and tuples lists."""
    if isinstance(batch, Mapping):
        return {key: _as_tensors(value) for key, value in batch.items()}
    if isinstance(batch, (list, tuple)):
        return list(map(_as_tensors, batch))
    if paddle.is_tensor(batch):  # A stream makes its own on the CPU.
        return on_current_device(batch)
    return paddle.to_tensor(batch) if isinstance(batch, np.ndarray) else batch


def _make_in_worker(make_batch: Callable[[Any], Any], jobs: Sequence[Job]) -> tuple[np.ndarray, Any]:
    (job,) = jobs
    _seed_generators(job)
    try:
        batch = make_batch(job.samples)
        require_picklable(batch)
    except (Exception, SystemExit) as error:
        batch = Failure(error)
    # Paddle takes a batch that holds no array, such as a list of texts, for the end of the data.
    return np.zeros(1, "float32"), batch


def _end_only_with_parent(parent: int, worker_id: int) -> None:
    """End this worker once its parent is gone. The signals stay blocked, so it must notice that by itself."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
