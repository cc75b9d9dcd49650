"""`configure_trainer`, for the trainers of PaddleNLP and PaddleFormers."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from ..builders.choices import takes_betas
from ..builders.optimizer import needs_master_weights, optimizer_of
from ..builders.section import Config, checked_plan, loaded, reviewed_schedule_of, whole_section
from ..config.errors import ConfigWarning, Place, shown, unknown
from ..config.placed import assembled, located_items, place_of
from ..config.section import Section
from ..config.timeline import Timeline
from ..distributed.ranks import from_every_rank
from ..optim.settings.description import group_lrs
from ..optim.settings.names import named_parameters
from ..paddle_internals.dtypes import is_half
from ..paddle_internals.optimizers import global_norm_limit, innermost, replaced, scheduler_of
from ..paddle_internals.trainer import around_wrapping
from ..run import section_record
from ..schedules.adapters import has_plateau
from ..schedules.scheduler import Scheduler
from ..suites.dialects import TRAINER
from ..suites.plans import Plan, plan_of
from .averages import TrainerAverages
from .monitoring import follow_metric
from .trainer_arguments import (
    LIBRARIES,
    library_of,
    refuse_conflicts,
    replaced_arguments,
    replaced_methods,
    with_arguments,
)
from .trainer_checkpoints import check_state_can_be_kept, keep_state_in_checkpoints
from .trainer_record import compare_on_resume, save_record


def configure_trainer(trainer: Any, config: Config, *, monitor: str = "eval_loss") -> None:
    """Make a trainer of PaddleNLP or PaddleFormers build its optimizer and scheduler from a config, in each `train()`.

    The length of the run and the batch size come from the trainer. A section without `name` adds to its arguments.
    Those that the config replaces give a warning. If the section keeps an average of the weights, the trainer
    evaluates and exports that.

    Args:
        trainer: A `Trainer` or `PromptTrainer`, created without `optimizers`.
        config: The path of a file, or its mapping.
        monitor: The metric that `ReduceOnPlateau` gets after each evaluation.

    Example:
        >>> import tempfile, paddle, paddle_lr
        >>> from paddlenlp.trainer import Trainer, TrainingArguments
        >>> args = TrainingArguments(tempfile.mkdtemp(), device="cpu", max_steps=10, report_to=["none"])
        >>> trainer = Trainer(paddle.nn.Linear(2, 2), args=args)
        >>> config = {"OPTIMIZER": {"name": "Lion", "learning_rate": 1e-4}}
        >>> paddle_lr.configure_trainer(trainer, config)  # Then call trainer.train().
    """
    callback_class = _callback_class(trainer)
    config = loaded(config)
    plan = _as_written(with_arguments(config, trainer.args), 1)
    if "create_optimizer_and_scheduler" in vars(trainer):
        raise ValueError("this trainer already has a config; call configure_trainer once")
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise ValueError("this trainer already has an optimizer or a scheduler; leave out its `optimizers` argument")
    refuse_conflicts(trainer.args)
    section = whole_section(plan)
    section.require_accumulate(trainer.args.gradient_accumulation_steps, "the trainer's gradient_accumulation_steps")
    _report_ignored_arguments(trainer, config, section)
    training = _Training(trainer, config, monitor)

    class SchedulerKeeper(callback_class):  # type: ignore[misc, valid-type]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            _follow(trainer.lr_scheduler, trainer.state.global_step)

        def on_step_end(self, *_: Any, **__: Any) -> None:
            training.keep_scheduler()

        # Other callbacks may have run since the last update.
        on_optimizer_begin = on_step_end

        def on_save(self, *_: Any, **__: Any) -> None:
            save_record(trainer, training.record)

        def on_evaluate(self, *_: Any, metrics: Mapping[str, float], **__: Any) -> None:
            _feed_plateaus(trainer, monitor, metrics)

    class BestAverageLoader(callback_class):  # type: ignore[misc, valid-type]
        def on_train_end(self, *_: Any, **__: Any) -> None:
            averages.load_best()
            _follow(trainer.lr_scheduler, trainer.state.global_step)

    trainer.create_optimizer_and_scheduler = training.build
    around_wrapping(trainer, training.wrapping)
    keep_state_in_checkpoints(trainer)
    compare_on_resume(trainer, training.changes_since)
    _log_group_rates(trainer)
    averages = TrainerAverages(trainer)
    trainer.add_callback(SchedulerKeeper())
    trainer.callback_handler.callbacks.insert(0, BestAverageLoader())  # Another callback may export the model.


def _log_group_rates(trainer: Any) -> None:
    log = trainer.log

    @wraps(log)
    def log_with_rates(logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        rates = group_lrs(trainer.optimizer) if "learning_rate" in logs else {}
        if len(rates) > 1:
            logs.update({f"learning_rate/{group}": rate for group, rate in rates.items()})
        log(logs, *args, **kwargs)

    trainer.log = log_with_rates


def _callback_class(trainer: Any) -> type:
    """Return the callback class of the trainer's own library. Either library may be the only one installed."""
    for cls in type(trainer).__mro__:
        if cls.__name__ == "Trainer" and library_of(cls) in LIBRARIES:
            return importlib.import_module(f"{library_of(cls)}.trainer").TrainerCallback
    raise TypeError(f"trainer must be a Trainer of PaddleNLP or PaddleFormers; got {shown(trainer)}")


