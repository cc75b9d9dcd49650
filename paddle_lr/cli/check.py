"""`paddle-lr check`."""

from __future__ import annotations

import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from ..builders.optimizer import check_optimizer
from ..builders.section import checked_plan, schedule_of, whole_section
from ..config.errors import ConfigError, Finding
from ..config.loading import INCLUDE_KEYS, read_config
from ..config.nodes import MAX_BYTES, BrokenFile
from ..config.timeline import UnknownEpochLength, UnknownRunLength
from ..schedules.lint import LongWarmup
from ..suites.plans import SECTIONS, is_whole, one_by_one
from .configs import Preview, given_run, require_files
from .output import collected, counted, identity, report
from .overrides import overridden

_SUFFIXES = (".yaml", ".yml", ".json")
_MENTION = re.compile(rf"^\W*({'|'.join((*SECTIONS, *INCLUDE_KEYS))})\W*:".encode(), re.MULTILINE)
# Without --iters-per-epoch, a finding must hold for each of these under which the config makes sense.
_GUESSES = (1000, 10**6, 2, 30)
_ANY_EPOCHS = Fraction(1000)


def run(args: Namespace) -> int:
    require_files(args.files, or_folders=True)
    seen: set[Any] = set()
    files = skipped = errors = 0
    for file, may_skip in _files(args).items():
        findings = _findings(file, may_skip, args)
        files, skipped = files + (findings is not None), skipped + (findings is None)
        for finding in sorted(findings or (), key=lambda own: (own.file or "", own.line or 0)):
            if identity(finding) not in seen:  # Many files may include the one at fault.
                seen.add(identity(finding))
                errors += isinstance(finding, ConfigError)
                report(finding, sys.stdout)
    summary = f"{counted(files, 'file')} checked: {counted(errors, 'error')}, {counted(len(seen) - errors, 'warning')}"
    print(summary + (f"; {skipped:,} skipped, as fragments or without an optimizer" if skipped else ""))
    return int(bool(errors or (seen and args.strict)))


def _files(args: Namespace) -> dict[str, bool]:
    """Each file once, and whether it may be skipped."""
    files: dict[str, bool] = {}
    for path in map(os.path.normpath, args.files):
        if os.path.isdir(path):
            files.update({file: True for file in _files_in(path) if file not in files})
        else:
            files[path] = args.skip_fragments
    return files


def _files_in(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.normpath(os.path.join(parent, name)) for name in sorted(names))
        yield from (path for path in paths if path.lower().endswith(_SUFFIXES) and os.path.isfile(path))


def _findings(file: str, may_skip: bool, args: Namespace) -> list[Finding] | None:
    """None for a file that is skipped."""
    configs = None
    with collected(file) as findings:
        config = read_config(file)
        if may_skip and (not is_whole(config) or Path(file).parent.name in INCLUDE_KEYS):
            return None
        configs = one_by_one(overridden(config, args.overrides))
    if configs is None:
        return None if may_skip and _is_something_else(file, findings[-1]) else findings
    return findings + [finding for config in configs for finding in _of_one_optimizer(config, file, args)]


def _is_something_else(file: str, error: Finding) -> bool:
    """A list, say, or a large file of annotations. Broken YAML may have been anything."""
    if not os.access(file, os.R_OK) or (isinstance(error, BrokenFile) and file[-5:] != ".json"):
        return False
    with open(file, "rb") as stream:
        return not any(map(_MENTION.match, stream.read(MAX_BYTES).splitlines()))


def _of_one_optimizer(config: Mapping[str, Any], file: str, args: Namespace) -> list[Finding]:
    findings = _at(args.iters_per_epoch, config, file, args)
    if not any(isinstance(own, UnknownEpochLength) for own in findings):
        return findings
    runs = {_GUESSES[0]: _at(_GUESSES[0], config, file, args)}
    if not runs[_GUESSES[0]]:
        return []
    runs |= {guess: _at(guess, config, file, args) for guess in _GUESSES[1:]}
    sensible = {
        guess: findings
        for guess, findings in runs.items()
        if not any(isinstance(own, (ConfigError, LongWarmup)) for own in findings)
    }
    guess, findings = next(iter((sensible or runs).items()))
    others = [_problems(found) for found in (sensible or runs).values()]
    if sensible:
        findings = [own for own in findings if all(_kind(own) in problems for problems in others)]
    for own in findings:
        if any(own.problem not in problems[_kind(own)] for problems in others if _kind(own) in problems):
            own.problem += f" (at {guess:,} updates an epoch)"
    return findings


def _problems(findings: list[Finding]) -> dict[tuple[Any, ...], set[str]]:
    problems: dict[tuple[Any, ...], set[str]] = {}
    for finding in findings:
        problems.setdefault(_kind(finding), set()).add(finding.problem)
    return problems


def _kind(finding: Finding) -> tuple[Any, ...]:
    return type(finding), finding.file, finding.line, finding.key_path


def _at(num_iters: int | None, config: Mapping[str, Any], file: str, args: Namespace) -> list[Finding]:
    with collected(file) as findings:
        plan = checked_plan(config, replace(given_run(args), num_iters=num_iters))
        timeline, place = plan.timeline, plan.section.place
        if timeline.epochs:
            timeline.updates_per_epoch(place)  # The review needs it.
        batch_size = args.global_batch_size or 1  # No finding depends on a common factor.
        try:
            scheduler = schedule_of(plan, batch_size)
        except UnknownRunLength as error:  # A trainer may supply it.
            warnings.warn(error.as_warning(), stacklevel=1)
            scheduler = schedule_of(plan._replace(timeline=replace(timeline, epochs=_ANY_EPOCHS)), batch_size)
        if timeline.has_length:
            Preview.of("", plan, scheduler).review()
        if whole_section(plan).names_optimizer:
            check_optimizer(plan.section, scheduler)
        else:
            place.warn("names no optimizer, so only its schedule can be built; add a `name`, such as AdamW")
    return findings
