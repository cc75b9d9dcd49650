"""The gradients in a checkpoint: which of them were cleared to zeros, and the values of those that await an update."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from ..optim.history import is_owed_zeros, waits_for_update
from ..optim.settings.table import trained_by
from ..paddle_internals.gradients import gradient_of, has_main_gradient, set_gradient, squared_norm, zero_gradient
from ..paddle_internals.ops import copy_to, dense
from ..paddle_internals.optimizers import innermost
from ..paddle_internals.sharding import drop_gradients, local_tensor
from .protocol import Commit, Component, Saved, nothing
from .weights import Weights, rank_layout


class ZeroedGradients(Component):
    """The gradients that were cleared to zeros.

    A zero gradient still moves a parameter that the next step does not use; None does not.
    """

    is_per_stage = True

    def __init__(self, tensors: Mapping[str, paddle.Tensor], optimizers: Sequence[Any], is_sharded: bool) -> None:
        """Under sharding, Paddle keeps the gradients itself, and never leaves one out."""
        self._trained = {name: tensor for name, tensor in tensors.items() if not tensor.stop_gradient}
        self._optimizers = optimizers
        self._is_sharded = is_sharded

    def dump(self) -> Saved:
        if self._is_sharded:
            return Saved(list(self._trained))
        return Saved([name for name, tensor in self._trained.items() if self._has_gradient(tensor)])

    def _has_gradient(self, tensor: paddle.Tensor) -> bool:
        gradient = gradient_of(tensor)
        if gradient is None:
            return any(is_owed_zeros(optimizer, tensor) for optimizer in self._optimizers)
        return gradient.is_dense()

    def check(self, saved: Saved | None) -> Commit:
        if self._is_sharded:
            return self._drop
        zeroed = set(saved.state) if saved else set()
        return partial(self._reset, zeroed)

    def _drop(self) -> None:
        for optimizer in self._optimizers:
            drop_gradients(optimizer)

    def _reset(self, zeroed: set[str]) -> None:
        for name, tensor in self._trained.items():
            if gradient_of(tensor) is not None and not has_main_gradient(tensor):
                tensor.clear_gradient(name in zeroed)
            elif name in zeroed:
                zero_gradient(tensor)
                tensor.clear_gradient()  # An optimizer that leaves idle layers alone drops it now.
            else:
                set_gradient(tensor, None)


class PendingGradients(Component):
    """The gradients that await an update, when a save comes in the middle of an accumulation."""

    is_per_rank = True

    def __init__(self, weights: Weights, optimizers: Sequence[Any]) -> None:
        self._weights = weights
        self._optimizers = optimizers

    def dump(self) -> Saved:
        gradients: dict[paddle.Tensor, paddle.Tensor] = {}
        for optimizer in self._optimizers:
            is_waiting = waits_for_update(innermost(optimizer))
            pending = {} if is_waiting is False else _gradients_if_any(optimizer)
            if pending and self._weights.is_sharded:
                warnings.warn(
                    "under sharding, a checkpoint cannot hold the gradients, so a resumed run loses their batches; "
                    "save after the update has cleared the gradients",
                    stacklevel=2,
                )
                return Saved(None)
            if pending and is_waiting is None:
                warnings.warn(
                    "the checkpoint keeps the gradients for the next update. If optimizer.step() has used them "
                    "already, clear them before you save",
                    stacklevel=2,
                )
            gradients |= pending
        arrays = {name: gradients[tensor] for name, tensor in self._weights.tensors.items() if tensor in gradients}
        return Saved({"layout": rank_layout()} if arrays else None, arrays)

    def check(self, saved: Saved | None) -> Commit:
        if saved is None or saved.state is None:
            return nothing
        if saved.state["layout"] != rank_layout() or self._weights.is_sharded:
            warnings.warn(
                "the checkpoint is from the middle of an accumulation on other ranks, so the next update lacks its "
                "first batches",
                stacklevel=2,
            )
            return nothing

        def restore() -> None:
            for name, tensor in self._weights.trained.items():
                if name in saved.arrays:
                    set_gradient(tensor, copy_to(saved.arrays[name], tensor.place))

        return restore


def is_within_accumulation(optimizer: Any) -> bool:
    """Say whether a save would keep gradients for the next update."""
    return waits_for_update(innermost(optimizer)) is not False and bool(_gradients_if_any(optimizer))


def _gradients_if_any(optimizer: Any) -> dict[paddle.Tensor, paddle.Tensor]:
    """Return the gradients of the optimizer's parameters as dense tensors, unless all of them are zeros."""
    gradients = {}
    for parameter in trained_by(optimizer):
        gradient = gradient_of(parameter)
        if gradient is not None:
            gradients[parameter] = gradient
    with paddle.no_grad():
        if not squared_norm(local_tensor(gradient) for gradient in gradients.values() if not gradient.is_complex()):
            return {}
    return {
        parameter: dense(gradient, parameter) if gradient.is_selected_rows() else gradient
        for parameter, gradient in gradients.items()
    }
