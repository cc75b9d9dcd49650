"""One optimizer and its scheduler inside a suite's script: built, reported in its log, and resumed at its step."""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any, NamedTuple

import paddle

from ...builders.optimizer import optimizer_of
from ...builders.review import peaks_in_run, review_schedules
from ...builders.section import checked_plan, schedule_of, whole_section
from ...builders.small_batch import Recipe, recipe_in, warn_of_small_batch
from ...config.errors import ConfigError, ConfigWarning, Finding
from ...config.placed import SECTION
from ...config.section import EMA, accumulate_in
from ...config.timeline import Timeline
from ...optim.averaged_weights import averaged_tensors
from ...optim.settings.description import describe
from ...optim.settings.names import Model
from ...optim.settings.table import has_ema
from ...optim.state import SCHEDULER, by_parameter
from ...optim.updater import stage_state
from ...paddle_internals.accumulators import parameters_of
from ...paddle_internals.optimizers import Gradients, around_updates, replaced
from ...schedules import analysis
from ...schedules.adapters import has_plateau
from ...schedules.scheduler import Scheduler
from ...suites.overrides import Override
from ...suites.plans import Plan, one_by_one
from .accumulation import Windows
from .dead_runs import stop_if_dead
from .fixes import Fixer
from .guard import EndOfScript, Takeovers
from .paddlex import RECIPE_VARIABLE
from .range_test import ScriptRangeTest
from .script_config import config_file, with_overrides

_KEY_OF_AN_AVERAGE = re.compile(r"_(ema|z)_[0-9]+$")


class Host(NamedTuple):
    """What an adapter knows of its script.

    Attributes:
        run: The script's timeline, in its own steps.
        batch_size: The samples that one rank puts into such a step.
        log: A logger.
        ema_key: The suite's own way to ask for an average of the weights, if it has one.
        accumulation: If the suite accumulates by itself, the batches in a step and the key that says so.
        sums_batches: Whether the loss grows with the batch size, so that `accumulate` must not average.
        skipped_batches: The batches that the script counts in an epoch, and leaves out.
    """

    run: Timeline
    batch_size: int | None
    log: Any
    ema_key: str | None
    accumulation: tuple[int, str] | None = None
    sums_batches: bool = False
    skipped_batches: int = 0


