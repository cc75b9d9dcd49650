"""Making other people's trainers evaluate and export the averaged weights, while the others go on training."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..optim.averaged_model import averaged_model
from ..optim.averaged_weights import adopt_average, averaged_tensors
from ..paddle_internals import trainer as hooks
from ..paddle_internals.listening import loading
from ..paddle_internals.optimizers import replaced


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
        has_state = not args.ignore_save_lr_and_optim
        if hooks.loads_flex(trainer) and not has_state:  # The trainer has warned that it cannot load this checkpoint.
            return
        with loading(tensors), replaced(args, {"ignore_load_lr_and_optim": False}):
            if has_state:
                hooks.restore_optimizer(trainer, checkpoint)
        adopt_average(trainer.optimizer)

    def _saving(self) -> AbstractContextManager[None]:
        return replaced(self, {"_is_saving_to_resume": not self._trainer.args.ignore_save_lr_and_optim})

    def _averaged(self) -> AbstractContextManager[None]:
        return averaged_model(self._trainer.model, self._trainer.optimizer)
