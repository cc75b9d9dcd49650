"""`paddle-lr plot`."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.errors import printable
from ..schedules import plots
from .configs import Preview, previews, require_files
from .output import UsageError, reported
from .plot_runs import runs_figure
from .runs import are_runs, logged_runs

_POINTS = 4000


def run(args: Namespace) -> int:
    require_files(args.files, or_folders=True)
    if Path(args.output).suffix.lower() not in plots.FORMATS:
        raise UsageError(f"--output must end in {' or '.join(plots.FORMATS)}")
    if not Path(args.output).parent.is_dir():
        raise UsageError(f"there is no folder {Path(args.output).parent}")
    if are_runs(args.files):
        figure = runs_figure(logged_runs(args))
    else:
        figure = figure_of({label: previews(file, args) for file, label in _labels(args.files).items()})
    with reported(args.output, verb="written"):
        plots.save(figure, args.output)
    return 0


def _labels(files: Sequence[str]) -> dict[str, str]:
    stems = Counter(Path(file).stem for file in set(files))
    if len(set(files)) == 1:
        return {files[0]: ""}
    return {file: Path(file).stem if stems[Path(file).stem] == 1 else file for file in files}


def figure_of(by_label: Mapping[str, Sequence[Preview]]) -> Any:
    has_epochs = all(preview.has_epochs for found in by_label.values() for preview in found)
    lines: list[plots.Line] = []
    for label, found in by_label.items():
        for preview in found:
            lines += _lines(label, preview, has_epochs)
    return plots.rates_figure(lines, "Epoch" if has_epochs else "Update")


def _lines(label: str, preview: Preview, has_epochs: bool) -> Iterator[plots.Line]:
    has_groups = len(preview.curves) > 1
    drawn = [(group, plots.RATE, curve) for group, curve in preview.curves.items()]
    drawn += [(owner, key.replace("_", " ").capitalize(), curve) for (owner, key), curve in preview.settings.items()]
    for group, quantity, curve in drawn:
        steps, rates = preview.sampled(curve, _POINTS)
        name = ": ".join(filter(None, (label, preview.label, group if has_groups else "")))
        # The last rate holds to the end of the run.
        xs = [step / (preview.num_iters if has_epochs else 1) for step in (*steps, preview.updates)]
        yield plots.Line(printable(name), xs, [*rates, rates[-1]], quantity)
