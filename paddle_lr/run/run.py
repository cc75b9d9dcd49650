"""`Run`, the training loop."""

from __future__ import annotations

import math
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

import paddle

from ..builders.section import Config, loaded
from ..checkpoint.assembly import Parts
from ..checkpoint.weights import mark_as_trained
from ..config import values
from ..config.errors import Place, shown
from ..data.base import Batch, Position
from ..distributed import ranks
from ..optim.averaged_weights import averaged_weights, averages_any
from ..optim.settings.description import describe
from ..optim.settings.names import Model, bare, layers_of
from ..optim.settings.table import trained_by
from ..optim.swapping import AveragesUsed, require_training_weights
from ..paddle_internals import generators, votes
from ..paddle_internals.layers import evaluation_mode, snapshot_modes
from ..schedules.adapters import has_plateau
from ..suites.plans import Plan
from ..suites.writing import as_yaml
from . import metrics, reducers, section_record, setup
from .accumulation import Accumulator
from .history import History
from .interruptions import Interruptions
from .leaving import Leaving
from .log import Log
from .periods import Period, SaveTimes
from .progress import Pace, Progress
from .reporting import Reporter
from .resuming import Past, branch, resume
from .skips import count_skips, is_spike


class Run:
    """A training loop that accumulates, updates, steps the scheduler, saves and resumes. The forward pass is yours.

    It loads the newest checkpoint in `output_dir`, so running the script again continues it. SIGTERM or Ctrl-C ends it
    after the current update, with a save and an exit code that is not 0. `break` and exceptions save the last update
    too. Create it on every rank.

    Args:
        config: The path of a file, or its mapping, with `OPTIMIZER` and `epochs` or `max_steps`.
        model: A layer, or a mapping or list of layers. On several ranks, wrap it in `paddle.DataParallel`, or with
            `fleet.distributed_model` for sharding and tensor parallelism. The run wraps the optimizer itself.
        loader: A loader from `create_dataloader`.
        output_dir: Where checkpoints, the log and the config go, for one run at a time. Without it, nothing is saved.
        accumulate: The batches in one update. By default, the section's `accumulate`, or 1.
        save_every: A duration such as `"500 steps"` or `"10 minutes"`. By default, each epoch is saved.
        keep: How many of the newest checkpoints stay. None keeps all.
        keep_every: A duration. Each multiple of it is saved, and never removed.
        resume_from: A checkpoint of another run to start from, if `output_dir` has none. The section may differ.
        best: `"min"` or `"max"` also keeps `output_dir/best`, by the metric given to `observe`.
        patience: With `best`, finish after this many observations in a row without a better one.
        skip_spikes: Skip an update whose gradient norm is over 6 standard deviations above the mean of the last 128.
        allow_changes: Continue from a checkpoint of another `OPTIMIZER` section, or of a dataset of another size.
        scaler: A `paddle.amp.GradScaler`.
        state: Maps names to more objects to save, each with `state_dict` and `set_state_dict`.
        trainable_only: Leave the parameters that do not train out of checkpoints.
        writer: Anything with `add_scalar(tag, value, step)`, such as VisualDL's `LogWriter`.
        progress: Whether to show a progress bar or, without a terminal, a line now and then.

    Attributes:
        step: The number of updates so far.
        epoch: The epoch of the current batch, from 0.
        updated: Whether the last `backward` changed the weights.
        epoch_ended: Whether the last `backward` ended an epoch, or the run.
        loss: The mean loss of the last update, over its batches and all ranks.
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
        accumulate: int | None = None,
        save_every: str | int | None = None,
        keep: int | None = 2,
        keep_every: str | int | None = None,
        resume_from: str | os.PathLike[str] | None = None,
        best: Literal["min", "max"] | None = None,
        patience: int | None = None,
        skip_spikes: bool = False,
        allow_changes: bool = False,
        scaler: paddle.amp.GradScaler | None = None,
        state: Mapping[str, Any] | None = None,
        trainable_only: bool = False,
        writer: Any = None,
        progress: bool = True,
    ) -> None:
        self.epoch = 0
        self.updated = False
        self.epoch_ended = False
        self.grad_norm: float | None = None
        self._progress = Progress()
        self._loader = loader
        self._interruptions = Interruptions()
        self._batch: Batch | None = None
        self._leaving: Leaving | None = None
        self._trainable_only = trainable_only
        self._is_metric_due = False
        self._has_observed = False
        self._is_iterating = False
        self._periods: dict[Any, Period] = {}
        self._has_ended_window = False
        self._was_last = False
        saving = setup.Saving(output_dir, save_every, keep, keep_every, best, patience, resume_from)

        def prepare() -> tuple[Mapping[str, Any], setup.Built, Parts]:
            mapping = loaded(config)
            built = setup.build(mapping, model, loader, accumulate)
            size = built.accumulate
            saving.check(is_stream=built.num_iters is None)
            self._skips_spikes = values.flag(skip_spikes, Place(("skip_spikes",)))
            self._best_mode = setup.checked_best_mode(best, built.scheduler)
            self._pace = Pace(built.plan.timeline, built.num_iters, size, patience)
            self._save_times = SaveTimes(save_every, keep_every, built.plan.timeline)
            self._reporter = Reporter(writer, progress)
            optimizer = self._set_up_accumulation(model, built.optimizer, scaler, size)
            parts = Parts(model, optimizer, loader, scaler, state, trainable_only, allow_changes)
            if output_dir is not None:  # What cannot be saved shows now, and not after an epoch.
                parts.components()
            return mapping, built, parts

        ranks.require_connection()
        mapping, built, parts = ranks.all_or_none(prepare)
        self.optimizer = parts.optimizer
        self.scheduler = built.scheduler
        self._parameters = built.optimizer.updater.table.parameters
        # The averages that were used since the last `backward`. Only saves depend on them.
        self._averages_used = AveragesUsed(() if output_dir is None else self._parameters)
        self._averager = setup.find_averager(self.optimizer, state or {})
        self._section = section_record.record_of(built.plan)
        self._is_stream = built.num_iters is None
        self._timeline = built.plan.timeline
        setup.check_ranks_agree(parts, built, self._section, saving, skip_spikes=skip_spikes)
        self._history = None if output_dir is None else History(Path(output_dir), keep, parts)
        self._must_settle = not generators.shows_its_engine()
        self._start_or_resume(parts, mapping, built.plan, resume_from)
        self._start_log(built)
        self._announce_start()

    def _set_up_accumulation(self, model: Model, optimizer: Any, scaler: Any, size: int) -> Any:
        """Build the accumulator, and return the optimizer within any wrappers that its reducer needs."""
        self._layers = layers_of(model)
        self._bare_layers = [bare(layer) for layer in self._layers]
        reducer = reducers.reducer_for(optimizer, self._layers)
        reducer.check_wrappers(self._layers)
        self._accumulator = Accumulator(self._layers, reducer, scaler, size)
        return reducer.optimizer

    def _start_or_resume(self, parts: Parts, config: Mapping[str, Any], plan: Plan, resume_from: Any) -> None:
        """Load the newest checkpoint, if there is one, and move the loader to the next batch."""
        requested = self._loader.requested_position()
        self._past = Past()
        with self._history.lock.starting() if self._history else nullcontext():
            if self._history:
                self._past = resume(self._history, parts, config, plan, parts.allows_other_data)
            if resume_from is not None and not self._past.path:
                self._past = branch(Path(resume_from).expanduser(), parts, config, plan, self._past)
        self._best = self._past.best_metric(self._best_mode)
        if self._past.path:
            self._continue_from(self._past.record)
        if self._past.is_branched_from and self._is_over:
            raise ValueError(
                f"{self._past.path} is from step {self.step:,}, where this run is already over. A branch keeps "
                "counting from its source, so raise `max_steps` or `epochs`"
            )
        self._progress.scheduler_step = self.scheduler.last_epoch
        self._obey_set_epoch(requested)

    def _start_log(self, built: setup.Built) -> None:
        if self._history and self._reporter.is_first_rank:
            log = Log(self._history.root)
            if not self._past.path or self._past.is_branched_from:
                log.start_anew()
            elif self._is_over:  # What was observed after the loop stays.
                log.rewind(math.inf, 0)
            else:
                log.rewind(self.step, self._progress.lines_at_step)
            facts = {"num_iters": self._timeline.num_iters, "global_batch_size": built.global_batch_size}
            log.describe({**facts, "best": self._best_mode}, as_yaml(built.plan))
            self._reporter.keep_log(log)

    def _announce_start(self) -> None:
        lines = [str(describe(self.optimizer))]
        past = self._past
        if past.path is not None:
            path = self._history.as_given(past.path) if self._history and not past.is_branched_from else past.path
            if self._is_over:
                lines.append(f"The run in {path} is already finished, after {self.step:,} updates.")
            else:
                verb = "Starting" if past.is_branched_from else "Resuming"
                lines.append(f"{verb} from {path}, after {self.step:,} updates, in epoch {self.epoch}.")
            if past.changes:
                lines.append(f"The section differs from that of the checkpoint:{past.changes}")
        self._reporter.say("\n".join(lines))

    @property
    def loss(self) -> float | None:
        return self._progress.loss

    @property
    def step(self) -> int:
        return self._progress.step

    def __iter__(self) -> Generator[Any, None, object]:
        if self._is_iterating:
            raise RuntimeError("this run is already in a loop; write `for batch in run` once, and not inside itself")
        try:
            yield from self._loop()
        except GeneratorExit:
            return self._interruptions.deliver_from_closing_generator()
        finally:
            self._interruptions.deliver()
        return None

    def backward(self, loss: paddle.Tensor, count: float | paddle.Tensor | None = None) -> None:
        """Call this once for each batch, in place of `loss.backward()`. It also makes the update when due.

        Args:
            loss: The batch's mean loss.
            count: What that mean is over, such as tokens. By default, the batch's samples. 0 adds nothing.
        """
        batch = self._batch
        if batch is None:
            raise RuntimeError("run.backward() needs a new batch: call it once for each batch of `for batch in run`")
        require_training_weights(self._parameters, "call run.backward()")
        count = batch.size if count is None else setup.count_of(count)
        if count and (not paddle.is_tensor(loss) or math.prod(loss.shape) != 1 or loss.stop_gradient):
            raise ValueError(
                f"loss must be a tensor of one number, computed from the model with gradients; got {shown(loss)}"
            )
        if not any(layer.training for layer in self._layers):
            self._reporter.warn_once("mode", "the model is in evaluation mode, so dropout is off; call model.train()")
        self._check_scheduler()
        self._averages_used.forget()
        self._accumulator.add(loss, count, ends_window=batch.is_last)
        if self._leaving:
            self._leaving.pause()
        self._batch = None
        self.updated = False
        self.epoch_ended = False
        self._has_ended_window = self._accumulator.is_complete
        if self._has_ended_window:
            self._update(batch)

    def _update(self, batch: Batch) -> None:
        progress = self._progress
        self._reporter.before_update(self.optimizer, self.step)
        outcome = self._accumulator.update(partial(is_spike, progress.norms, is_watching=self._skips_spikes))
        if self._trainable_only:
            mark_as_trained(trained_by(self.optimizer))
        self.updated = outcome.is_applied
        self.grad_norm = outcome.norm
        if outcome.is_applied:
            progress.step += 1
        if outcome.loss is not None:
            progress.loss = outcome.loss
        progress.position = batch.position
        progress.scheduler_step = self.scheduler.last_epoch
        self._loader.move_to(progress.position)
        self._was_last = self._is_over
        self.epoch_ended = batch.is_last or self._was_last
        self._is_metric_due = self.epoch_ended
        self._has_observed = False
        self._reporter.after_update(progress, self.epoch, self._pace.updates_done(progress), outcome)
        warn_of_overflow = partial(self._reporter.warn_once, "overflow") if self._accumulator.has_scaler else None
        count_skips(progress, outcome, warn_of_overflow)
        if self._leaving:
            self._leaving.after_update()

    def every(self, duration: str | int) -> bool:
        """Whether the last `backward` completed another such stretch, or the run. It is the same on all ranks.

        Args:
            duration: Such as `"500 steps"`, `"2 epochs"` or `"10%"`, or a number of updates.

        Example:
            >>> import numpy, paddle, paddle_lr
            >>> model = paddle.nn.Linear(1, 1)
            >>> loader = paddle_lr.create_dataloader(numpy.ones((8, 1), "float32"))
            >>> config = {"max_steps": 5, "OPTIMIZER": {"name": "SGD", "learning_rate": 0.1}}
            >>> run = paddle_lr.Run(config, model, loader, accumulate=2, progress=False)
            group ...
            >>> for batch in run:
            ...     run.backward(model(batch).square().mean())
            ...     if run.every("2 steps"):
            ...         print(run.step, end=" ")
            2 4 5
        """
        if duration not in self._periods:
            self._periods[duration] = Period.read(duration, Place(("every",)), self._timeline)
        if not self._has_ended_window:
            return False
        has_ended = self._was_last or self._periods[duration].has_ended(self._progress, self.updated)
        self._is_metric_due |= has_ended
        return has_ended

    def observe(self, metric: Any, count: float | paddle.Tensor | None = None) -> Any:
        """Report validation metrics, on every rank. The run's first drives `best`, `patience` and plateaus.

        Args:
            metric: This rank's number, or a mapping from names to numbers. All are logged.
            count: What this rank's numbers are means over, such as its tokens. By default, the ranks weigh the same.

        Returns:
            The mean over the ranks, or a `dict` of the means.
        """
        means = metrics.means_over_ranks(metric, count)
        self._reporter.observation(self._progress, self.epoch, means)
        name = self._progress.metric_name = self._progress.metric_name or next(iter(means))
        if name in means:
            self._steer_by(means[name])
        elif self._needs_metric and self._is_iterating:
            self._reporter.warn_once("name", metrics.only_logged(means, name))
        return means if isinstance(metric, Mapping) else means[metrics.BARE_NAME]

    def _steer_by(self, metric: float) -> None:
        self._progress.observations += 1
        self._has_observed = True
        self.scheduler.observe(metric)
        if self._history and self._best_mode:
            metrics.count_patience(self._progress, metric, self._best_mode)
            if metrics.is_better(metric, self._best, self._best_mode):
                self._save_best(self._history, metric)

    def _save_best(self, history: History, metric: float) -> None:
        self._loader.move_to(self._progress.position)
        trained = trained_by(self.optimizer)
        used = [holder for holder in self._averages_used.holders if averages_any(holder, trained)]
        with averaged_weights(used[-1]) if used else nullcontext(), self._reporter.stopwatch.set_to(is_running=False):
            history.save_best({**self._record(), "best": {self._best_mode: metric}}, model_only=bool(used))
        self._best = metric

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, no gradients, and the averaged weights if there are any, for a `with` block.

        Afterwards each sublayer has its own mode again, and the model its own weights.
        """
        with ExitStack() as stack:
            stack.enter_context(self._reporter.stopwatch.set_to(is_running=False))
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
        return self._pace.is_over(self._progress)

    @property
    def _is_in_evaluation_mode(self) -> bool:
        if any(layer.training for layer in self._bare_layers):
            return False
        return not any(sublayer.training for layer in self._bare_layers for sublayer in layer.sublayers())

    @property
    def _needs_metric(self) -> bool:
        return bool(self._best_mode) or has_plateau(self.scheduler)

    def _loop(self) -> Iterator[Any]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_iterating", False)
            self._is_iterating = True
            if self._history:
                stack.enter_context(self._history.lock.held())
                stack.callback(self._history.lock.release)
            self._obey_set_epoch(self._loader.requested_position())
            if self._is_over:
                return
            stack.enter_context(self._interruptions.caught())
            stack.enter_context(self._accumulator.active())
            stack.enter_context(self._reporter.looping(self._pace.updates_done(self._progress), self._pace.updates))
            stack.callback(setattr, self, "_batch", None)
            self._save_times.restart_clock()
            self._mode_snapshots = list(map(snapshot_modes, self._layers))
            if self._history:
                self._leaving = Leaving(trained_by(self.optimizer), self._accumulator.statistics)
                self._leaving.before_window(has_averaged=False)
            try:
                while not self._is_over and (yield from self._rest_of_epoch()):
                    pass
            except BaseException:
                self._save_on_leaving()
                raise

    def _rest_of_epoch(self) -> Generator[Any, None, bool]:
        """Yield the remaining batches of the epoch, and return whether the loop continues."""
        self.epoch = self._progress.position.epoch
        first_step = None if self._progress.position.samples else self.step
        with closing(self._loader.batches_from(self._progress.position, ignores_signals=True)) as batches:
            for batch in batches:
                # Each rank may read a stream of its own. The shortest ends the epoch.
                if self._is_stream and votes.highest(batch.is_last):
                    batch = batch._replace(position=Position(self.epoch + 1))
                self._batch = batch
                self._has_ended_window = False
                if self._is_in_evaluation_mode:
                    for restore_modes in self._mode_snapshots:
                        restore_modes()
                yield batch.data
                if self._batch is not None:
                    raise RuntimeError("each batch needs one run.backward(loss); to leave one out, pass count=0")
                if batch.is_last and self.step == first_step and not self._progress.skips and self.grad_norm is None:
                    self._reporter.warn_once(
                        "idle",
                        f"epoch {self.epoch} made no update, because every count was 0; "
                        "check the count that you pass to backward",
                    )
                if not self._accumulator.batches and not self._between_updates():
                    return False
                if batch.is_last:
                    return True
        # Under more ranks, the rest of a saved epoch may make no batch.
        self._progress.position = Position(self.epoch + 1)
        return True

    def _between_updates(self) -> bool:
        """Save if that is due, obey a stop or a signal, and return whether the loop continues.

        This runs after the loop's body.
        """
        if self._leaving:
            self._leaving.pause()
        self._is_metric_due = False
        self._check_scheduler()
        if self._must_settle:  # After every update, so that a save does not change what is drawn.
            generators.settle()
        must_save, is_stopped, signal = self._interruptions.on_any_rank(self._save_times.is_time_up)
        is_ending = self._is_over or is_stopped
        message = "there is no output_dir, so nothing was saved"
        if self._history and (is_ending or must_save or self._save_times.is_due(self._progress, self.updated)):
            message = f"run the same command again to continue from {self._save(self._history)}"
            signal = self._interruptions.on_any_rank().signal
        if signal:
            self._interruptions.settle()
            self._reporter.say(f"Stopped by {signal.name} after {self.step:,} updates; {message}.")
            raise SystemExit(128 + signal)
        if self._pace.is_out_of_patience(self._progress):
            count = self._progress.without_better
            self._reporter.say(f"Finished after {self.step:,} updates, as the last {count} metrics were no better.")
        if self._needs_metric and not self._progress.observations and self._is_over:
            self._reporter.warn_once(
                "metric", "`best` and ReduceOnPlateau got no metric; call run.observe(metric) in the loop"
            )
        if self._leaving and not is_ending:
            self._leaving.before_window(has_averaged=bool(self._averages_used.holders))
        return not is_ending

    def _save(self, history: History, *, prunes: bool = True) -> Path:
        self._loader.move_to(self._progress.position)
        is_kept = self._save_times.is_kept(self._progress, self.updated)
        with self._reporter.stopwatch.set_to(is_running=False):
            if self._reporter.log:
                self._reporter.log.sync()
            path = history.save(self.step, self._record(), prunes=prunes, is_kept=is_kept)
        self._save_times.restart_clock()
        self._progress.saved_step = self.step
        return history.as_given(path)

    def _save_on_leaving(self) -> None:
        history = self._history
        leaving = self._leaving
        if not (history and leaving) or self.step == self._progress.saved_step or self._interruptions.is_aborted:
            return

        def write(is_settled: bool) -> Path:
            self._check_scheduler()
            if self._must_settle and not is_settled:
                generators.settle()
            return self._save(history, prunes=False)

        lacks_metric = self._needs_metric and self._is_metric_due and not self._has_observed
        leaving.save(self.step, write, has_averaged=bool(self._averages_used.holders), lacks_metric=lacks_metric)

    def _obey_set_epoch(self, requested: Position | None) -> None:
        """Move to the position that the script has set on the loader, unless the run is past it.

        The same script sets the same position again when it resumes.
        """
        if requested and (not self.step or requested[:2] > self._progress.position[:2]):
            self._progress.position = requested
            self.epoch = requested.epoch
        self._loader.move_to(self._progress.position)

    def _check_scheduler(self) -> None:
        if self.scheduler.last_epoch != self._progress.scheduler_step:
            raise RuntimeError(
                f"the scheduler was moved from step {self._progress.scheduler_step:,} to "
                f"{self.scheduler.last_epoch:,}, but Run steps and resumes it itself. Remove scheduler.step(); "
                "to load only weights, pass optimizer=None to load_checkpoint"
            )

    def _record(self) -> dict[str, Any]:
        return {**self._progress.record(), "section": self._section, "earlier_sections": self._past.sections}

    def _continue_from(self, record: Mapping[str, Any]) -> None:
        self._progress = Progress.from_record(record, self._loader.position())
        if self._pace.max_steps:
            self.scheduler.step(epoch=self.scheduler.first_step + self.step)
        self.epoch = self._progress.position.epoch
        if self._is_over and not self._progress.position.samples:  # A finished run stays in its last epoch.
            self.epoch -= 1
