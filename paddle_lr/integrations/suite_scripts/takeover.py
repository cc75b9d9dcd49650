"""One optimizer and its scheduler inside a suite's script: built, reported in its log, and resumed at its step."""

from __future__ import annotations

import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle

from ...builders.optimizer import optimizer_of
from ...builders.section import checked_plan, schedule_of, whole_section
from ...config.errors import Finding
from ...config.section import EMA
from ...config.timeline import Timeline
from ...optim import state as named_state
from ...optim.averaged_weights import averaged_tensors
from ...optim.settings.description import describe
from ...optim.settings.names import Model
from ...optim.settings.table import has_ema
from ...optim.state import SCHEDULER
from ...optim.updater import stage_state
from ...paddle_internals.accumulators import parameters_of
from ...paddle_internals.optimizers import before_first_update, replaced
from ...schedules.adapters import has_plateau
from .guard import BUILT

_KEY_OF_AN_AVERAGE = re.compile(r"_(ema|z)_[0-9]+$")


class Takeover:
    """`run` is the script's own, and `batch_size` the samples that one rank puts into an update. `log` is a logger.

    `ema_key` is the suite's own way to ask for an average of the weights, if it has one.
    """

    optimizer: Any

    def __init__(
        self, config: Mapping[str, Any], run: Timeline, batch_size: int | None, log: Any, ema_key: str | None
    ) -> None:
        self._log, self._run, self._ema_key = log, run, ema_key
        self._has_saved_average = False
        self._saved: Mapping[str, Any] | None = None
        with self.logged():
            self._plan = checked_plan(config, Timeline(run.num_iters))._replace(timeline=run)
            self.section = whole_section(self._plan)
            self.scheduler = schedule_of(self._plan, batch_size and batch_size * paddle.distributed.get_world_size())
        if watch := self.scheduler.loop_watch:
            watch.report = self.warn

    def build(self, model: Model, *, master_weights: bool = False, gets_metrics: bool = False) -> Any:
        with self.logged():
            self.optimizer = optimizer_of(self.section, self.scheduler, model, master_weights)
        BUILT.append(self)
        if averaged_tensors(self.optimizer):  # Only by then is it known whether the script resumes.
            before_first_update(self.optimizer, self._refuse_average)
        if has_plateau(self.scheduler) and not gets_metrics:
            self.warn(
                "ReduceOnPlateau gets no metric in this run, so it never lowers the learning rate; "
                "choose another schedule"
            )
        length = f"{math.ceil(self._run.updates or 0)} steps" + f", {self._run.num_iters} an epoch" * bool(
            self._run.num_iters
        )
        self._log.info(f"paddle_lr: built the optimizer for {length}. The first update:\n{describe(self.optimizer)}")
        return self.optimizer

    def _refuse_average(self) -> None:
        """The script evaluates and exports the weights that train, and we cannot reach it there."""
        is_ema = has_ema(self.optimizer)
        problem = "the suite's script evaluates and exports the weights that train, and never their average"
        if self._has_saved_average:
            return self.warn(f"{problem}. This run continues, because its checkpoint has an average")
        remedy = "remove `ema`" if is_ema else "choose another optimizer than ScheduleFreeAdamW"
        instead = f"For an average, use the suite's own {self._ema_key}" if self._ema_key else "The suite keeps none"
        raise self.section.place.at(EMA if is_ema else "name").error(f"{problem}; {remedy}. {instead}")

    def warn(self, message: object) -> None:
        code = f" [{message.code}]" if isinstance(message, Finding) else ""
        self._log.warning(f"paddle_lr: {message}{code}")

    @contextmanager
    def logged(self) -> Iterator[None]:
        """Most suites turn Python's warnings off."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                yield
            finally:
                for message in {str(own.message): own.message for own in caught}.values():
                    self.warn(message)

    @contextmanager
    def keeping_position(self) -> Iterator[None]:
        """For the suite's `set_state_dict`. What it saved of a scheduler may count epochs, or be missing."""
        restore = self.optimizer.set_state_dict

        def restore_tensors(state: Mapping[str, Any]) -> None:
            if self._plan.suite is None:  # With its own keys, the suite built the same optimizer.
                self._check_state(state)
            restore({**state, SCHEDULER: self.scheduler.state_dict()})
            self._saved = state.get(SCHEDULER, {})
            self._has_saved_average = any(map(_KEY_OF_AN_AVERAGE.search, state))

        with replaced(self.optimizer, {"set_state_dict": restore_tensors}):
            yield

    def _check_state(self, state: Mapping[str, Any]) -> None:
        """Paddle would fail at the next update, or drop the state of another optimizer in silence."""
        named = {parameter.name: parameter for parameter in parameters_of(self.optimizer)}
        try:
            saved = named_state.by_parameter(state, {name: name for name in named})
            # The trial must not use up the names under which Paddle looks for the state.
            with paddle.utils.unique_name.guard():
                stage_state(self.optimizer, named, saved)
        except ValueError as error:
            raise self.section.place.error(
                f"the checkpoint is not of this optimizer: {error}. Resume with the optimizer that wrote it, or load "
                "it as pretrained weights"
            ) from None

    def resume_after(self, done: int) -> None:
        """The script goes on after `done` epochs, or updates if it has no epochs. Only plateaus come from the state."""
        saved, self._saved, scheduler = self._saved, None, self.scheduler
        if saved is None and not done:
            return
        saved, step = saved or {}, done * (self._run.num_iters or 1)
        own = {key: value for key, value in scheduler.state_dict().items() if key in ("iter_step", "num_iters")}
        with self.logged():
            scheduler.stage_state(
                {**saved.get("LinearWarmup_LR", saved), **own, "last_epoch": scheduler.first_step + step}
            )()
        self._log.info(f"paddle_lr: resumed at step {step}, with the learning rate {scheduler.last_lr:g}")
        if not math.isclose(rate := float(saved.get("last_lr", scheduler.last_lr)), scheduler.last_lr, rel_tol=1e-6):
            self.warn(
                f"the checkpoint was saved at the learning rate {rate:g}, but the script goes on at step {step}, "
                "where the rate "
                "is another. Either the config has changed, or the checkpoint is from the middle of an epoch. "
                "Check which, before you rely on this run"
            )


def following(load: Callable[..., Any], done_by: Callable[[Any], int]) -> Callable[..., Any]:
    """A suite's function that resumes. `done_by` reads from its result how far the run has come."""

    @functools.wraps(load)
    def load_and_follow(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for takeover in BUILT:
                stack.enter_context(takeover.keeping_position())
            result = load(*args, **kwargs)
        for takeover in BUILT:
            takeover.resume_after(done_by(result))
        return result

    return load_and_follow


def run_of(num_iters: int, epochs: Any) -> Timeline:
    if num_iters < 1:
        raise ValueError("an epoch has no update: the training data is smaller than one batch. Lower the batch size")
    return Timeline.given(num_iters, epochs)
