"""`paddle-lr find`."""

from __future__ import annotations

import importlib.util
import os
from argparse import Namespace
from functools import partial
from pathlib import Path

from ..config.errors import ConfigError, printable
from ..config.placed import SECTION, Located
from ..config.settings import DEFAULT
from ..integrations.suite_scripts.fixes import as_typed
from ..integrations.suite_scripts.guard import Takeovers
from .script import run_script


def run(args: Namespace) -> int:
    if args.output is None:
        return run_script(args, ["find"], partial(_report, None))
    # These are checked now, and not after the training. The script may work in another folder.
    output = Path(args.output).absolute()
    if output.suffix.lower() not in (".png", ".svg") or not output.parent.is_dir():
        args.parser.error("--output must be a .png or .svg file in a folder that exists")
    if not importlib.util.find_spec("matplotlib"):
        args.parser.error("--output needs matplotlib: run `pip install matplotlib`")
    return run_script(args, ["find", "--output", str(output)], partial(_report, output))


def _report(output: Path | None, takeovers: Takeovers) -> int:
    from .chart import loss_chart  # It imports NumPy, which must wait until the script has set its flags.

    takeover = takeovers.built[-1]
    assert takeover.range_test
    sweep = takeover.range_test.sweep
    if not sweep.losses:
        raise ConfigError("the script gave no finite loss, whatever the learning rate; check the data")
    if int(os.environ.get("PADDLE_TRAINER_ID", 0)):
        return 0
    result = sweep.result()
    print(f"\nThe smoothed loss of {len(result.losses)} updates, at a rising learning rate:\n")
    print(*loss_chart(result), "", sep="\n")
    if output:
        result.plot(output)
        print(f"The curve is in {printable(str(output))}.")
    if not sweep.is_over:
        print(f"The script ended before the test did, at the learning rate {result.lrs[-1]:.2g}. Give it more epochs.")
    if result.suggestion is None:
        raise ConfigError(
            "the loss did not fall by more than its noise, so there is no suggestion; "
            "try a larger batch, or accumulate several"
        )
    rates = takeover.range_test.peaks_at(result.suggestion)
    keys = {DEFAULT: SECTION}
    # The test has kept the proportions, also of the groups that do not follow the section's rate.
    for name, group in takeover.section.groups.items():
        if not group.is_frozen and (isinstance(group.learning_rate, Located) or group.peak is not None):
            keys[name] = f"{SECTION}.groups.{name}"
    options = as_typed(
        [(f"{key}.learning_rate", f"{rates[name] / takeover.batch_factor:.2g}") for name, key in keys.items()]
    )
    print(f"The loss has made half of its fall at the learning rate {result.suggestion:.2g}. Nothing was saved.")
    if options:
        print(f"To train with that peak, add after `paddle-lr run`: {options}")
    return 0
