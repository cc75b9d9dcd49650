"""Making other people's trainers evaluate and export the averaged weights, while the others continue to train."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..optim.averaged_model import averaged_model
from ..optim.averaged_weights import adopt_average, averaged_tensors
from ..paddle_internals import trainer as hooks
from ..paddle_internals.listening import loading
from ..paddle_internals.optimizers import replaced


class TrainerAverages:
    """This hooks into a PaddleNLP or PaddleFormers trainer. To resume exactly, checkpoints keep the live weights."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_saving_to_resume = False
        hooks.around_evaluating(trainer, self._averaged)
        hooks.around_exporting(trainer, lambda: nullcontext() if self._is_saving_to_resume else self._averaged())
        hooks.around_saving(trainer, self._saving)

    def load_best(self) -> None:
        """Adopt the average that was scored, which is in the best checkpoint's state, once its weights are loaded."""
        trainer = self._trainer
        args = trainer.args
        checkpoint = trainer.state.best_model_checkpoint
        if not (args.load_best_model_at_end and checkpoint):
            return
        tensors = averaged_tensors(trainer.optimizer)
        if not tensors:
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