class _Training:
    """This holds what the section gives a trainer. Each `train()` builds it anew."""

    _plan: Plan
    _scheduler: Scheduler
    _new_optimizer: Callable[[], Any]

    def __init__(self, trainer: Any, config: Mapping[str, Any], monitor: str) -> None:
        self._trainer = trainer
        self._config = config
        self._monitor = monitor
        self._parameters: list[Any] = []
        self._is_new = False
        self._has_warned = False

    def build(self, num_training_steps: int) -> None:
        trainer = self._trainer
        args = trainer.args
        # To the trainer, a stream without a length is one epoch.
        timeline = Timeline(_updates_per_epoch(trainer) or num_training_steps, max_steps=num_training_steps)
        plan = checked_plan(with_arguments(self._config, args), timeline)
        self._plan = plan
        _report_other_run(self._config, timeline)
        batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
        scheduler = reviewed_schedule_of(plan, batch_size)
        section = _with_trainers_clip(whole_section(plan), args)
        if has_plateau(scheduler) and args.evaluation_strategy.value == "no":
            section.place.warn("ReduceOnPlateau gets no metric: set the trainer's evaluation_strategy", "other")
        follow_metric(scheduler, self._monitor, _trainers_direction(args, self._monitor))
        # At the level O2, the trainer also keeps master weights for a model that was loaded in half precision.
        uses_half = args.fp16 or args.bf16 or any(map(is_half, trainer.model.parameters()))
        master_weights = needs_master_weights(uses_half, args.fp16_opt_level)
        self._new_optimizer = partial(optimizer_of, section, scheduler, trainer.model, master_weights)
        self._build_optimizer()
        trainer.lr_scheduler = scheduler
        self._scheduler = scheduler
        self._is_new = True

    @property
    def record(self) -> dict[str, Any]:
        return section_record.record_of(self._plan)

    def changes_since(self, record: Mapping[str, Any]) -> str:
        return section_record.difference(record, with_arguments(self._config, self._trainer.args), self._plan)

    def _build_optimizer(self) -> None:
        optimizer = self._new_optimizer()
        check_state_can_be_kept(self._trainer, optimizer)
        self._trainer.optimizer = optimizer
        self._parameters = self._current_parameters()

    def _current_parameters(self) -> list[Any]:
        return list(named_parameters(self._trainer.model).values())

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        args = self._trainer.args
        if not self._is_new:  # The trainer also comes here to evaluate.
            yield
            return
        self._is_new = False
        # A resumed PromptTrainer replaces its template, parameters and all. PaddleNLP 3 does that after `build`.
        if list(map(id, self._parameters)) != list(map(id, self._current_parameters())):
            self._build_optimizer()
        # Unless `max_grad_norm` is 0, PaddleFormers patches fleet's clip to log the norm. That needs such a clip and
        # master gradients, and under `train_mtp_only` it would keep the ranks from adding up their norms.
        can_log = args.amp_master_grad and not getattr(args, "train_mtp_only", False)
        limit = global_norm_limit(self._trainer.optimizer) if can_log else None
        with replaced(args, {"max_grad_norm": limit or 0.0}):
            yield

    def keep_scheduler(self) -> None:
        trainer = self._trainer
        scheduler = self._scheduler
        if trainer.lr_scheduler is not scheduler or scheduler_of(innermost(trainer.optimizer)) is not scheduler:
            raise RuntimeError(
                "the optimizer or the scheduler of the OPTIMIZER section was replaced during training, "
                "perhaps by a callback; write that change in the section"
            )
        if scheduler.last_epoch > scheduler.first_step + trainer.state.global_step and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "something besides the trainer steps the scheduler, perhaps a callback; that has no effect, "
                "as the scheduler stays at the trainer's global_step. Remove that call",
                stacklevel=1,
            )
        _follow(scheduler, trainer.state.global_step)


