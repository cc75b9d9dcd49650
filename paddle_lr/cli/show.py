"""`paddle-lr show`."""

from __future__ import annotations

import csv
import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from ..config.errors import printable
from ..schedules import analysis, curves
from . import show_runs
from .chart import chart, terminal_width
from .configs import Preview, previews, require_files, setting_label
from .output import BOLD, UsageError, counted, styled
from .runs import are_runs, logged_runs

_POINTS = 10_000
_FEWER_POINTS = 200
_MOST_CHARTS = _MOST_BOUNDARIES = 8


def run(args: Namespace) -> int:
    if are_runs(args.files):
        if args.format != "chart":
            raise UsageError("--format is for configs; a run's numbers are in its metrics.jsonl")
        print(*show_runs.page(logged_runs(args)), sep="\n")
        return 0
    require_files(args.files)
    if len(args.files) > 1:
        raise UsageError("show takes one config; to compare several, use plot")
    found = previews(args.files[0], args)
    if args.format == "chart":
        print("\n\n".join("\n".join(page(args.files[0], preview)) for preview in found))
    else:
        write = _write_csv if args.format == "csv" else _write_json
        write(_columns(found), _rows(found))
    return 0


def page(file: str, preview: Preview) -> Iterator[str]:
    length = counted(preview.updates, "update")
    if preview.has_epochs:
        length = f"{preview.updates / preview.num_iters:g} x {preview.num_iters:,} = {length}"
    title = ", ".join(filter(None, (file, preview.label, str(preview.section.written.get("name", "")))))
    yield f"{styled(printable(title), BOLD)}: {length}"
    charted: dict[Any, str] = {}
    for name, curve in preview.curves.items():
        shape = (id(curve.curve), curve.delay) if isinstance(curve, curves.Scaled) else (id(curve), 0)
        is_charted = shape not in charted and len(charted) < _MOST_CHARTS
        is_charted &= not charted or not isinstance(curve, curves.Constant)
        yield ""
        if len(preview.curves) > 1 or preview.settings:
            proportion = f", in proportion to {charted[shape]}" if shape in charted else ""
            yield styled(printable(name), BOLD) + proportion
        if is_charted:
            charted[shape] = printable(name)
        yield from _group(preview, curve, is_charted)
    for index, (setting, curve) in enumerate(preview.settings.items()):
        yield from ("", styled(printable(setting_label(setting)), BOLD))
        yield from _group(preview, curve, is_charted=index < _MOST_CHARTS)
    if preview.has_plateau:
        yield "\nReduceOnPlateau is shown at its first learning rate, since the later ones depend on the metrics."


def _group(preview: Preview, curve: curves.Curve, is_charted: bool) -> Iterator[str]:
    steps, rates = preview.sampled(curve, _POINTS if is_charted else _FEWER_POINTS)
    marks = [step - preview.first for step in analysis.boundaries(curve) if 0 < step - preview.first < preview.updates]
    if is_charted:
        width = terminal_width()
        height = 13 if len(preview.curves) == 1 and not preview.settings else 7
        per_unit, unit = (preview.num_iters, "epoch") if preview.has_epochs else (1, "step")
        yield from chart(steps, rates, marks, per_unit, unit, (width, height))
        yield ""

    def fact(label: str, step: int) -> str:
        epoch = f" (epoch {step / preview.num_iters:.4g})" if preview.has_epochs else ""
        return f"{label:>9}  {curve.at(preview.first + step):<12.6g} at step {step:,}{epoch}"

    yield fact("peak", steps[rates.index(max(rates))])
    if is_charted:
        yield from (fact("boundary", mark) for mark in marks[:_MOST_BOUNDARIES])
        if len(marks) > _MOST_BOUNDARIES:
            yield f"{'':>9}  and {len(marks) - _MOST_BOUNDARIES:,} more"
    yield fact("last", steps[-1])


def _columns(found: Sequence[Preview]) -> list[str]:
    names = ["step", "epoch"]
    for preview in found:
        for group in (*preview.curves, *map(setting_label, preview.settings)):
            name = f"{preview.label}: {group}" if preview.label else group
            while name in names:
                name = f"groups.{name}"
            names.append(name)
    return names


def _rows(found: Sequence[Preview]) -> Iterator[list[float]]:
    readers = []
    for preview in found:
        for curve in (*preview.curves.values(), *preview.settings.values()):
            readers.append((curve.at, preview.first))
    for step in range(found[0].updates):
        yield [step, step // found[0].num_iters, *(rate_at(first + step) for rate_at, first in readers)]


def _write_csv(columns: list[str], rows: Iterator[list[float]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    # A spreadsheet would run a name that starts like a formula.
    names = map(printable, columns)
    writer.writerow(f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names)
    writer.writerows(rows)


def _write_json(columns: list[str], rows: Iterator[list[float]]) -> None:
    opening = "["
    for row in rows:
        sys.stdout.write(f"{opening}\n{json.dumps(dict(zip(columns, row)))}")
        opening = ","
    print("\n]")
