"""`import_paddle_checkpoint`: a run from the files of `paddle.save`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import paddle

from ..config import values
from ..config.errors import Place
from ..distributed import ranks
from ..optim.settings.names import stored_tensors
from ..optim.state import NAME_TABLE, SCHEDULER, TRAINING_WEIGHTS, by_parameter, call_all
from ..optim.updater import stage_plain_values, stage_state
from ..paddle_internals.listening import loading
from ..paddle_internals.optimizers import innermost, scheduler_of
from ..schedules.scheduler import Scheduler
from . import weights
from .loading import naming
from .optimizers import stage_scheduler, warn_of_new_rates
from .protocol import Commit


def import_paddle_checkpoint(
    pdparams: str | os.PathLike[str],
    pdopt: str | os.PathLike[str],
    *,
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer,
    clock: Literal["steps", "epochs"],
) -> None:
    """Continue a run that was saved with `paddle.save`. Call it on every rank.

    The files are pickles, so import only files that you trust. They hold no position in the data: call
    `loader.batch_sampler.set_epoch(epoch)` yourself.

    Args:
        pdparams: The file with the model's `state_dict()`.
        pdopt: The file with the optimizer's `state_dict()`.
        model: The model to load into.
        optimizer: The optimizer to load into, with a scheduler from paddle_lr.
        clock: What the old scheduler counted, `"steps"` or `"epochs"`. The files do not say.

    Example:
        >>> import tempfile, paddle, paddle_lr
        >>> model = paddle.nn.Linear(2, 2)
        >>> old = paddle.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.1, 5, last_epoch=2), model.parameters())
        >>> config = {"OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}
        >>> optimizer, scheduler = paddle_lr.from_config(config, model, num_iters=100)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paddle.save(model.state_dict(), weights := f"{folder}/old.pdparams")
        ...     paddle.save(old.state_dict(), state := f"{folder}/old.pdopt")
        ...     paddle_lr.import_paddle_checkpoint(weights, state, model=model, optimizer=optimizer, clock="epochs")
        >>> scheduler.last_epoch
        300
    """

    def stage() -> tuple[dict[str, float], list[Commit]]:
        counts_steps = values.one_of(("steps", "epochs"), clock, Place(("clock",)), "clock") == "steps"
        tensors = weights.whole_tensors(model, [optimizer])
        aliases = stored_tensors(model)
        with naming(pdparams):
            arrays = _read(pdparams)
            generated_names = arrays.pop(NAME_TABLE, None)
            if not generated_names or not all(isinstance(array, np.ndarray) for array in arrays.values()):
                raise ValueError("expected what paddle.save(model.state_dict()) writes, with its table of names")
            kept = {name: array for name, array in arrays.items() if name in tensors or name not in aliases}
            described = {name: weights.description_of(array) for name, array in kept.items()}
            expected = {name: weights.description_of(tensor) for name, tensor in tensors.items()}
            weights.check_descriptions(expected, described)
            commits: list[Commit] = [partial(weights.set_values, tensors, kept)]
        with naming(pdopt):
            saved = _read(pdopt)
            state = by_parameter(saved, {name: generated_names.get(name, "") for name in tensors})
            commits.append(stage_state(innermost(optimizer), tensors, state))
            commits.append(stage_plain_values(innermost(optimizer), saved))
            training = saved.get(TRAINING_WEIGHTS, {})
            kept |= {name: training[generated_names[name]] for name in kept if generated_names.get(name) in training}
            position = saved.get(SCHEDULER)
            commits.append(stage_scheduler(optimizer, _on_our_clock(position, counts_steps, optimizer)))
        rates = {"default": float(position["last_lr"])} if position else {}
        return rates, commits

    old_rates, commits = ranks.all_or_none(stage)
    with loading(stored_tensors(model).values()):
        ranks.all_or_none(partial(call_all, commits))
    warn_of_new_rates(optimizer, old_rates)


def _read(file: str | os.PathLike[str]) -> dict[str, Any]:
    file = Path(file).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {os.fspath(file)}")
    try:
        return dict(paddle.load(os.fspath(file), return_numpy=True, keep_name_table=True))
    except Exception as error:  # A broken pickle fails in any way.
        raise ValueError(f"it is damaged, or not a state_dict from paddle.save ({type(error).__name__})") from error


def _on_our_clock(saved: Mapping[str, Any] | None, counts_steps: bool, optimizer: Any) -> Mapping[str, Any] | None:
    scheduler = scheduler_of(optimizer)
    if saved is None or scheduler is None:
        return saved
    if not isinstance(scheduler, Scheduler):
        raise ValueError("the optimizer's scheduler must come from paddle_lr; build it with from_config or build_lr")
    ticks = values.non_negative(saved["last_epoch"], Place((SCHEDULER, "last_epoch")))
    if counts_steps and ticks != int(ticks):
        raise ValueError(f"its scheduler is at {ticks}, a fractional epoch as in PaddleVideo; pass clock='epochs'")
    if counts_steps != scheduler.iter_step and scheduler.num_iters is None:
        raise ValueError(
            "to convert between steps and epochs, the scheduler must know num_iters; build it with build_lr"
        )
    num_iters = scheduler.num_iters or 1
    steps = round(ticks if counts_steps else ticks * num_iters)
    position = {"last_epoch": steps if scheduler.iter_step else steps // num_iters}
    # Paddle's LinearWarmup keeps the history of a plateau one level down. A state of ours is taken at `clock`'s word.
    current_clock = {"iter_step": scheduler.iter_step, "num_iters": scheduler.num_iters}
    return {**saved.get("LinearWarmup_LR", {}), **saved, **position, **current_clock}
