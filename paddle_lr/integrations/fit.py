"""`FitCallback`, for `paddle.Model.fit`."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
import paddle

from ..config.errors import unknown
from ..distributed.ranks import from_every_rank
from ..optim.apply_update import counts_updates
from ..optim.averaged_model import use_averages_in
from ..paddle_internals.optimizers import prepared_with, scheduler_of
from ..paddle_internals.scalers import has_skipped, printable_scale
from ..paddle_internals.trainer import saved_paths
from ..schedules.adapters import has_plateau
from .monitoring import follow_metric


class FitCallback(paddle.callbacks.LRScheduler):
    """A callback for `paddle.Model.fit` that steps the scheduler once for each update, and not if AMP skips the update.

    It replaces the callback that `fit` would add, which steps once for each batch. If the optimizer keeps an average
    of the weights, the model evaluates, predicts and saves with that from then on.

    Args:
        monitor: The evaluation metric that `ReduceOnPlateau` gets.

    Example:
        >>> import numpy, paddle, paddle_lr
        >>> network, ones = paddle.nn.Linear(1, 1), numpy.ones(1, "float32")
        >>> rate = {"name": "WarmupLinear", "learning_rate": 0.1}
        >>> config = {"epochs": 1, "OPTIMIZER": {"name": "SGD", "learning_rate": rate}}
        >>> optimizer, scheduler = paddle_lr.from_config(config, network, num_iters=2)
        >>> model = paddle.Model(network)
        >>> model.prepare(optimizer, paddle.nn.MSELoss())
        >>> loader = paddle_lr.create_dataloader([(ones, ones)] * 8)
        >>> model.fit(loader, accumulate_grad_batches=4, callbacks=[paddle_lr.FitCallback()], verbose=0)
        >>> scheduler.last_epoch
        2
    """

    def __init__(self, monitor: str = "loss") -> None:
        super().__init__(by_step=False)
        self._monitor = monitor
        self._is_fitting = False
        self._has_updated = False
        self._has_checked_clock = False
        self._has_evaluated = False
        self._position: Any = None
        self._losses: list[tuple[float, int]] = []

    @property
    def _scheduler(self) -> Any:
        return scheduler_of(prepared_with(self.model)[0])

    def set_model(self, model: paddle.Model) -> None:
        super().set_model(model)
        use_averages_in(model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._is_fitting = True
        self._has_checked_clock = False
        self._has_evaluated = False
        self._position = None
        follow_metric(self._scheduler, self._monitor)
        self.model.train_batch = self._train_batch  # Callbacks are not told which batches end in an update.

    def _train_batch(self, inputs: Any, labels: Any = None, update: bool = True) -> Any:
        position = getattr(self._scheduler, "last_epoch", None)
        if self._position is None:  # Set here, since another callback may resume the run as it begins.
            self._position = position
        if position != self._position:
            raise ValueError("another callback steps the scheduler too; leave out paddle.callbacks.LRScheduler")
        self._has_updated = update
        saved_paths(self.model).clear()
        with printable_scale(prepared_with(self.model)[1]):
            return type(self.model).train_batch(self.model, inputs, labels, update)

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        if self._has_updated and counts_updates(self._scheduler):
            if not self._has_checked_clock:
                self._check_clock(batches_per_update=step + 1)
            if not has_skipped(prepared_with(self.model)[1]):
                self._step()

    def _step(self) -> None:
        before = self._scheduler.last_epoch
        self._scheduler.step()
        self._position += self._scheduler.last_epoch - before

    def _check_clock(self, batches_per_update: int) -> None:
        self._has_checked_clock = True
        batches = self.params.get("steps")
        num_iters = getattr(self._scheduler, "num_iters", None)
        is_truncated = getattr(self.model, "num_iters", None) is not None
        if batches and num_iters and not is_truncated and num_iters != math.ceil(batches / batches_per_update):
            updates = math.ceil(batches / batches_per_update)
            warnings.warn(
                f"the schedule has num_iters={num_iters}, but an epoch has {updates} updates; "
                "build it with that number",
                stacklevel=2,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 1 and has_plateau(self._scheduler) and not self._has_evaluated:
            warnings.warn("ReduceOnPlateau gets no metric: pass eval_data to fit", stacklevel=2)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._scheduler is not None and not counts_updates(self._scheduler):
            self._step()

    def on_eval_begin(self, logs: Any = None) -> None:
        self._losses = []

    def on_eval_batch_end(self, step: int, logs: Any = None) -> None:
        # The loss in the final logs is that of one rank's last batch.
        if "loss" in logs:
            self._losses.append((float(np.sum(logs["loss"])), logs["batch_size"]))

    def on_eval_end(self, logs: Any = None) -> None:
        if not (self._is_fitting and has_plateau(self._scheduler)):
            return
        if self._monitor not in logs:
            raise ValueError(unknown("metric", self._monitor, logs))
        local = self._losses if self._monitor == "loss" else [(float(np.mean(logs[self._monitor])), 1)]
        metrics, weights = zip(*(pair for pairs in from_every_rank(local) for pair in pairs))
        self._scheduler.observe(np.average(metrics, weights=weights))
        self._has_evaluated = True
        # `fit` saves an epoch before it evaluates it, and a resume from those files would miss this metric.
        for path in sorted(saved_paths(self.model)):
            self.model.save(path)

    def on_train_end(self, logs: Any = None) -> None:
        self._is_fitting = False
        del self.model.train_batch
