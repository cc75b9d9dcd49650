"""Labelled sentences from a TSV or CSV file, and a few-shot split of them."""

from __future__ import annotations

import csv
import io
import random
import re
import unicodedata
import warnings
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 64 * 2**20
_SEPARATORS = "\t,;|"
_LABELS = {"0": 0, "negative": 0, "neg": 0, "false": 0, "1": 1, "positive": 1, "pos": 1, "true": 1}
_TEXT_HEADERS = {"text", "text_a", "sentence", "review"}
_LABEL_HEADERS = {"label", "labels", "sentiment", "class"}


class Review(NamedTuple):
    text: str
    label: int


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_reviews(path: Path) -> list[Review]:
    """Return each distinct review once, so that none is both trained and tested on."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path}: larger than the limit of 64 MiB")
    try:
        content = path.read_text(encoding="utf-8-sig")
        separator = max(_SEPARATORS, key=lambda candidate: _labelled_lines(content, candidate))
        reviews = _reviews([row for row in _rows(content, separator) if any(row.cells)])
    except UnicodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return list(dict.fromkeys(reviews))


def few_shot_split(reviews: list[Review], shots: int, test_size: int, seed: int) -> tuple[list[Review], list[Review]]:
    """Return `shots` reviews of each class to train on, and up to `test_size` others."""
    shuffled = random.Random(seed).sample(reviews, len(reviews))
    train = []
    for label, name in enumerate(("negative", "positive")):
        members = [review for review in shuffled if review.label == label]
        if len(members) <= shots:
            raise ValueError(f"{shots} shots and a test need more than the {len(members)} {name} rows in the data")
        train += members[:shots]
    seen = {review.text.casefold() for review in train}
    unseen = [review for review in shuffled if review.text.casefold() not in seen]
    return train, unseen[:test_size]


def _label(cell: str) -> int | None:
    word = unicodedata.normalize("NFKC", cell).strip().strip('"').lower()
    return _LABELS.get(re.sub(r"([.,]0+)?(e[+-]?0+)?$", "", word, count=1))


def _labelled_lines(content: str, separator: str) -> int:
    lines = (line.split(separator) for line in content.split("\n", 200)[:200])
    return sum(len(cells) > 1 and any(_label(cell) is not None for cell in cells) for cells in lines)


def _rows(content: str, separator: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True, strict=separator == "\t")
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        if separator != "\t":
            raise ValueError(f"line {reader.line_num}: {error}") from None
    else:
        swallowing = next((row for row in rows if _swallows_rows(row, separator)), None)
        if swallowing is None:
            return rows
        if separator != "\t":
            raise ValueError(f"line {swallowing.line}: a quote that opens on an earlier line is not closed")
    # In a TSV file that no spreadsheet wrote, a quote is part of the text and need not be closed.
    lines = enumerate(content.split("\n"), start=1)
    return [_Row(number, [cell.strip() for cell in line.split("\t")]) for number, line in lines]


def _swallows_rows(row: _Row, separator: str) -> bool:
    return any("\n" in cell and _labelled_lines(cell, separator) for cell in row.cells)


def _reviews(rows: list[_Row]) -> list[Review]:
    first, text_column, label_column, width = _layout(rows)
    reviews = []
    for line, cells in rows[first:]:
        cells = cells + [""] * (width - len(cells))
        if any(cells[width:]):
            raise ValueError(f"line {line}: more than {width} columns; put quotes around a text with the separator")
        label = _label(cells[label_column])
        if label is None:
            raise ValueError(f"line {line}: the label {cells[label_column]!r} is not 0, 1, negative or positive")
        if not cells[text_column]:
            raise ValueError(f"line {line}: the text is empty")
        reviews.append(Review(" ".join(cells[text_column].split()), label))
    return reviews


def _layout(rows: list[_Row]) -> tuple[int, int, int, int]:
    """Return the first row of data, the columns of the text and of the label, and the number of columns."""
    for index, (_, cells) in enumerate(rows):
        names = [cell.lower() for cell in cells]
        texts = [column for column, name in enumerate(names) if name in _TEXT_HEADERS]
        labels = [column for column, name in enumerate(names) if name in _LABEL_HEADERS]
        if texts and labels:
            return index + 1, texts[0], labels[0], len(cells)
    for index, (line, cells) in enumerate(rows):
        filled = [column for column, cell in enumerate(cells) if cell]
        labels = [column for column in filled if _label(cells[column]) is not None]
        if labels and len(filled) == 2:
            for skipped in rows[:index]:
                if any(cell.lstrip("+-").isdigit() for cell in skipped.cells[1:]):
                    raise ValueError(f"line {skipped.line}: the label is not 0, 1, negative or positive")
                warnings.warn(f"line {skipped.line} has no label, and is skipped as a heading", stacklevel=1)
            label_column = labels[-1]
            text_column = next(column for column in filled if column != label_column)
            return index, text_column, label_column, filled[-1] + 1
        if labels:
            raise ValueError(f"line {line}: expected a text and a label, or a header that names `text` and `label`")
    raise ValueError("no row has a text and a label of 0, 1, negative or positive")
