"""Restoring the model, the optimizer and the random state after a trial."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ..checkpoint import weights
from ..data import global_random
from ..optim.settings.table import updater_of
from ..optim.updater import stage_state
from ..paddle_internals import generators, layers
from ..paddle_internals.gradients import has_main_gradient, set_gradient
from ..paddle_internals.optimizers import innermost, on_trial


@contextmanager
def restored_afterwards(
    model: paddle.nn.Layer, optimizer: Any, loss_fn: Any, scheduler: Any, scaler: Any
) -> Iterator[None]:
    """Put the model in training mode, make the optimizer follow `scheduler`, and restore everything on exit."""
    tensors = weights.whole_tensors(model, [optimizer])
    inner = innermost(optimizer)
    with ExitStack() as undo:
        undo.callback(generators.snapshot())
        undo.callback(global_random.snapshot())
        for layer in (model, loss_fn):
            if isinstance(layer, paddle.nn.Layer):
                undo.callback(layers.snapshot(layer))
        if scaler is not None and scaler.is_enable():
            undo.callback(scaler.load_state_dict, scaler.state_dict())
        updater = updater_of(inner)
        if updater:
            undo.enter_context(updater.on_trial(scheduler))
        else:
            state = weights.state_of(inner, tensors)
            undo.enter_context(on_trial(inner, scheduler))
            commit = stage_state(inner, tensors, state)
            commit()  # The trial works on copies.
        if not model.training:  # Else a layer in evaluation mode is meant to be.
            model.train()
        model.clear_gradients()
        for parameter in filter(has_main_gradient, model.parameters()):
            set_gradient(parameter, None)
        yield
