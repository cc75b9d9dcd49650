"""Writes the catalogue from the schedulers' code, and draws the manual's pictures."""

import importlib
import math
import re
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from paddle_lr import build_lr
from paddle_lr.cli.configs import previews
from paddle_lr.cli.listing import Entry, families
from paddle_lr.cli.plot import figure_of
from paddle_lr.schedules import plots

DOCS = Path(__file__).parent
RUN = Namespace(
    iters_per_epoch=100, samples=None, global_batch_size=4096, epochs=None, max_steps=None, optimizer=None, overrides=[]
)
NUM_ITERS = 5
STEPS = 41
COLUMNS = 3
PICTURED_CONFIG = re.compile(r"```yaml\n([^`]*)```\n\n(?:```python\n[^`]*```\n\n)?!\[.*?\]\((.*?)\)")
PREFACE = """# Catalogue

These are all named schedulers. `paddle-lr list` prints the same. `t` is the number of steps so far, which are
[updates or epochs](schedulers.md#steps-and-epochs). The pictures show 40 updates of an example.
[Scheduler classes](api-schedulers.md) explains each argument, and [Schedulers](schedulers.md) has notes on each family.

<!-- `make docs` writes this page from the code. -->
"""


def picture_of(family: str) -> str:
    return f"images/catalogue_{re.sub('[^a-z]+', '_', family.lower())}.svg"


def catalogue() -> str:
    lines = [PREFACE]
    for family, entries in families().items():
        lines += [f"## {family}", "", f"![The learning rates of each scheduler](../{picture_of(family)})", ""]
        lines += ["| Name | Arguments | Learning rate |", "|---|---|---|"]
        for entry in entries:
            formula = re.sub(r"`[^`]*`|\*", lambda match: r"\*" if match[0] == "*" else match[0], entry.formula)
            lines.append(f"| `{entry.name}` | `{', '.join(entry.arguments)}` | {formula} |")
        lines.append("")
    return "\n".join(lines)


def example_rates(name: str) -> list[float]:
    from tests.custom_lr.catalogue import config_of

    scheduler = build_lr(config_of(name), NUM_ITERS)
    rates = []
    for _ in range(STEPS):
        rates.append(scheduler())
        scheduler.step()
        scheduler.observe(1.0)
    return rates


def draw_family(family: str, entries: list[Entry]) -> None:
    rows = math.ceil(len(entries) / COLUMNS)
    figure = plots.new_figure(9.6, 1.6 * rows)
    for index, entry in enumerate(entries):
        axes = figure.add_subplot(rows, COLUMNS, index + 1)
        plots.draw(axes, plots.Line(entry.name, range(STEPS), example_rates(entry.name)))
        axes.set_title(entry.name, fontsize=10)
        axes.set_ylim(bottom=0)
        axes.tick_params(labelsize=8)
    plots.save(figure, DOCS / picture_of(family))


def draw_sections(page: Path) -> None:
    """Draw the configs of a page that have a picture right below them, or below their loop."""
    for text, image in PICTURED_CONFIG.findall(page.read_text(encoding="utf-8")):
        with TemporaryDirectory() as folder:
            file = Path(folder, "config.yaml")
            file.write_text(text, encoding="utf-8")
            plots.save(figure_of({"": previews(str(file), RUN)}), page.parent / image)


def write_parallel_table() -> None:
    page = DOCS / "reference/parallel.md"
    table = importlib.import_module("tests.parallel.features").table()
    text = re.sub(r"(?m)^\| Mode \| Refuses .*\n(\|.*\n)+", lambda _: table, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def main() -> None:
    sys.path.insert(0, str(DOCS.parent))
    (DOCS / "reference/catalogue.md").write_text(catalogue(), encoding="utf-8")
    write_parallel_table()
    for family, entries in families().items():
        draw_family(family, entries)
    for page in (DOCS.parent / "README.md", *DOCS.rglob("*.md")):
        draw_sections(page)


if __name__ == "__main__":
    main()