def _trainers_direction(args: Any, monitor: str) -> bool | None:
    """Say whether a higher `monitor` is better, if the trainer chooses its best model by the same metric."""
    is_same = (args.metric_for_best_model or "").removeprefix("eval_") == monitor.removeprefix("eval_")
    return args.greater_is_better if is_same else None


def _with_trainers_clip(section: Section, args: Any) -> Section:
    if "grad_clip" in section.written or not args.max_grad_norm or args.max_grad_norm < 0:
        return section
    place = Place(("max_grad_norm",))
    written = located_items(section.written, section.place)
    clip = assembled(place, {"name": "ClipGradByGlobalNorm", "value": args.max_grad_norm})
    with_clip = assembled(section.place, {**written, "grad_clip": clip})
    return replace(section, written=with_clip, place=with_clip.place)


def _updates_per_epoch(trainer: Any) -> int | None:
    """Return the same number on every rank. A rank that reads no data itself has a loader without a length."""
    loader = trainer.get_train_dataloader()
    try:
        updates = max(1, len(loader) // trainer.args.gradient_accumulation_steps)
    except (RuntimeError, TypeError, ValueError):
        updates = None
    return next(filter(None, from_every_rank(updates)), None)


def _follow(scheduler: Scheduler, global_step: int) -> None:
    """The trainer also counts the updates that AMP skips, and may resume from a scheduler that stood elsewhere."""
    if scheduler.last_epoch != scheduler.first_step + global_step:
        scheduler.step(epoch=scheduler.first_step + global_step)


def _as_written(config: Mapping[str, Any], num_iters: int | None) -> Plan:
    """Return the plan that the config itself gives. Its warnings are left to the plan for the trainer's own run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConfigWarning)
        return plan_of(config, Timeline(num_iters), takes_betas)


def _report_other_run(config: Mapping[str, Any], run: Timeline) -> None:
    section, written, suite, _ = _as_written(config, run.num_iters)
    is_default = suite == TRAINER and {"num_train_epochs", "max_steps", "epochs"}.isdisjoint(config)
    if written.updates is not None and not is_default and int(written.updates) != run.max_steps:
        place = section.place if suite else place_of(config, Place()).at("epochs" if written.epochs else "max_steps")
        subject = "the length of the run in this file has" if suite else "has"
        epochs = (run.max_steps or 0) / run.updates_per_epoch(place)
        place.warn(
            f"{subject} no effect: the trainer runs for {epochs:g} epochs, which are {run.max_steps} updates. "
            "Remove it, or make the two agree",
            "no-effect",
        )


def _report_ignored_arguments(trainer: Any, config: Mapping[str, Any], section: Section) -> None:
    ignored = replaced_arguments(trainer, config, section)
    if ignored:
        listed = ", ".join(f"{name}={value}" for name, value in ignored.items())
        warnings.warn(
            f"the OPTIMIZER section replaces these arguments of the trainer: {listed}. Remove them", stacklevel=3
        )
    methods = replaced_methods(trainer)
    if methods:
        warnings.warn(
            f"the OPTIMIZER section replaces these methods of the trainer: {', '.join(methods)}. Remove them",
            stacklevel=3,
        )


def _feed_plateaus(trainer: Any, monitor: str, metrics: Mapping[str, float]) -> None:
    if trainer.is_in_train and has_plateau(trainer.lr_scheduler):
        key = monitor if monitor in metrics or monitor.startswith("eval_") else f"eval_{monitor}"
        if key in metrics:
            trainer.lr_scheduler.observe(metrics[key])
        # Of several evaluation sets, each reports alone.
        elif not isinstance(trainer.eval_dataset, dict) or not key.startswith(_prefixes(trainer, metrics)):
            raise ValueError(unknown("metric", monitor, metrics))


def _prefixes(trainer: Any, metrics: Mapping[str, float]) -> tuple[str, ...]:
    """Return the prefixes of the other evaluation sets' metrics."""
    return tuple(f"eval_{name}_" for name in trainer.eval_dataset if f"eval_{name}_runtime" not in metrics)
