"""A curve as lines of text. Each Braille character is two dots wide and four high."""

from __future__ import annotations

import math
import shutil
import sys
from collections.abc import Callable, Sequence

import numpy as np

from ..finder.result import RangeTest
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
    count = steps[-1] + 1
    top = max(rates)

    def label_at(share: float) -> str:
        return rate_label(top * share, top) if top or not share else ""

    marked = {min(width - 1, mark * width // count) for mark in marks}
    cells = _cells(np.array(steps) / count, np.array(rates) / (top or 1), width, size[1])
    return _drawn(cells, marked, label_at, _axis(_even_ticks(count / per_unit, unit, width), unit, width))


def loss_chart(result: RangeTest) -> list[str]:
    """Draw the loss of a range test over the logarithm of its rate, with a mark at the suggestion."""
    width = terminal_width() - _LABEL_WIDTH - 2
    low, high = result.loss_limits()
    exponents = np.log10(result.lrs)
    first = exponents[0]
    span = max(exponents[-1] - first, 1)
    heights = np.clip((np.array(result.losses) - low) / (high - low), 0, 1)
    cells = _cells((exponents - first) / span, heights, width, 13)
    marked = {int((np.log10(result.suggestion) - first) / span * width)} if result.suggestion else set()
    decades = range(math.ceil(first), math.floor(first + span + 1e-9) + 1)
    ticks = [((decade - first) / span, f"{10.0**decade:g}") for decade in decades]
    return _drawn(cells, marked, lambda share: f"{low + share * (high - low):.4g}", _axis(ticks, "rate", width))


def can_draw_blocks() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def terminal_width() -> int:
    return max(40, min(120, shutil.get_terminal_size().columns))


def _drawn(cells: np.ndarray, marked: set[int], label_at: Callable[[float], str], axis: list[str]) -> list[str]:
    """`marked` are columns, and `label_at` names a share of the height."""
    height = len(cells)
    has_braille = can_draw_blocks()
    lines = []
    for row in range(height):
        label = label_at(1 - row / (height - 1)) if row in (0, height // 2, height - 1) else ""
        plot = "".join(_cell(int(dots), column in marked, has_braille) for column, dots in enumerate(cells[row]))
        lines.append(f"{label:>{_LABEL_WIDTH}} {'┤' if label else '│'}{plot}".rstrip())
    lines += axis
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


def _even_ticks(length: float, unit: str, width: int) -> list[tuple[float, str]]:
    scale = 10 ** np.floor(np.log10(length))
    spacings = (scale * factor for factor in (0.1, 0.2, 0.5, 1, 2, 5, 10))
    least = max(10, len(f"{length:,.0f}") + 3)
    spacing = next((spacing for spacing in spacings if spacing / length * width >= least), length)
    if unit == "step":
        spacing = max(spacing, 1)
    return [(tick / length, f"{tick:,.10g}") for tick in np.arange(0, length * (1 + 1e-9), spacing)]


def _axis(ticks: Sequence[tuple[float, str]], unit: str, width: int) -> list[str]:
    """Each tick is a share of the width, and its text."""
    rule = ["─"] * width
    labels = ""
    for share, text in ticks:
        column = min(width - 1, int(share * width + 1e-9))
        start = min(max(0, column - len(text) // 2), width - len(text))
        if not labels or start > len(labels):
            rule[column] = "┬"
            labels = labels.ljust(start) + text
    return [f"{'':>{_LABEL_WIDTH}} └{''.join(rule)}", f"{unit:>{_LABEL_WIDTH}}  {labels}"]
