"""A curve as lines of text. Each Braille character is two dots wide and four high."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from ..schedules.plots import rate_label
from .output import BLUE, FAINT, styled

_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_BLANK = 0x2800
_ASCII = str.maketrans("│┤└─┬┊", "|++-+:")
_LABEL_WIDTH = 9


def chart(
    steps: Sequence[int], rates: Sequence[float], marks: Sequence[int], per_unit: int, unit: str, size: tuple[int, int]
) -> list[str]:
    """Draw the rates. `marks` are the steps of boundaries, and `per_unit` steps are one `unit` of the axis."""
    width = size[0] - _LABEL_WIDTH - 2
    height = size[1]
    count = steps[-1] + 1
    top = max(rates)
    cells = _cells(np.array(steps) / count, np.array(rates) / (top or 1), width, height)
    marked = {min(width - 1, mark * width // count) for mark in marks}
    has_braille = (sys.stdout.encoding or "").lower().startswith("utf")
    lines = []
    for row in range(height):
        has_label = row in (0, height // 2, height - 1) and (top or row == height - 1)
        label = rate_label(top * (1 - row / (height - 1)), top) if has_label else ""
        plot = "".join(_cell(int(dots), column in marked, has_braille) for column, dots in enumerate(cells[row]))
        lines.append(f"{label:>{_LABEL_WIDTH}} {'┤' if label else '│'}{plot}".rstrip())
    lines += _axis(count / per_unit, unit, width)
    return lines if has_braille else [line.translate(_ASCII) for line in lines]


def _cell(dots: int, is_marked: bool, has_braille: bool) -> str:
    if dots:
        return styled(chr(_BLANK + dots) if has_braille else "*", BLUE)
    return styled("┊", FAINT) if is_marked else " "


def _cells(xs: np.ndarray, ys: np.ndarray, width: int, height: int) -> np.ndarray:
    """Return each character's dots. A column of dots spans all its rates, so a quick cycle shows as a band."""
    edges = np.searchsorted(xs, np.arange(2 * width + 1) / (2 * width), side="right") - 1
    rows = np.rint((1 - ys) * (4 * height - 1)).astype(int)
    dots = np.zeros((4 * height, 2 * width), bool)
    for column, (first, last) in enumerate(zip(edges, edges[1:])):
        spanned = rows[first : last + 1]
        dots[spanned.min() : spanned.max() + 1, column] = True
    return np.einsum("rycx,yx->rc", dots.reshape(height, 4, width, 2).astype(int), _DOTS)


def _axis(length: float, unit: str, width: int) -> list[str]:
    scale = 10 ** np.floor(np.log10(length))
    spacings = (scale * factor for factor in (0.1, 0.2, 0.5, 1, 2, 5, 10))
    least = max(10, len(f"{length:,.0f}") + 3)
    spacing = next((spacing for spacing in spacings if spacing / length * width >= least), length)
    if unit == "step":
        spacing = max(spacing, 1)
    rule = ["─"] * width
    labels = ""
    for tick in np.arange(0, length * (1 + 1e-9), spacing):
        column = min(width - 1, int(tick / length * width + 1e-9))
        text = f"{tick:,.10g}"
        start = min(max(0, column - len(text) // 2), width - len(text))
        if not labels or start > len(labels):
            rule[column] = "┬"
            labels = labels.ljust(start) + text
    return [f"{'':>{_LABEL_WIDTH}} └{''.join(rule)}", f"{unit:>{_LABEL_WIDTH}}  {labels}"]
