"""`paddle-lr convert`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import yaml

from ..builders.optimizer import check_optimizer
from ..builders.section import checked_plan, schedule_of
from ..config.errors import printable
from ..config.placed import SECTION
from ..config.scalars import number_in
from ..config.timeline import UnknownEpochLength
from ..suites.plans import Plan
from ..suites.source import NoOptimizer, optional, plain_number, untied
from .configs import chosen, given_run, require_files, with_epoch_length
from .output import UsageError, reported

_ANY_NUM_ITERS = 1000


class _Dumper(yaml.SafeDumper):
    """Writes mappings in blocks and lists of values on one line, as people write them."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def represent_data(self, data: Any) -> yaml.Node:
        data = untied(data)
        if isinstance(data, list):
            is_flat = not any(isinstance(item, (Mapping, list)) for item in data)
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=is_flat)
        if isinstance(data, str) and (not data.isprintable() or number_in(data) is not None):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style='"')
        if isinstance(data, str):
            return self.represent_str(str(data))
        return self.represent_dict(data) if isinstance(data, Mapping) else super().represent_data(data)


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
    section, timeline, suite, refusal = plan
    origin = ", ".join(filter(None, (args.files[0], label)))
    notes = [f"From {origin} ({suite})." if suite else f"From {origin}."]
    if suite and timeline.num_iters:
        notes.append(f"For {timeline.num_iters} updates an epoch.")
    if refusal:
        notes.append(f"The optimizer is missing: {refusal.key_path}: {refusal.problem}.")
    length = optional({"epochs": timeline.epochs and plain_number(timeline.epochs), "max_steps": timeline.max_steps})
    text = yaml.dump(
        {**length, SECTION: section.written}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120
    )
    return "".join(f"# {printable(note)}\n" for note in notes) + text
