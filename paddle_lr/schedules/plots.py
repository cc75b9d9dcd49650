"""Figures. matplotlib loads only when one is drawn."""

from __future__ import annotations

import io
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

    if (suffix := Path(path).suffix.lower()) not in FORMATS:
        raise ValueError(f"{os.fspath(path)!r} must end in {' or '.join(FORMATS)}")
    # Without a date or random ids, the same figure gives the same bytes. Text in an SVG stays text.
    with rc_context({"svg.hashsalt": "paddle_lr", "svg.fonttype": "none"}):
        picture = io.BytesIO()  # A figure that fails to draw leaves an older file as it is.
        figure.savefig(picture, format=suffix[1:], dpi=200, metadata={"Date": None} if suffix == ".svg" else None)
    Path(path).write_bytes(picture.getvalue())


def rates_figure(lines: Sequence[Line], x_label: str) -> Any:
    """Lines of other quantities, or with peaks far apart, get panels of their own. Equal lines are drawn once."""
    labels: dict[tuple[Any, ...], list[str]] = {}
    for line in lines:
        labels.setdefault((tuple(line.xs), tuple(line.rates), line.quantity), []).append(line.label)
    merged = [Line(", ".join(names), *points) for points, names in labels.items()]
    panels: list[list[int]] = []
    quantities, has_legend = (
        list(dict.fromkeys(line.quantity for line in merged)),
        len(lines) > 1 and any(line.label for line in lines),
    )
    for index, line in sorted(
        enumerate(merged), key=lambda own: (quantities.index(own[1].quantity), -max(own[1].rates))
    ):
        top = merged[panels[-1][0]] if panels else None
        if not top or top.quantity != line.quantity or 0 < max(line.rates) * _WIDEST_RATIO_IN_A_PANEL < max(top.rates):
            panels.append([])
        panels[-1].append(index)
    names = [
        [textwrap.fill(merged[index].label, _LEGEND_WIDTH, max_lines=3) for index in sorted(own)] for own in panels
    ]
    columns = [max(1, _LEGEND_WIDTH // (max(map(len, own)) + 8)) for own in names]
    legend_rows = sum(-(-len(own) // count) for own, count in zip(names, columns)) if has_legend else 0
    figure = new_figure(6.4, 1.4 + 1.5 * len(panels) + 0.2 * legend_rows)
    all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, panel, own, count in zip(all_axes, panels, names, columns):
        drawn = [draw(axes, merged[index], index) for index in sorted(panel)]
        axes.set_ylabel(quantity := merged[panel[0]].quantity)
        axes.set_ylim(bottom=0 if quantity == RATE else None)
        if has_legend:  # Above the panel, where it covers no line.
            above = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
            for text in axes.legend(drawn, own, frameon=False, prop=_legend_font(), ncols=count, **above).get_texts():
                text.set_parse_math(False)  # A `$` in a user's name is a dollar.
    axes.set_xlabel(x_label)
    figure.align_ylabels()
    return figure


def _legend_font() -> dict[str, Any]:
    """matplotlib's own font has no Chinese, which users' names may have."""
    from matplotlib.font_manager import get_font_names

    return {"size": 9, "family": ["sans-serif", *sorted(_CHINESE_FONTS.intersection(get_font_names()))]}


def draw(axes: Any, line: Line, index: int = 0) -> Any:
    colour, dashes = COLOURS[index % len(COLOURS)], _DASHES[index // len(COLOURS) % len(_DASHES)]
    (drawn,) = axes.plot(line.xs, line.rates, color=colour, linestyle=dashes, linewidth=1.6, clip_on=False)
    style(axes)
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(lambda rate, _: rate_label(rate, axes.get_ylim()[1]))
    return drawn


def rate_label(rate: float, highest: float) -> str:
    """All labels of an axis share one notation, which its `highest` rate decides."""
    if rate and not 0.01 <= highest < 1e5:
        digits, exponent = f"{rate:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    return f"{rate:.4g}"
