"""Training for a while, and leaving no trace of it."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
import paddle

from .. import optimizer_state
from ..checkpoint import weights
from ..data.loader import Loader, _Rest
from ..paddle_internals import generators, layers
from ..paddle_internals.loaders import twin_of
from ..paddle_internals.optimizers import WholeStepOptimizer, on_trial, unwrapped


@contextmanager
def borrowed(model: paddle.nn.Layer, optimizer: Any, loss_fn: Any, scheduler: Any, scaler: Any) -> Iterator[None]:
    """Within this, the model is in training mode, and the optimizer follows `scheduler`."""
    tensors, inner = weights.whole_tensors(model, optimizer), unwrapped(optimizer)
    with ExitStack() as undo:
        undo.callback(_random_keeper())
        for layer in (model, loss_fn):
            if isinstance(layer, paddle.nn.Layer):
                undo.callback(layers.keeper(layer))
        if scaler is not None and scaler.is_enable():
            undo.callback(scaler.load_state_dict, scaler.state_dict())
        undo.enter_context(on_trial(inner, scheduler))
        state = weights.state_of(inner, tensors)
        optimizer_state.staged(inner, tensors, state)()  # The trial works on copies.
        if isinstance(inner, WholeStepOptimizer):  # Its state is in objects of its own, which `on_trial` shares.
            undo.callback(optimizer_state.staged(inner, tensors, state))
        if not model.training:  # Else a layer in evaluation mode is meant to be.
            model.train()
        model.clear_gradients()
        yield


def _random_keeper() -> Callable[[], None]:
    python, numpy, restore_paddle = random.getstate(), np.random.get_state(), generators.keeper()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        restore_paddle()

    return restore


@dataclass
class _Tap:
    """A batch sampler that can be turned off."""

    indices: Any
    is_open: bool = True

    def __iter__(self) -> Iterator[list[int]]:
        return takewhile(lambda _: self.is_open, self.indices)

    def __len__(self) -> int:
        return len(self.indices)


def endless_batches(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Epoch after epoch, without moving `loader`. Close it before the random state is put back."""
    if isinstance(loader, Iterator):
        raise TypeError("loader must be a DataLoader or a list of batches; an iterator would be used up")
    return _endless_batches(loader)


def _endless_batches(loader: Any) -> Generator[Any, None, None]:
    sampler: Any = getattr(loader, "batch_sampler", None)
    if isinstance(loader, paddle.io.DataLoader) and not isinstance(loader, Loader):
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})  # It may have an epoch or a generator.
    for turn in count():
        tap, is_empty = _Tap(sampler), True
        if isinstance(loader, Loader):
            tap.indices = _Rest(sampler, sampler.epoch + turn, 0)
            batches = loader._read_ahead(tap, sampler.epoch + turn)
        elif isinstance(loader, paddle.io.DataLoader) and sampler is not None:
            batches = iter(twin_of(loader, tap))
        else:
            tap.is_open, batches = False, iter(loader)
        try:
            for batch in batches:
                is_empty = False
                yield batch
        finally:
            # Paddle's reading thread would go on drawing random numbers, so it is led to its end.
            if tap.is_open:
                tap.is_open = False
                with suppress(Exception):
                    for _ in batches:
                        pass
        if is_empty:
            raise ValueError("the loader gives no batch")
