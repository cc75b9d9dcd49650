"""`paddle-lr convert`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..builders.optimizer import check_optimizer
from ..builders.section import checked_plan, schedule_of
from ..config.errors import printable
from ..config.timeline import UnknownEpochLength
from ..suites.plans import Plan
from ..suites.source import NoOptimizer
from ..suites.writing import as_yaml
from .configs import chosen, given_run, require_files, with_epoch_length
from .output import UsageError, reported

_ANY_NUM_ITERS = 1000


def run(args: Namespace) -> int:
    require_files(args.files)
    with reported(args.files[0]):
        documents = [_document(label, _plan(config, args), args) for label, config in chosen(args.files[0], args)]
    print("---\n".join(documents), end="")
    return 0


def _plan(config: Mapping[str, Any], args: Namespace) -> Plan:
    args = with_epoch_length(args, config)
    try:
        plan = checked_plan(config, given_run(args))
    except UnknownEpochLength as error:
        raise UsageError(str(error)) from None
    if plan.refusal and not isinstance(plan.refusal, NoOptimizer):
        raise plan.refusal
    # What is printed must build.
    timeline = replace(plan.timeline, num_iters=plan.timeline.num_iters or _ANY_NUM_ITERS)
    scheduler = schedule_of(plan._replace(timeline=timeline), args.global_batch_size or 1)
    if plan.section.names_optimizer:
        check_optimizer(plan.section, scheduler)
    return plan


def _document(label: str, plan: Plan, args: Namespace) -> str:
    _, timeline, suite, refusal = plan
    origin = ", ".join(filter(None, (args.files[0], label)))
    notes = [f"From {origin} ({suite})." if suite else f"From {origin}."]
    if suite and timeline.num_iters:
        notes.append(f"For {timeline.num_iters} updates an epoch.")
    if refusal:
        notes.append(f"The optimizer is missing: {refusal.key_path}: {refusal.problem}.")
    return "".join(f"# {printable(note)}\n" for note in notes) + as_yaml(plan)
