"""The speed of `paddle-lr`, each beside the least that the job could take. Exits with 1 if a target is missed.

Last measured, as the median of 3 rounds:

    --help                                  0.12 s   2.2 times Python's own start
    check on 1,000 files of 150 lines        9.9 s   0.49 of importing Paddle and parsing them with PyYAML
    the chart of 10M steps, after start-up   30 ms
"""

from __future__ import annotations

import contextlib
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import yaml
from optimizers import median_seconds

sys.path.insert(0, str(Path(__file__).parents[1]))

from paddle_lr.cli.main import main as command
from tests.suites.samples import WHOLE_FILES

FILES = 1000
# A suite's file also describes a model and its data, in about 150 lines.
MODEL = "".join(f"Part{part}:\n  name: Block\n  sizes: [64, 128]\n  scale: 1.0/255\n  on: True\n" for part in range(26))
LONG_RUN = "epochs: 100\nOPTIMIZER: {learning_rate: {name: WarmupCosine, learning_rate: 0.1, warmup: 5%}}"


def python(*arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True, text=True).stderr


def quietly(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert command(arguments) == 0


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        samples = list(WHOLE_FILES.values())
        paths = [Path(folder, f"{index}.yaml") for index in range(FILES)]
        for index, path in enumerate(paths):
            path.write_text(samples[index % len(samples)] + MODEL)
        long_run = Path(folder, "long.txt")
        long_run.write_text(LONG_RUN)
        seconds = median_seconds(
            {
                "help": partial(python, "-m", "paddle_lr", "--help"),
                "python": partial(python, "-c", "pass"),
                "check": partial(python, "-m", "paddle_lr", "check", folder),
                "import": partial(python, "-c", "import paddle"),
                "parse": lambda: [yaml.compose(path.read_text()) for path in paths],
                "chart": partial(quietly, "show", str(long_run), "--iters-per-epoch", "100000"),
            },
            rounds=3,
        )
    imports_paddle = " paddle\n" in python("-X", "importtime", "-m", "paddle_lr", "--help")
    floor = seconds["import"] + seconds["parse"]
    print(f"--help: {seconds['help']:.3f} s, {seconds['help'] / seconds['python']:.1f} times Python's start")
    print(f"--help imports Paddle: {imports_paddle}")
    print(f"check of {FILES:,} files: {seconds['check']:.1f} s, {seconds['check'] / floor:.2f} of the {floor:.1f} s")
    print(f"  that importing Paddle ({seconds['import']:.1f} s) and parsing them with PyYAML take")
    print(f"the chart of 10M steps: {seconds['chart']:.3f} s")
    return int(seconds["help"] > 0.3 or imports_paddle or seconds["check"] > 10 or seconds["chart"] > 1)


if __name__ == "__main__":
    sys.exit(main())
