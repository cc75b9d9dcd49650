"""Draws the manual's pictures from the sections on its pages."""

import re
from pathlib import Path

import yaml

from paddle_lr import plots, schedule_from_config
from paddle_lr.builders.group_rates import curves_of
from paddle_lr.outline import sample_steps

DOCS = Path(__file__).parent
NUM_ITERS, GLOBAL_BATCH_SIZE = 100, 4096


def main() -> None:
    page = (DOCS / "recipes.md").read_text(encoding="utf-8")
    for text, image in re.findall(r"```yaml\n([^`]*)```\n\n!\[.*?\]\((.*?)\)", page):
        config, lines = yaml.safe_load(text), []
        scheduler = schedule_from_config(config, NUM_ITERS, global_batch_size=GLOBAL_BATCH_SIZE)
        for name, curve in curves_of(scheduler).items():
            steps = sample_steps(curve, 0, config["epochs"] * NUM_ITERS, 2000)
            lines.append(plots.Line(name, [step / NUM_ITERS for step in steps], [curve.at(step) for step in steps]))
        plots.save(plots.rates_figure(lines, "Epoch"), DOCS / image)


if __name__ == "__main__":
    main()
