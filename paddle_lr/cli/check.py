"""`paddle-lr check`."""

from __future__ import annotations

import json
import os
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config.errors import ConfigError, Finding
from ..config.loading import INCLUDE_KEYS, read_config
from ..config.nodes import MAX_BYTES, BrokenFile
from ..suites.dialects import SECTIONS, is_trainer_arguments, is_whole
from ..suites.overrides import overridden
from ..suites.plans import one_by_one
from ..suites.unsupported import unsupported_form
from .configs import require_files
from .findings import findings_of
from .output import collected, counted, identity, report, severity
from .silencing import Silencer

_SUFFIXES = (".yaml", ".yml", ".json")
_MENTION = re.compile(rf"^\W*({'|'.join((*SECTIONS, *INCLUDE_KEYS))})\W*:".encode(), re.MULTILINE)
_FRAGMENT = "fragments or without an optimizer"
_ARGUMENTS = "trainers' argument files (--trainer-args reads them)"


def run(args: Namespace) -> int:
    require_files(args.files, or_folders=True)
    silencer = Silencer(args.ignore)
    checked = 0
    found: dict[Any, Finding] = {}
    skipped: Counter[str] = Counter()
    for file, may_skip in _files(args).items():
        findings = _findings(file, may_skip, args)
        if isinstance(findings, str):
            skipped[findings] += 1
            continue
        checked += 1
        for finding in sorted(silencer.left(findings), key=lambda item: (item.file or "", item.line or 0)):
            if identity(finding) not in found:  # Many files may include the one at fault.
                found[identity(finding)] = finding
                if args.format == "text":
                    report(finding, sys.stdout, with_code=True)
    errors = sum(isinstance(finding, ConfigError) for finding in found.values())
    if args.format == "json":
        print(json.dumps(list(map(_as_json, found.values())), indent=2))
    summary = _summary(checked, errors, len(found) - errors, skipped, silencer.silenced_errors)
    print(summary, file=sys.stderr if args.format == "json" else sys.stdout)
    return int(bool(errors or (found and args.strict)))


def _as_json(finding: Finding) -> dict[str, Any]:
    place = {"file": finding.file, "line": finding.line, "key": finding.key_path}
    return {"code": finding.code, "severity": severity(finding), **place, "message": finding.problem}


def _summary(checked: int, errors: int, warnings: int, skipped: Mapping[str, int], silenced_errors: int) -> str:
    parts = [f"{counted(checked, 'file')} checked: {counted(errors, 'error')}, {counted(warnings, 'warning')}"]
    if not checked:
        parts = ["Nothing was checked" if skipped else "Nothing was checked: there is no .yaml, .yml or .json file"]
    if silenced_errors:
        parts.append(f"{counted(silenced_errors, 'silenced error')}, after which the rest was not checked")
    return "; ".join([*parts, *(f"{count:,} skipped, as {reason}" for reason, count in skipped.items())])


def _files(args: Namespace) -> dict[str, bool]:
    """Return each file once, and whether it may be skipped."""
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


def _findings(file: str, may_skip: bool, args: Namespace) -> list[Finding] | str:
    """Return the file's findings, or the reason why it is skipped."""
    configs = None
    with collected(file) as findings:
        config = read_config(file)
        if may_skip and (reason := _reason_to_skip(file, config, args)):
            return reason
        configs = one_by_one(overridden(config, args.overrides))
    if configs is None:
        return _FRAGMENT if may_skip and _is_something_else(file, findings[-1]) else findings
    return findings + [finding for config in configs for finding in findings_of(config, file, args)]


def _reason_to_skip(file: str, config: Mapping[str, Any], args: Namespace) -> str | None:
    if Path(file).parent.name in INCLUDE_KEYS:
        return _FRAGMENT
    if is_trainer_arguments(config):
        return None if args.trainer_args else _ARGUMENTS
    if is_whole(config):
        return None
    form = unsupported_form(config)
    return f"not supported ({form.name})" if form else _FRAGMENT


def _is_something_else(file: str, error: Finding) -> bool:
    """Return whether the file is no config, but a list, say, or large annotations. Broken YAML may be a config."""
    if not os.access(file, os.R_OK) or (isinstance(error, BrokenFile) and file[-5:] != ".json"):
        return False
    with open(file, "rb") as stream:
        return not any(map(_MENTION.match, stream.read(MAX_BYTES).splitlines()))