class Takeover:
    """Build an optimizer and its scheduler in a suite's place. The takeover then joins `takeovers`.

    `config` has the command's overrides. If it lists several optimizers, `index` chooses one.

    Attributes:
        before_update: Is called before each update.
    """

    optimizer: Any

    def __init__(self, takeovers: Takeovers, config: Mapping[str, Any], host: Host, index: int = 0) -> None:
        self._takeovers = takeovers
        self._host = host
        self._config = config
        self._index = index
        self._log = host.log
        self._has_saved_average = False
        self._must_check_average = False
        self._saved_scheduler: Mapping[str, Any] | None = None
        self._is_planned = False
        self.before_update: Callable[[], None] = lambda: None
        size = 1 if host.accumulation else accumulate_in(config) or 1
        self.windows = None if size == 1 else _windows_of(host, size)
        self._run = _in_updates(self.windows, host.run) if self.windows else host.run
        self._global_batch_size = host.batch_size and host.batch_size * size * paddle.distributed.get_world_size()
        self._recipe = _recipe()
        with self.logged():
            self.plan, self.scheduler = self._reviewed(config)
            self.section = whole_section(self.plan)
            if host.accumulation:
                self.section.require_accumulate(*host.accumulation)
            self._is_planned = True
        if self.scheduler.loop_watch:
            self.scheduler.loop_watch.report = self.warn
        self.range_test = ScriptRangeTest(self.scheduler) if takeovers.is_range_test else None
        if self.range_test:
            self.scheduler = self.range_test.scheduler

    def _reviewed(self, config: Mapping[str, Any]) -> tuple[Plan, Scheduler]:
        plan = checked_plan(one_by_one(config)[self._index], Timeline(self._run.num_iters))
        plan = plan._replace(timeline=self._run)
        scheduler = schedule_of(plan, self._global_batch_size)
        if not self._takeovers.is_range_test:  # It follows no schedule.
            review_schedules(plan, scheduler)
            if self._recipe and self._global_batch_size:
                warn_of_small_batch(self._recipe, plan, scheduler, self._global_batch_size)
        return plan, scheduler

    @property
    def batch_factor(self) -> float:
        """What `scale_lr` multiplies the rates by."""
        return self.section.scale_lr.factor(self._global_batch_size) if self.section.scale_lr else 1.0

    @cached_property
    def _fixer(self) -> Fixer:
        def review(options: Sequence[Override]) -> None:
            whole_section(self._reviewed(with_overrides(self._config, options))[0])

        is_alone = len(one_by_one(self._config)) == 1
        peak = analysis.peak(self.scheduler.curve) / self.batch_factor if is_alone else None
        return Fixer(self._config, self._run, review, peak)

    @property
    def has_updated(self) -> bool:
        """Whether the last batch ended in an update."""
        return self.windows is None or self.windows.has_updated

    def build(
        self, model: Model, *, master_weights: bool = False, gets_metrics: bool = False, is_last: bool = True
    ) -> Any:
        """Build the optimizer. A dry run ends after the script's last, before it can train or save."""
        with self.logged():
            self.optimizer = optimizer_of(self.section, self.scheduler, model, master_weights)
        self._takeovers.built.append(self)
        around_updates(self.optimizer, self._on_step)
        if self.windows and not self.range_test:
            self.windows.gate(self.scheduler)
        self._must_check_average = bool(averaged_tensors(self.optimizer))
        if has_plateau(self.scheduler) and not gets_metrics:
            self.warn(
                "ReduceOnPlateau gets no metric in this run, so it never lowers the learning rate; "
                "choose another schedule"
            )
        self._announce()
        if self._takeovers.is_dry_run and self._must_check_average:
            self._refuse_average()
        if self._takeovers.is_dry_run and is_last:
            raise EndOfScript
        return self.optimizer

    def _announce(self) -> None:
        if self.range_test:
            self._log.info(f"paddle_lr: the range test makes up to {self.range_test.sweep.steps} updates")
            return
        length = f"{self._run.whole_updates} updates"
        if self._run.num_iters:
            length += f", {self._run.num_iters} an epoch"
        if self._global_batch_size:
            length += f", with a global batch of {self._global_batch_size}"
        if self.windows:
            length += f" ({self.windows.size} batches in each update)"
        table = describe(self.optimizer).with_peaks(peaks_in_run(self.plan, self.scheduler))
        self._log.info(f"paddle_lr: built the optimizer for {length}. The first update:\n{table}")

    def _on_step(self, apply: Callable[[Gradients], Any], gradients: Gradients) -> None:
        if self.windows:
            self.windows.add(self.optimizer, gradients, partial(self._update, apply))
        else:
            self._update(apply, gradients)

    def _update(self, apply: Callable[[Gradients], Any], gradients: Gradients) -> None:
        if self._must_check_average:  # Only now is it known whether the script resumes.
            self._refuse_average()
            self._must_check_average = False
        self.before_update()
        if self.range_test:
            self.range_test.before_update()
            apply(gradients)
            self.range_test.after_update()
        else:
            apply(gradients)
            stop_if_dead(self.optimizer)

    def _refuse_average(self) -> None:
        """Refuse a new average. The script evaluates and exports the weights that train, out of our reach."""
        is_ema = has_ema(self.optimizer)
        problem = "the suite's script evaluates and exports the weights that train, and never their average"
        if self._has_saved_average:
            self.warn(f"{problem}. This run continues, because its checkpoint has an average")
            return
        remedy = "remove `ema`" if is_ema else "choose another optimizer than ScheduleFreeAdamW"
        ema_key = self._host.ema_key
        instead = f"For an average, use the suite's own {ema_key}" if ema_key else "The suite keeps none"
        raise self.section.place.at(EMA if is_ema else "name").error(f"{problem}; {remedy}. {instead}")

    def warn(self, message: object) -> None:
        code = f" [{message.code}]" if isinstance(message, Finding) else ""
        options = self._fixer.options_for(message) if isinstance(message, ConfigWarning) and self._is_planned else ""
        fix = f". To fix it, add after `paddle-lr run`: {options}" if options else ""
        self._log.warning(f"paddle_lr: {message}{code}{fix}")

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Send warnings to the suite's log, as most suites turn Python's warnings off."""
        caught: list[warnings.WarningMessage] = []
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                yield
        finally:
            distinct = {str(warning.message): warning.message for warning in caught}
            for message in distinct.values():
                self.warn(message)

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        """Keep the suite's call of `set_state_dict` from moving the scheduler.

        What the suite saved of a scheduler may count epochs, or be missing.
        """
        restore = self.optimizer.set_state_dict

        def restore_tensors(state: Mapping[str, Any]) -> None:
            if SECTION in self._config:  # With its own keys, the suite built the same optimizer.
                self._check_state(state)
            restore({**state, SCHEDULER: self.scheduler.state_dict()})
            self._saved_scheduler = state.get(SCHEDULER, {})
            self._has_saved_average = any(map(_KEY_OF_AN_AVERAGE.search, state))

        with replaced(self.optimizer, {"set_state_dict": restore_tensors}):
            yield

    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Refuse the state of another optimizer. Paddle would fail at the next update, or drop it in silence."""
        named = {parameter.name: parameter for parameter in parameters_of(self.optimizer)}
        try:
            saved = by_parameter(state, {name: name for name in named})
            # The trial must not use up the names under which Paddle looks for the state.
            with paddle.utils.unique_name.guard():
                stage_state(self.optimizer, named, saved)
        except ValueError as error:
            raise self.section.place.error(
                f"the checkpoint is not of this optimizer: {error}. Resume with the optimizer that wrote it, or load "
                "it as pretrained weights"
            ) from None

    def resume_after(self, done: int) -> None:
        """Move the scheduler past `done` epochs, or batches if the script has no epochs.

        Only plateaus come from the saved state.
        """
        scheduler = self.scheduler
        saved = self._saved_scheduler
        self._saved_scheduler = None
        if self.range_test or (saved is None and not done):
            return
        saved = saved or {}
        step = done * (self._run.num_iters or 1)
        if self.windows:
            self.windows.batches = done * (self.windows.period if self._run.num_iters else 1)
            step = self.windows.step
        clock = {key: value for key, value in scheduler.state_dict().items() if key in ("iter_step", "num_iters")}
        state = {**saved.get("LinearWarmup_LR", saved), **clock, "last_epoch": scheduler.first_step + step}
        with self.logged():
            restore = scheduler.stage_state(state)
            restore()
        self._log.info(f"paddle_lr: resumed at step {step}, with the learning rate {scheduler.last_lr:g}")
        rate = float(saved.get("last_lr", scheduler.last_lr))
        if not math.isclose(rate, scheduler.last_lr, rel_tol=1e-6):
            self.warn(
                f"the checkpoint was saved at the learning rate {rate:g}, but the script continues at step {step}, "
                "where the rate is another. Either the config has changed, or the checkpoint is from the middle of "
                "an epoch. Check which, before you rely on this run"
            )


