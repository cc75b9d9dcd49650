"""Making other people's trainers evaluate and export the averaged weights, while the others go on training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import paddle

from ..optim.averaging.weights import adopt_average, averaged_tensors, averaged_weights, is_averaged
from ..optim.named_state import TRAINING_WEIGHTS
from ..paddle_internals import trainer as hooks
from ..paddle_internals.layers import unmerge_adapters
from ..paddle_internals.listening import announce_load
from ..paddle_internals.optimizers import prepared_with, replaced


class TrainerAverages:
    """For a trainer of PaddleNLP or PaddleFormers. Its checkpoints keep the weights that train, for an exact resume."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_saving_to_resume = False
        hooks.around_evaluating(trainer, self._averaged)
        hooks.around_exporting(trainer, lambda: nullcontext() if self._is_saving_to_resume else self._averaged())
        hooks.around_saving(trainer, self._saving)

    def load_best(self) -> None:
        """After the trainer has loaded its best checkpoint's weights. The average that was scored is in its state."""
        trainer, args = self._trainer, self._trainer.args
        checkpoint = trainer.state.best_model_checkpoint
        if not (args.load_best_model_at_end and checkpoint and (tensors := averaged_tensors(trainer.optimizer))):
            return
        if not args.ignore_save_lr_and_optim:
            with replaced(args, {"ignore_load_lr_and_optim": False}):
                hooks.restore_optimizer(trainer, checkpoint)
        announce_load(tensors)
        adopt_average(trainer.optimizer)

    def _saving(self) -> AbstractContextManager[None]:
        return replaced(self, {"_is_saving_to_resume": not self._trainer.args.ignore_save_lr_and_optim})

    def _averaged(self) -> AbstractContextManager[None]:
        return _averaged(self._trainer.model, self._trainer.optimizer)


def use_averages_in(model: paddle.Model) -> None:
    """From now on. Its `.pdparams` files get the averaged weights, and its `.pdopt` files those that train."""
    if not vars(model).get("_uses_averages"):
        model._uses_averages = True
        hooks.around_model_passes(model, lambda: _averaged(model.network, prepared_with(model)[0]))
        hooks.around_model_saving(model, partial(_saving_model, model))


@contextmanager
def _saving_model(model: paddle.Model, has_optimizer: bool) -> Iterator[None]:
    optimizer, _ = prepared_with(model)
    tensors = [] if optimizer is None else averaged_tensors(optimizer)
    if not (tensors and has_optimizer):
        with _averaged(model.network, optimizer):
            yield
        return
    state = {**optimizer.state_dict(), TRAINING_WEIGHTS: {tensor.name: tensor.numpy() for tensor in tensors}}
    with replaced(optimizer, {"state_dict": lambda: state}), _averaged(model.network, optimizer):
        yield


@contextmanager
def _averaged(model: paddle.nn.Layer, optimizer: Any) -> Iterator[None]:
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
