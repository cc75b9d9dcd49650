"""`Run`."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import paddle

from ..builders.section import Config, loaded
from ..checkpoint.assembly import Parts
from ..checkpoint.loading import load_components
from ..checkpoint.weights import mark_as_trained
from ..config import values
from ..config.errors import Place, shown
from ..data.base import Handout, Position
from ..distributed import ranks
from ..optim.averaging.ema import EMA
from ..optim.averaging.swapped import SWAPPED, require_own_weights
from ..optim.averaging.weights import Watcher, averaged_weights, averages_any
from ..optim.description import describe, group_lrs
from ..optim.names import Model, layers_of
from ..optim.table import trained_by
from ..paddle_internals import generators
from ..paddle_internals.layers import evaluation_mode
from ..schedules.adapters import has_plateau
from ..schedules.loop_watch import BATCHES
from . import across_ranks, section_record, setup
from .accumulation import Accumulator, Outcome
from .history import RECORD, History
from .interruptions import Interruptions
from .pace import Pace
from .reporting import Reporter

_MOST_SKIPS = 10


class Run:
    """A training loop that accumulates, updates, steps the scheduler, saves and resumes. The forward pass is yours.

    It loads the newest checkpoint in `output_dir`, so running the script again continues it. SIGTERM or Ctrl-C ends it
    after the present update, with a save and an exit code that is not 0. Create it on every rank.

    Args:
        config: The path of a file, or its mapping, with `OPTIMIZER` and `epochs` or `max_steps`.
        model: A layer, or a mapping or list of layers. On several ranks, wrap it in `paddle.DataParallel`, or with
            `fleet.distributed_model` for sharding and tensor parallelism. The run wraps the optimizer itself.
        loader: A loader from `create_dataloader`.
        output_dir: Where checkpoints go. Without it, nothing is saved.
        accumulate: The batches in one update.
        save_every: A duration such as `"500 steps"`. By default, each epoch is saved.
        keep: How many of the newest checkpoints stay. None keeps all.
        best: `"min"` or `"max"` also keeps `output_dir/best`, by the metric given to `observe`.
        allow_changes: Go on from a checkpoint of another `OPTIMIZER` section.
        scaler: A `paddle.amp.GradScaler`.
        state: Maps names to more objects to save, each with `state_dict` and `set_state_dict`.
        trainable_only: Leave the parameters that do not train out of checkpoints.
        writer: Anything with `add_scalar(tag, value, step)`, such as VisualDL's `LogWriter`.
        progress: Whether to show a progress bar.

    Attributes:
        step: The number of updates so far.
        epoch: The epoch of the present batch, from 0.
        updated: Whether the last `backward` changed the weights.
        epoch_ended: Whether the last `backward` ended an epoch, or the run.
        grad_norm: The norm of the last update's gradient, before clipping.
        optimizer: The optimizer of the config, within any wrappers that it needs.
        scheduler: Its scheduler.

    Example:
        >>> import numpy, paddle, paddle_lr
        >>> model = paddle.nn.Linear(1, 1)
        >>> loader = paddle_lr.create_dataloader(numpy.ones((8, 1), "float32"), batch_size=2)
        >>> config = {"epochs": 3, "OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}
        >>> run = paddle_lr.Run(config, model, loader, accumulate=2, progress=False)
        group ...
        >>> for batch in run:
        ...     run.backward(model(batch).square().mean())
        >>> run.step
        6
    """

    def __init__(
        self,
        config: Config,
        model: Model,
        loader: paddle.io.DataLoader,
        *,
        output_dir: str | os.PathLike[str] | None = None,
        accumulate: int = 1,
        save_every: str | int | None = None,
        keep: int | None = 2,
        best: Literal["min", "max"] | None = None,
        allow_changes: bool = False,
        scaler: paddle.amp.GradScaler | None = None,
        state: Mapping[str, Any] | None = None,
        trainable_only: bool = False,
        writer: Any = None,
        progress: bool = True,
    ) -> None:
        self.step, self.epoch, self.updated, self.epoch_ended = 0, 0, False, False
        self.grad_norm: float | None = None
        self._loader, self._position, self._interruptions = loader, Position(), Interruptions()
        self._handout: Handout | None = None
        self._averages_used = Watcher()  # Since the last `backward`.
        self._trainable_only = trainable_only
        self._skips, self._is_iterating, self._has_warned, self._observations = 0, False, set[str](), 0

        def prepare() -> tuple[Mapping[str, Any], setup.Built, Parts]:
            size, mapping = values.whole(1)(accumulate, Place(("accumulate",))), loaded(config)
            built = setup.build(mapping, model, loader, size)
            setup.check_saving(output_dir, save_every, keep, best, is_stream=built.num_iters is None)
            setup.check_scaler(scaler)
            self._best_mode = best and values.one_of(("min", "max"), best, Place(("best",)))
            setup.check_direction(self._best_mode, built.scheduler)
            self._pace, self._reporter = (
                Pace(built.plan.timeline, built.num_iters, size, save_every),
                Reporter(writer, progress),
            )
            self._layers = layers_of(model)
            mode = across_ranks.for_this_mode(built.optimizer)
            self._accumulator = Accumulator(self._layers, mode, scaler, size)
            parts = Parts(model, mode.optimizer, loader, scaler, state, trainable_only)
            if output_dir is not None:  # What cannot be saved shows now, and not after an epoch.
                parts.components()
            return mapping, built, parts

        ranks.require_connection()
        mapping, built, parts = ranks.all_or_none(prepare)
        self.optimizer, self.scheduler = parts.optimizer, built.scheduler
        holders = [self.optimizer, *(own for own in (state or {}).values() if isinstance(own, EMA))]
        self._averager = next((own for own in holders if averages_any(own, trained_by(self.optimizer))), self.optimizer)
        self._section, self._is_stream = section_record.record_of(built.plan), built.num_iters is None
        shared = {f"the config's {key}": value for key, value in self._section["keys"].items()}
        length = {
            "the batches of an epoch": self._is_stream or len(loader),
            "accumulate": accumulate,
            "the length of the run": self._section["length"],
        }
        if problem := parts.disagreement(**shared, **length):
            raise ValueError(problem)
        self._history = None if output_dir is None else History(Path(output_dir).expanduser(), keep, parts)
        self._best, self._must_settle = math.nan, not generators.shows_its_engine()
        news = self._resume(self._history, parts, mapping, built, allow_changes) if self._history else None
        self._loader._move_to(self._position)
        self._scheduler_step = self.scheduler.last_epoch
        self._reporter.say("\n".join(filter(None, (str(describe(self.optimizer)), news))))

    def __iter__(self) -> Iterator[Any]:
        if self._is_iterating:
            raise RuntimeError("this run is already in a loop; write `for batch in run` once, and not inside itself")
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_iterating", False)
            self._is_iterating, self._interruptions.is_stop_wanted = True, False
            if not self._is_over:
                stack.enter_context(self._interruptions.caught())
                stack.enter_context(self._accumulator.active())
                stack.enter_context(self._reporter.bar(self._progress, self._pace.updates))
                stack.callback(setattr, self, "_handout", None)
                while not self._is_over and (yield from self._rest_of_epoch()):
                    pass

    def backward(self, loss: paddle.Tensor, count: float | paddle.Tensor | None = None) -> None:
        """Call this once for each batch, in place of `loss.backward()`. It also makes the update when due.

        Args:
            loss: The batch's mean loss.
            count: What that mean is over, such as tokens. By default, the batch's samples. 0 adds nothing.
        """
        if (handout := self._handout) is None:
            raise RuntimeError("run.backward() needs a new batch: call it once for each batch of `for batch in run`")
        require_own_weights(trained_by(self.optimizer) if SWAPPED else (), "call run.backward()")
        count = handout.size if count is None else setup.count_of(count)
        if count and (not paddle.is_tensor(loss) or math.prod(loss.shape) != 1 or loss.stop_gradient):
            raise ValueError(
                f"loss must be a tensor of one number, computed from the model with gradients; got {shown(loss)}"
            )
        if not any(layer.training for layer in self._layers):
            self._warn_once("mode", "the model is in evaluation mode, so dropout is off; call model.train()")
        self._check_scheduler()
        self._averages_used.seen.clear()
        self._accumulator.add(loss, count)
        self._handout, self.updated, self.epoch_ended = None, False, False
        if self._accumulator.batches == self._accumulator.size or handout.is_last:
            rates = group_lrs(self.optimizer) if self._reporter.wants_rates else {}
            outcome = self._accumulator.update()
            if self._trainable_only:
                mark_as_trained(trained_by(self.optimizer))
            self.step, self.updated, self.grad_norm = self.step + outcome.is_applied, outcome.is_applied, outcome.norm
            self._position, self._scheduler_step = handout.position, self.scheduler.last_epoch
            self._loader._move_to(self._position)
            self.epoch_ended = handout.is_last or self._is_over
            self._reporter.update(self.step, self._progress, outcome, rates)
            self._count_skips(outcome)

    def observe(self, metric: float | paddle.Tensor) -> float:
        """Report a validation metric, on every rank. It updates `ReduceOnPlateau` and `best`.

        Args:
            metric: This rank's value.

        Returns:
            The mean over the ranks.
        """
        mean = ranks.mean(float(metric.item() if hasattr(metric, "item") else metric))
        self._observations += 1
        self.scheduler.observe(mean)
        self._reporter.log(self.step, {"eval/metric": mean})
        is_no_better = mean >= self._best if self._best_mode == "min" else mean <= self._best
        if self._history and self._best_mode and not math.isnan(mean) and not is_no_better:
            self._loader._move_to(self._position)
            used = [own for own in self._averages_used.seen if averages_any(own, trained_by(self.optimizer))]
            with averaged_weights(used[-1]) if used else nullcontext():
                self._history.save_best({**self._record(), "best": {self._best_mode: mean}}, model_only=bool(used))
            self._best = mean
        return mean

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, no gradients, and the averaged weights if there are any, for a `with` block.

        Afterwards each sublayer has its own mode again, and the model its own weights.
        """
        with ExitStack() as stack:
            stack.enter_context(averaged_weights(self._averager))
            for layer in self._layers:
                stack.enter_context(evaluation_mode(layer))
            stack.enter_context(paddle.no_grad())
            yield

    def stop(self) -> None:
        """End the loop on all ranks after this update, with a save. One rank's call is enough."""
        self._interruptions.is_stop_wanted = True

    @property
    def _is_over(self) -> bool:
        return self._pace.is_over(self.step, self._position)

    @property
    def _progress(self) -> int:
        return self._pace.progress(self.step, self._position)

    def _rest_of_epoch(self) -> Generator[Any, None, bool]:
        """Give its batches, and say whether the loop goes on."""
        self.epoch, first_step = self._position.epoch, None if self._position.samples else self.step
        with closing(self._loader._handouts(self._position, is_shielded=True)) as handouts:
            for handout in handouts:
                # Each rank may read a stream of its own. The shortest ends the epoch.
                if self._is_stream and ranks.summed([handout.is_last])[0]:
                    handout = handout._replace(position=Position(self.epoch + 1))
                self._handout, BATCHES.new = handout, BATCHES.new + 1
                yield handout.batch
                if self._handout is not None:
                    raise RuntimeError("each batch needs one run.backward(loss); to leave one out, pass count=0")
                if handout.is_last and self.step == first_step and not self._skips:
                    self._warn_once(
                        "idle",
                        f"epoch {self.epoch} made no update, because every count was 0; "
                        "check the count that you pass to backward",
                    )
                if not self._accumulator.batches and not self._goes_on():
                    return False
                if handout.is_last:
                    return True
        self._position = Position(self.epoch + 1)  # Under more ranks, the rest of a saved epoch may make no batch.
        return True

    def _goes_on(self) -> bool:
        """Between two updates, after the loop's body."""
        self._check_scheduler()
        if self._must_settle:  # After every update, so that a save does not change what is drawn.
            generators.settle()
        is_stopped, signal = self._interruptions.on_any_rank()
        is_ending, news = self._is_over or is_stopped or bool(signal), "there is no output_dir, so nothing was saved"
        if self._history and (is_ending or self._pace.is_save_due(self.step, self._position, self.updated)):
            self._loader._move_to(self._position)
            news = f"run the same command again to go on from {self._history.save(self.step, self._record())}"
            signal = self._interruptions.on_any_rank()[1]
        if signal:
            self._reporter.say(f"Stopped by {signal.name} after {self.step:,} updates; {news}.")
            raise SystemExit(128 + signal)
        needs_metric = self._best_mode or has_plateau(self.scheduler)
        if needs_metric and not self._observations and self._is_over:
            self._warn_once("metric", "`best` and ReduceOnPlateau got no metric; call run.observe(metric) in the loop")
        return not is_ending

    def _check_scheduler(self) -> None:
        if self.scheduler.last_epoch != self._scheduler_step:
            raise RuntimeError(
                f"the scheduler was moved from step {self._scheduler_step:,} to {self.scheduler.last_epoch:,}, but Run "
                "steps and resumes it itself. Remove scheduler.step(); to load only weights, pass optimizer=None to "
                "load_checkpoint"
            )

    def _count_skips(self, outcome: Outcome) -> None:
        if outcome.is_applied:
            self._skips = 0
        if outcome.is_applied or outcome.norm is None:
            return
        self._skips += 1
        problem = f"the gradient after update {self.step:,} has NaN or infinity (the loss is {outcome.loss:g})"
        if self._accumulator.has_scaler:
            self._warn_once(
                "overflow",
                f"{problem}, so the update is skipped; with a scaler, that is normal now and then, and needs no action",
            )
        elif self._skips >= _MOST_SKIPS:
            raise FloatingPointError(
                f"{problem}, {self._skips} times in a row; lower the learning rate, or check the data"
            )
        else:
            warnings.warn(
                f"{problem}, so the update is skipped; if this repeats, lower the learning rate, or check the data",
                stacklevel=3,
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._has_warned:
            self._has_warned.add(kind)
            warnings.warn(message, stacklevel=3)

    def _record(self) -> dict[str, Any]:
        return {"step": self.step, "skips": self._skips, "observations": self._observations, "section": self._section}

    def _resume(
        self, history: History, parts: Parts, config: Any, built: setup.Built, allow_changes: bool
    ) -> str | None:
        """What to tell the user."""
        self._best = ((history.best_record() or {}).get("best") or {}).get(self._best_mode, math.nan)
        if (contents := history.newest()) is None or (saved := contents.get(RECORD)) is None:
            return None
        record, path = saved.state, contents.path.parent
        if not allow_changes and (lines := section_record.difference(record["section"], config, built.plan)):
            raise ValueError(
                f"{path} is from another OPTIMIZER section. Choose another output_dir for a new run, or pass "
                f"allow_changes=True to go on with these changes:{lines}"
            )
        load_components(contents, parts)
        self.step, self._skips, self._observations = record["step"], record["skips"], record["observations"]
        self._position = self._loader._position()
        if self._pace.max_steps:
            self.scheduler.step(epoch=self.scheduler._start + self.step)
        self.epoch = self._position.epoch - (self._is_over and not self._position.samples)
        if self._is_over:
            return f"The run in {path} is already finished, after {self.step:,} updates."
        return f"Resuming from {path}, after {self.step:,} updates, in epoch {self.epoch}."
