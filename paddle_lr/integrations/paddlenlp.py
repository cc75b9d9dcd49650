"""`configure_trainer`, for PaddleNLP's `Trainer` and `PromptTrainer`."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from ..builders.optimizer import needs_master_weights, optimizer_of
from ..builders.section import Config, checked_plan, loaded, schedule_of, whole_section
from ..config.errors import ConfigWarning, Place, unknown
from ..config.placed import place_of
from ..config.section import Section
from ..config.timeline import Timeline
from ..distributed.ranks import from_every_rank
from ..optim import named_state
from ..optim.names import named_parameters
from ..paddle_internals.trainer import restore_optimizer_with
from ..schedules.adapters import has_plateau
from ..schedules.scheduler import Scheduler
from ..suites.plans import Plan, plan_of
from .monitoring import check_direction

_REPLACED_ARGUMENTS = (
    *("optim", "learning_rate", "weight_decay", "max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("lr_scheduler_type", "warmup_ratio", "warmup_steps", "decay_steps", "num_cycles", "lr_end", "power"),
    *("ppt_learning_rate", "ppt_weight_decay", "ppt_adam_beta1", "ppt_adam_beta2", "ppt_adam_epsilon"),
)


def configure_trainer(trainer: Any, config: Config, *, monitor: str = "eval_loss") -> None:
    """Make `trainer.train()` build its optimizer and scheduler from a config, for the trainer's own run.

    Arguments of the trainer that the section replaces are reported. Plateaus follow the metric `monitor`.
    """
    from paddlenlp.trainer import TrainerCallback

    class SchedulerKeeper(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            _follow(trainer.lr_scheduler, trainer.state.global_step)

        on_step_end = on_train_begin

        def on_evaluate(self, *_: Any, metrics: Mapping[str, float], **__: Any) -> None:
            _feed_plateaus(trainer, monitor, metrics)

    config = loaded(config)
    plan = _as_written(config, 1)
    if "create_optimizer_and_scheduler" in vars(trainer):
        raise ValueError("this trainer already has a config")
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise ValueError("this trainer already has an optimizer or a scheduler; leave out its `optimizers` argument")
    _report_ignored_arguments(trainer, whole_section(plan))
    # Built at train(), since a resumed PromptTrainer first replaces its template, parameters and all.
    trainer.create_optimizer_and_scheduler = partial(_build, trainer, config, monitor)
    restore_optimizer_with(trainer, partial(_restorer, trainer))
    trainer.add_callback(SchedulerKeeper())


def _build(trainer: Any, config: Mapping[str, Any], monitor: str, num_training_steps: int) -> None:
    args = trainer.args
    # To the trainer, a stream without a length is one epoch.
    timeline = Timeline(_updates_per_epoch(trainer) or num_training_steps, max_steps=num_training_steps)
    plan = checked_plan(config, timeline)
    _report_other_run(config, timeline)
    batch_size = args.train_batch_size * args.gradient_accumulation_steps * args.dataset_world_size
    scheduler, section = schedule_of(plan, batch_size), whole_section(plan)
    if has_plateau(scheduler) and args.evaluation_strategy.value == "no":
        section.place.warn("ReduceOnPlateau gets no metric: set the trainer's evaluation_strategy", "other")
    check_direction(scheduler, monitor)
    master_weights = needs_master_weights(args.fp16 or args.bf16, args.fp16_opt_level)
    trainer.optimizer, trainer.lr_scheduler = optimizer_of(section, scheduler, trainer.model, master_weights), scheduler


def _updates_per_epoch(trainer: Any) -> int | None:
    """The same on every rank. One that reads no data itself has a loader without a length."""
    loader = trainer.get_train_dataloader()
    try:
        own = max(1, len(loader) // trainer.args.gradient_accumulation_steps)
    except (RuntimeError, TypeError, ValueError):
        own = None
    return next(filter(None, from_every_rank(own)), None)


def _follow(scheduler: Scheduler, global_step: int) -> None:
    """The trainer also counts the updates that AMP skips, and may resume from a scheduler that stood elsewhere."""
    if scheduler.last_epoch != scheduler._start + global_step:
        scheduler.step(epoch=scheduler._start + global_step)


def _as_written(config: Mapping[str, Any], num_iters: int | None) -> Plan:
    """Its warnings are left to the plan for the trainer's own run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConfigWarning)
        return plan_of(config, Timeline(num_iters))


def _report_other_run(config: Mapping[str, Any], run: Timeline) -> None:
    section, written, suite, _ = _as_written(config, run.num_iters)
    if written.updates is not None and int(written.updates) != run.max_steps:
        place = section.place if suite else place_of(config, Place()).at("epochs" if written.epochs else "max_steps")
        subject = "the length of the run in this file has" if suite else "has"
        epochs = (run.max_steps or 0) / run.updates_per_epoch(place)
        place.warn(
            f"{subject} no effect: the trainer runs for {epochs:g} epochs, which are {run.max_steps} updates",
            "no-effect",
        )


def _report_ignored_arguments(trainer: Any, section: Section) -> None:
    args = trainer.args
    defaults = {field.name: field.default for field in dataclasses.fields(args)}
    given = {name: getattr(args, name) for name in _REPLACED_ARGUMENTS if name in defaults}
    # Enums stand for the text that is their default.
    ignored = {
        name: plain for name, value in given.items() if (plain := getattr(value, "value", value)) != defaults[name]
    }
    if ignored.get("max_grad_norm") == 0 and not section.written.get("grad_clip"):
        del ignored["max_grad_norm"]
    if trainer.optimizer_grouped_parameters is not None:
        ignored["optimizer_grouped_parameters"] = "..."
    if getattr(args, "freeze_plm", False) and not all(p.stop_gradient for p in trainer.pretrained_model.parameters()):
        ignored["freeze_plm"] = "True (give it to the model, or write a frozen group)"
    if ignored:
        listed = ", ".join(f"{name}={value}" for name, value in ignored.items())
        warnings.warn(f"the OPTIMIZER section replaces these arguments of the trainer: {listed}", stacklevel=3)
    if "grad_clip" not in section.written and args.max_grad_norm and "max_grad_norm" not in ignored:
        section.place.warn(
            f"has no grad_clip, so the trainer's usual clipping at {args.max_grad_norm} is off; "
            "write a grad_clip, or `grad_clip: null` to confirm",
            "other",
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
    """Those of the other evaluation sets."""
    return tuple(f"eval_{name}_" for name in trainer.eval_dataset if f"eval_{name}_runtime" not in metrics)


def _restorer(trainer: Any, optimizer: Any, checkpoint: str) -> Callable[[Mapping[str, Any]], None] | None:
    """The saved state is keyed by generated names, which a rebuilt template changes. The saved weights explain them."""
    weights = Path(checkpoint, "model_state.pdparams")
    is_reader = paddle.distributed.get_rank() == 0 and weights.is_file() and not trainer.args.sharding
    saved = paddle.load(str(weights), return_numpy=True, keep_name_table=True) if is_reader else {}
    generated_names = from_every_rank(saved.get(named_state.NAME_TABLE))[0]
    if generated_names is None:
        return None

    def restore(state_dict: Mapping[str, Any]) -> None:
        """The trainer restores the scheduler from a file of its own."""
        named = named_parameters(trainer.model)
        state = named_state.by_parameter(state_dict, {n: g for n, g in generated_names.items() if n in named})
        named_state.staged(optimizer, named, state)()

    return restore
