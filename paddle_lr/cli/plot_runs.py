"""`paddle-lr plot` for the folders of runs. A run has one colour in all panels."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..config.errors import printable
from ..run.log_format import EVAL, GRAD_NORM, LOSS, RATE, RATIO
from ..schedules import plots
from .output import UsageError
from .runs import LoggedRun, by_name, thinned, usual_top

_MOST_OF_A_KIND = 6
_FEW_POINTS = 40


class _Panel(NamedTuple):
    """`points` is how many of a run's values are drawn. The fewer, the smoother the line."""

    title: str
    tag: str
    points: int = 1000
    is_log: bool = False


def runs_figure(runs: Sequence[LoggedRun]) -> Any:
    panels = _panels(runs)
    if not panels:
        raise UsageError("the logs have no update yet")
    rows = math.ceil(len(panels) / 2)
    legend_columns = min(len(runs), max(1, 100 // (max(len(run.label) for run in runs) + 10)))
    figure = plots.new_figure(10, 0.4 + 2.3 * rows + 0.22 * math.ceil(len(runs) / legend_columns))
    first = None
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 2, number, sharex=first)
        first = first or axes
        _draw(axes, panel, runs)
        if number > len(panels) - 2:
            axes.set_xlabel("Update")
    handles = [axes.plot([], [], **plots.look_of(index))[0] for index in range(len(runs))]
    options = {"loc": "outside upper center", "ncols": legend_columns, "frameon": False, "prop": plots.font_for_names()}
    for text in figure.legend(handles, [run.label for run in runs], **options).get_texts():
        text.set_parse_math(False)
    return figure


def _panels(runs: Sequence[LoggedRun]) -> list[_Panel]:
    def names(prefix: str) -> list[str]:
        return list(islice(by_name(runs, prefix), _MOST_OF_A_KIND))

    panels = [_Panel("Loss", LOSS, points=300 if len(runs) < 4 else 100)]
    panels += [_Panel(f"Evaluation: {name}", EVAL + name) for name in names(EVAL)]
    panels.append(_Panel("Gradient norm", GRAD_NORM, points=500 if len(runs) < 4 else 150, is_log=True))
    for group in names(RATE):
        panels.append(_Panel(f"Learning rate and its plan (pale): {group}", RATE + group))
        panels.append(_Panel(f"Update ratio: {group}", RATIO + group, points=300, is_log=True))
    return [panel for panel in panels if any(panel.tag in run.metrics.series for run in runs)]


def _draw(axes: Any, panel: _Panel, runs: Sequence[LoggedRun]) -> None:
    drawn = []
    for index, run in enumerate(runs):
        if panel.tag not in run.metrics.series:
            continue
        look = plots.look_of(index)
        planned = run.planned(panel.tag.removeprefix(RATE)) if panel.tag.startswith(RATE) else None
        if planned:
            axes.plot(*planned, color=look["color"], linewidth=4, alpha=0.15)
        steps, values = thinned(run.metrics.series[panel.tag], panel.points, keeps_peaks=panel.tag == GRAD_NORM)
        axes.plot(steps, values, **look, linewidth=1.2, marker="." if len(steps) <= _FEW_POINTS else "")
        drawn.append(values)
    values = np.concatenate(drawn)
    if panel.is_log and (values > 0).any():
        axes.set_yscale("log", nonpositive="mask")
    elif not panel.tag.startswith(RATE) and len(values) and usual_top(values) < values.max():
        top = usual_top(values)
        axes.set_ylim(values.min() - 0.03 * (top - values.min()), top)
    title = textwrap.shorten(printable(panel.title), 70, placeholder="...")
    axes.set_title(title, loc="left", fontproperties=plots.font_for_names() | {"size": 10}, parse_math=False)
    plots.style(axes)
