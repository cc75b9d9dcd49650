"""`paddle-lr show` for the folders of runs. Each run is one row of bars, on a scale that all share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..config.errors import printable
from ..run.log_format import EVAL, GRAD_NORM, LOSS, RATE, RATIO
from ..run.log_reading import Series
from .chart import can_draw_blocks, chart, terminal_width
from .output import BLUE, BOLD, styled
from .run_summary import differences, remarks_on
from .runs import LoggedRun, by_name, finite, thinned, usual_top

_BLOCKS = "▁▂▃▄▅▆▇█"
_ASCII = "_.-~=+*#"
_FIGURES_WIDTH = 24
_LONGEST_LABEL = 24
_MOST_OF_A_KIND = 8
Row = tuple[str, Series]


def page(runs: Sequence[LoggedRun]) -> Iterator[str]:
    length = max(1, *(max(run.last_step, run.plan.updates if run.plan else 0) for run in runs))
    yield f"Each row goes from step 0 to {length:,}, and ends with its first and its last value."
    if len(runs) == 1 and LOSS in runs[0].metrics.series:
        yield from _loss_chart(runs[0].metrics.series[LOSS])
    yield from _block("Loss", _rows(runs, LOSS), length, is_loss=True)
    for name in _first(by_name(runs, EVAL)):
        yield from _block(f"Evaluation: {name}", _rows(runs, EVAL + name), length)
    yield from _block("Gradient norm, on a log scale", _rows(runs, GRAD_NORM), length, is_log=True)
    for group in _first(by_name(runs, RATE)):
        yield from _block(f"Learning rate: {group}", _rate_rows(runs, group), length)
    for group in _first(by_name(runs, RATIO)):
        yield from _block(f"Update ratio, on a log scale: {group}", _rows(runs, RATIO + group), length, is_log=True)
    if any(len(by_name(runs, prefix)) > _MOST_OF_A_KIND for prefix in (EVAL, RATE)):
        yield f"\nOnly the first {_MOST_OF_A_KIND} metrics and groups are drawn."
    for run in runs:
        yield from ("", styled(run.label, BOLD))
        yield from (f"  {remark}" for remark in remarks_on(run))
    if len(runs) > 1:
        yield from ("", styled("What differs", BOLD))
        yield from (f"  {line}" for line in list(differences(runs)) or ["Nothing in the configs."])


def _first(names: Iterable[str]) -> list[str]:
    return list(names)[:_MOST_OF_A_KIND]


def _rows(runs: Sequence[LoggedRun], tag: str) -> list[Row]:
    return [(run.label, run.metrics.series[tag]) for run in runs if tag in run.metrics.series]


def _rate_rows(runs: Sequence[LoggedRun], group: str) -> list[Row]:
    rows = []
    for run, series in by_name(runs, RATE)[group]:
        rows.append((run.label, series))
        planned = run.planned(group)
        if planned:
            rows.append(("  its plan", planned))
    return rows


def _loss_chart(losses: Series) -> Iterator[str]:
    width = terminal_width()
    steps, values = thinned(losses, 2 * width)
    if len(values) > 1 and values.min() >= 0:
        yield ""
        yield from chart(
            [0, *steps.astype(int).clip(1)[1:]], values.clip(max=usual_top(values)).tolist(), [], 1, "step", (width, 10)
        )


def _block(
    title: str, rows: Sequence[Row], length: int, *, is_log: bool = False, is_loss: bool = False
) -> Iterator[str]:
    if not rows:
        return
    labels = [label if len(label) <= _LONGEST_LABEL else f"...{label[3 - _LONGEST_LABEL :]}" for label, _ in rows]
    label_width = max(10, *map(len, labels))
    width = max(10, terminal_width() - label_width - _FIGURES_WIDTH - 4)
    levels = np.array([_levels(series, length, width, is_log) for _, series in rows])
    drawn = levels[np.isfinite(levels)]
    low, high = (drawn.min(), drawn.max()) if len(drawn) else (0, 0)
    if is_loss and len(drawn):
        high = usual_top(drawn)
    characters = _BLOCKS if can_draw_blocks() else _ASCII
    yield from ("", styled(printable(title), BOLD))
    for label, heights, (_, series) in zip(labels, (levels.clip(max=high) - low) / (high - low or 1), rows):
        bars = "".join(characters[round(height * 7)] if np.isfinite(height) else " " for height in heights)
        yield f"  {label:<{label_width}} {styled(bars, BLUE)} {series.values[0]:>9.4g} to {series.values[-1]:.4g}"


def _levels(series: Series, length: int, width: int, is_log: bool) -> np.ndarray:
    """Return a value for each column, or NaN outside the series. A log scale shows the highest, and so any spike."""
    steps, values = finite(series)
    if is_log:
        steps = steps[values > 0]
        values = np.log10(values[values > 0])
    levels = np.full(width, np.nan)
    if not len(steps):
        return levels
    columns, starts = np.unique(np.clip((steps - 0.5) / length * width, 0, width - 1).astype(int), return_index=True)
    means = np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))
    span = np.arange(columns[0], columns[-1] + 1)
    levels[span] = np.interp(span, columns, np.maximum.reduceat(values, starts) if is_log else means)
    return levels