def _windows_of(host: Host, size: int) -> Windows:
    period = host.run.num_iters - host.skipped_batches if host.run.num_iters else host.run.whole_updates
    return Windows(size, max(1, period), host.sums_batches)


def _in_updates(windows: Windows, run: Timeline) -> Timeline:
    updates = windows.steps_in_period
    return replace(run, num_iters=updates) if run.num_iters else replace(run, max_steps=updates)


def _recipe() -> Recipe | None:
    from_paddlex = os.environ.get(RECIPE_VARIABLE)
    if from_paddlex:
        return Recipe(*json.loads(from_paddlex))._replace(is_from_paddlex=True)
    file = config_file()
    return recipe_in(file) if file else None


def following(takeovers: Takeovers, load: Callable[..., Any], done_by: Callable[[Any], int]) -> Callable[..., Any]:
    """Wrap a suite's function that resumes. `done_by` reads from its result how far the run has come."""

    @wraps(load)
    def load_and_follow(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for takeover in takeovers.built:
                stack.enter_context(takeover.keeping_position())
            result = load(*args, **kwargs)
        for takeover in takeovers.built:
            takeover.resume_after(done_by(result))
        return result

    return load_and_follow


def run_of(num_iters: int, epochs: Any) -> Timeline:
    if num_iters < 1:
        raise ConfigError("an epoch has no update: the training data is smaller than one batch. Lower the batch size")
    return Timeline.given(num_iters, epochs)
