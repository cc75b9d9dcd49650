"""Evaluating and saving a whole model with its averaged weights, while the others continue training."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import paddle

from ..paddle_internals import trainer as hooks
from ..paddle_internals.dtypes import as_array
from ..paddle_internals.layers import unmerge_adapters
from ..paddle_internals.optimizers import prepared_with, replaced
from ..paddle_internals.sharding import fill
from .averaged_weights import averaged_tensors, averaged_weights, is_averaged
from .state import TRAINING_WEIGHTS


def restore_training_weights(saved: Mapping[str, Any], parameters: Iterable[paddle.Tensor]) -> None:
    """Replace the averaged weights that a `paddle.Model` has loaded. It must then evaluate with the average."""
    if not saved:
        return
    for parameter in parameters:
        if parameter.name in saved:
            fill(parameter, saved[parameter.name])
    model = hooks.loading_model()
    if model:
        use_averages_in(model)


def use_averages_in(model: paddle.Model) -> None:
    """Make the model evaluate and save with its averaged weights from now on.

    Its `.pdparams` files get the average, and its `.pdopt` files the training weights.
    """
    if not vars(model).get("uses_averages"):
        model.uses_averages = True
        hooks.around_model_passes(model, lambda: averaged_model(model.network, prepared_with(model)[0]))
        hooks.around_model_saving(model, partial(_saving_model, model))


@contextmanager
def _saving_model(model: paddle.Model, has_optimizer: bool) -> Iterator[None]:
    optimizer, _ = prepared_with(model)
    tensors = [] if optimizer is None else averaged_tensors(optimizer)
    if not (tensors and has_optimizer):
        with averaged_model(model.network, optimizer):
            yield
        return
    state = dict(optimizer.state_dict())
    state[TRAINING_WEIGHTS] = {tensor.name: as_array(tensor) for tensor in tensors}
    with replaced(optimizer, {"state_dict": lambda: state}), averaged_model(model.network, optimizer):
        yield


@contextmanager
def averaged_model(model: paddle.nn.Layer, optimizer: Any) -> Iterator[None]:
    """Swap in the averages as `averaged_weights` does, for a model that may merge LoRA adapters as it evaluates."""
    if optimizer is None or is_averaged(optimizer) or not averaged_tensors(optimizer):
        yield
        return
    # An adapter that is merged with one set of weights must not be taken out with another.
    unmerge_adapters(model.sublayers())
    with averaged_weights(optimizer):
        try:
            yield
        finally:
            unmerge_adapters(model.sublayers())
