"""Figures. matplotlib loads only when one is drawn."""

from __future__ import annotations

import io
import math
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

RATE = "Learning rate"
FORMATS = (".png", ".svg")
# Okabe and Ito's colours stay distinct to colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_WIDEST_RATIO_IN_A_PANEL = 20
_LEGEND_WIDTH = 72
_CHINESE_FONTS = {"Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Microsoft YaHei", "PingFang SC"}


class Line(NamedTuple):
    label: str
    xs: Sequence[float]
    rates: Sequence[float]
    quantity: str = RATE


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        remedy = "run `pip install matplotlib`"
        raise ModuleNotFoundError(f"plots need matplotlib: {remedy}", name=error.name) from None
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.1)
    return figure


def style(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25, linewidth=0.6)


def save(figure: Any, path: str | os.PathLike[str]) -> None:
    from matplotlib import rc_context

    suffix = Path(path).suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"{os.fspath(path)!r} must end in {' or '.join(FORMATS)}")
    # Without a date or random ids, the same figure gives the same bytes. Text in an SVG stays text.
    with rc_context({"svg.hashsalt": "paddle_lr", "svg.fonttype": "none"}):
        picture = io.BytesIO()  # A figure that fails to draw leaves an older file as it is.
        metadata = {"Date": None} if suffix == ".svg" else None
        figure.savefig(picture, format=suffix[1:], dpi=200, metadata=metadata)
    Path(path).write_bytes(picture.getvalue())


def rates_figure(lines: Sequence[Line], x_label: str) -> Any:
    """Draw the lines in a new figure, with as many panels as they need."""
    has_legend = len(lines) > 1 and any(line.label for line in lines)
    merged = _merge_equal_lines(lines)
    panels = _split_into_panels(merged)
    legends = [_legend_of([merged[index] for index in panel]) for panel in panels]
    legend_rows = sum(legend.rows for legend in legends) if has_legend else 0
    figure = new_figure(6.4, 1.4 + 1.5 * len(panels) + 0.2 * legend_rows)
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel, legend in zip(all_axes, panels, legends):
        drawn = [draw(axes, merged[index], index) for index in panel]
        quantity = merged[panel[0]].quantity
        axes.set_ylabel(quantity)
        axes.set_ylim(bottom=0 if quantity == RATE else None)
        if has_legend:
            _draw_legend(axes, drawn, legend)
    axes.set_xlabel(x_label)
    figure.align_ylabels()
    return figure


def _merge_equal_lines(lines: Sequence[Line]) -> list[Line]:
    labels: dict[tuple[Any, ...], list[str]] = {}
    for line in lines:
        points = (tuple(line.xs), tuple(line.rates), line.quantity)
        labels.setdefault(points, []).append(line.label)
    return [Line(", ".join(names), *points) for points, names in labels.items()]


def _split_into_panels(lines: Sequence[Line]) -> list[list[int]]:
    """Return the indices of each panel's lines. Lines of other quantities, or with peaks far apart, share no panel."""
    peaks = [max(line.rates) for line in lines]
    panels: list[list[int]] = []
    for quantity in dict.fromkeys(line.quantity for line in lines):
        indices = [index for index, line in enumerate(lines) if line.quantity == quantity]
        highest, *others = sorted(indices, key=lambda index: -peaks[index])
        panels.append([highest])
        for index in others:
            panel_peak = peaks[panels[-1][0]]
            if 0 < peaks[index] * _WIDEST_RATIO_IN_A_PANEL < panel_peak:
                panels.append([])
            panels[-1].append(index)
    return [sorted(panel) for panel in panels]


class _Legend(NamedTuple):
    labels: list[str]
    columns: int
    rows: int


def _legend_of(lines: Sequence[Line]) -> _Legend:
    labels = [textwrap.fill(line.label, _LEGEND_WIDTH, max_lines=3) for line in lines]
    column_width = max(map(len, labels)) + 8
    columns = max(1, _LEGEND_WIDTH // column_width)
    return _Legend(labels, columns, rows=math.ceil(len(labels) / columns))


def _draw_legend(axes: Any, drawn: Sequence[Any], legend: _Legend) -> None:
    """Draw the legend above the panel, where it covers no line."""
    above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
    box = axes.legend(drawn, legend.labels, frameon=False, prop=font_for_names(), ncols=legend.columns, **above)
    for text in box.get_texts():
        text.set_parse_math(False)  # A `$` in a user's name is a dollar.


def font_for_names() -> dict[str, Any]:
    """Return a font with fallbacks for Chinese, which users' names may have and matplotlib's own font lacks."""
    from matplotlib.font_manager import get_font_names

    installed = sorted(_CHINESE_FONTS.intersection(get_font_names()))
    return {"size": 9, "family": ["sans-serif", *installed]}


def look_of(index: int) -> dict[str, str]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % len(_DASHES)]}


def draw(axes: Any, line: Line, index: int = 0) -> Any:
    (drawn,) = axes.plot(line.xs, line.rates, **look_of(index), linewidth=1.6, clip_on=False)
    style(axes)
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(lambda rate, _: rate_label(rate, axes.get_ylim()[1]))
    return drawn


def rate_label(rate: float, highest: float) -> str:
    """Format a rate for an axis. All labels of an axis share one notation, which its `highest` rate decides."""
    if rate and not 0.01 <= highest < 1e5:
        digits, exponent = f"{rate:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{rate:.4g}"
