"""What is wrong or doubtful in one config, also where the updates of an epoch are not known."""

from __future__ import annotations

import warnings
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

from ..builders.optimizer import check_optimizer
from ..builders.review import review_schedules
from ..builders.section import checked_plan, schedule_of, whole_section
from ..builders.small_batch import recipe_in, warn_of_small_batch
from ..config.errors import ConfigError, Finding, Place
from ..config.placed import place_of
from ..config.timeline import UnknownEpochLength, UnknownRunLength
from ..suites.hosted import warn_of_replaced_keys
from .configs import MOST_REPLAYED, given_run, updates_in, with_epoch_length
from .output import collected

# Without --iters-per-epoch, a finding must hold for each of these under which the config makes sense.
_GUESSES = (1000, 10**6, 2, 30)
_ANY_EPOCHS = Fraction(1000)


def findings_of(config: Mapping[str, Any], file: str, args: Namespace) -> list[Finding]:
    with collected(file) as findings:
        args = with_epoch_length(args, config)
    if any(isinstance(finding, ConfigError) for finding in findings):
        return findings
    findings = _findings_at(args.iters_per_epoch, config, file, args)
    if not any(isinstance(finding, UnknownEpochLength) for finding in findings):
        return findings
    runs = {_GUESSES[0]: _findings_at(_GUESSES[0], config, file, args)}
    if not runs[_GUESSES[0]]:
        return []
    runs |= {guess: _findings_at(guess, config, file, args) for guess in _GUESSES[1:]}
    sensible = {guess: findings for guess, findings in runs.items() if _makes_sense(findings)}
    guess, findings = next(iter((sensible or runs).items()))
    others = [_problems(found) for found in (sensible or runs).values()]
    if sensible:
        findings = [finding for finding in findings if all(_kind(finding) in problems for problems in others)]
    for finding in findings:
        kind = _kind(finding)
        if any(finding.problem not in problems[kind] for problems in others if kind in problems):
            finding.problem += f" (at {guess:,} updates an epoch)"
    return findings


def _makes_sense(findings: list[Finding]) -> bool:
    return not any(isinstance(finding, ConfigError) or finding.code == "long-warmup" for finding in findings)


def _problems(findings: list[Finding]) -> dict[tuple[Any, ...], set[str]]:
    problems: dict[tuple[Any, ...], set[str]] = {}
    for finding in findings:
        problems.setdefault(_kind(finding), set()).add(finding.problem)
    return problems


def _kind(finding: Finding) -> tuple[Any, ...]:
    return type(finding), finding.code, finding.file, finding.line, finding.key_path


def _findings_at(num_iters: int | None, config: Mapping[str, Any], file: str, args: Namespace) -> list[Finding]:
    with collected(file) as findings:
        warn_of_replaced_keys(config, place_of(config, Place()))
        plan = checked_plan(config, replace(given_run(args), num_iters=num_iters))
        timeline = plan.timeline
        place = plan.section.place
        if timeline.epochs:
            timeline.updates_per_epoch(place)  # The review needs it.
        batch_size = args.global_batch_size or 1  # No finding depends on a common factor.
        try:
            scheduler = schedule_of(plan, batch_size)
        except UnknownRunLength as error:  # A trainer may supply it.
            warnings.warn(error.as_warning(), stacklevel=1)
            scheduler = schedule_of(plan._replace(timeline=replace(timeline, epochs=_ANY_EPOCHS)), batch_size)
        if updates_in(plan):
            review_schedules(plan, scheduler, MOST_REPLAYED)
        recipe = args.global_batch_size and recipe_in(file)
        if recipe:
            warn_of_small_batch(recipe, plan, scheduler, args.global_batch_size)
        if whole_section(plan).names_optimizer:
            check_optimizer(plan.section, scheduler)
        else:
            place.warn(
                "names no optimizer, so only its schedule can be built; add a `name`, such as AdamW", "no-optimizer"
            )
    return findings
