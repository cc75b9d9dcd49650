"""One optimizer and its scheduler inside a suite's script: built, reported in its log, and resumed at its step."""

from __future__ import annotations

import functools
import inspect
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import paddle

from ...builders.optimizer import optimizer_of
from ...builders.section import checked_plan, reviewed_schedule_of, whole_section
from ...config.errors import ConfigError, Finding
from ...config.section import EMA
from ...config.timeline import Timeline
from ...optim.averaged_weights import averaged_tensors
from ...optim.settings.description import describe
from ...optim.settings.names import Model
from ...optim.settings.table import has_ema
from ...optim.state import SCHEDULER, by_parameter
from ...optim.updater import stage_state
from ...paddle_internals.accumulators import parameters_of
from ...paddle_internals.optimizers import after_each_update, before_first_update, replaced
from ...schedules.adapters import has_plateau
from .dead_runs import stop_if_dead
from .guard import EndOfDryRun, Takeovers

_KEY_OF_AN_AVERAGE = re.compile(r"_(ema|z)_[0-9]+$")


class Takeover:
    """Build an optimizer and its scheduler in a suite's place. The takeover then joins `takeovers`.

    `run` is the script's timeline, and `batch_size` the samples that one rank puts into an update. `log` is a logger.
    `ema_key` is the suite's own way to ask for an average of the weights, if it has one.
    """

    optimizer: Any

    def __init__(
        self,
        takeovers: Takeovers,
        config: Mapping[str, Any],
        run: Timeline,
        batch_size: int | None,
        log: Any,
        ema_key: str | None,
    ) -> None:
        self._takeovers = takeovers
        self._log = log
        self._run = run
        self._ema_key = ema_key
        self._has_saved_average = False
        self._saved_scheduler: Mapping[str, Any] | None = None
        self._global_batch_size = batch_size and batch_size * paddle.distributed.get_world_size()
        with self.logged():
            self.plan = checked_plan(config, Timeline(run.num_iters))._replace(timeline=run)
            self.section = whole_section(self.plan)
            self.scheduler = reviewed_schedule_of(self.plan, self._global_batch_size)
        if self.scheduler.loop_watch:
            self.scheduler.loop_watch.report = self.warn

    def build(
        self, model: Model, *, master_weights: bool = False, gets_metrics: bool = False, is_last: bool = True
    ) -> Any:
        """Build the optimizer. A dry run ends after the script's last, before it can train or save."""
        with self.logged():
            self.optimizer = optimizer_of(self.section, self.scheduler, model, master_weights)
        self._takeovers.built.append(self)
        after_each_update(self.optimizer, stop_if_dead)
        if averaged_tensors(self.optimizer):  # Only by then is it known whether the script resumes.
            before_first_update(self.optimizer, self._refuse_average)
        if has_plateau(self.scheduler) and not gets_metrics:
            self.warn(
                "ReduceOnPlateau gets no metric in this run, so it never lowers the learning rate; "
                "choose another schedule"
            )
        length = f"{math.ceil(self._run.updates or 0)} updates"
        if self._run.num_iters:
            length += f", {self._run.num_iters} an epoch"
        if self._global_batch_size:
            length += f", with a global batch of {self._global_batch_size}"
        self._log.info(f"paddle_lr: built the optimizer for {length}. The first update:\n{describe(self.optimizer)}")
        if self._takeovers.is_dry_run and averaged_tensors(self.optimizer):
            self._refuse_average()
        if self._takeovers.is_dry_run and is_last:
            raise EndOfDryRun
        return self.optimizer

    def _refuse_average(self) -> None:
        """Refuse a new average. The script evaluates and exports the weights that train, out of our reach."""
        is_ema = has_ema(self.optimizer)
        problem = "the suite's script evaluates and exports the weights that train, and never their average"
        if self._has_saved_average:
            self.warn(f"{problem}. This run continues, because its checkpoint has an average")
            return
        remedy = "remove `ema`" if is_ema else "choose another optimizer than ScheduleFreeAdamW"
        instead = f"For an average, use the suite's own {self._ema_key}" if self._ema_key else "The suite keeps none"
        raise self.section.place.at(EMA if is_ema else "name").error(f"{problem}; {remedy}. {instead}")

    def warn(self, message: object) -> None:
        code = f" [{message.code}]" if isinstance(message, Finding) else ""
        self._log.warning(f"paddle_lr: {message}{code}")

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Send warnings to the suite's log, as most suites turn Python's warnings off."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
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
            if self.plan.suite is None:  # With its own keys, the suite built the same optimizer.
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
        """Move the scheduler past `done` epochs, or updates if the script has no epochs.

        Only plateaus come from the saved state.
        """
        scheduler = self.scheduler
        saved = self._saved_scheduler
        self._saved_scheduler = None
        if saved is None and not done:
            return
        saved = saved or {}
        step = done * (self._run.num_iters or 1)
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


def following(takeovers: Takeovers, load: Callable[..., Any], done_by: Callable[[Any], int]) -> Callable[..., Any]:
    """Wrap a suite's function that resumes. `done_by` reads from its result how far the run has come."""

    @functools.wraps(load)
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


def replace_everywhere(module: ModuleType, name: str, new: Any) -> None:
    """Replace an attribute of `module`, also in the modules that imported it by name, such as the script."""
    old = getattr(module, name)
    for other in [module, *sys.modules.values()]:
        if type(other) is ModuleType and vars(other).get(name) is old:
            setattr(other, name, new)


def config_around(key: str, part: Any) -> Any:
    """Return the config that has `part` under `key`.

    A suite gives its builder only that part. The whole is a variable of a caller, or an attribute of its `self`.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back:
        frame = frame.f_back
        variables = frame.f_locals
        attributes = getattr(variables.get("self"), "__dict__", {})
        for value in (*variables.values(), *attributes.values()):
            if isinstance(value, dict) and value.get(key) is part:
                return value
    raise RuntimeError(f"paddle_lr cannot find the config that {key} belongs to; pass config[{key!r}], not a copy")
