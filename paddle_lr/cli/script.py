"""Running a suite's script in this process, as under `python SCRIPT`. Paddle is left for the script to import."""

from __future__ import annotations

import os
import runpy
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ..config.errors import ConfigError
from ..config.placed import SECTION
from ..integrations.suite_scripts.configure import register_hooks
from ..integrations.suite_scripts.guard import NEVER_BUILT, DeadRun, EndOfScript, Takeovers
from ..integrations.suite_scripts.script_config import refuse_scripts_keys
from .output import report


def run_script(args: Namespace, command: Sequence[str], conclude: Callable[[Takeovers], int]) -> int:
    """Return the exit code. `command` has our words except `-o`. `conclude` is called after the script."""
    if not os.path.isfile(args.script) or args.script.lower().endswith((".json", ".yml", ".yaml")):
        args.parser.error(
            f"there is no script {args.script}; write `paddle-lr {args.command} tools/train.py -c config.yml`"
        )
    sys.argv = [args.script, *args.arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(args.script))
    takeovers = register_hooks()
    takeovers.command = command
    takeovers.overrides = args.overrides
    takeovers.is_dry_run = "--dry-run" in command
    takeovers.is_range_test = args.command == "find"
    try:
        refuse_scripts_keys(args.overrides)
        _run_to_its_end(args, takeovers)
        if takeovers.has_child:  # That has concluded.
            return 0
        if not takeovers.built:
            raise ConfigError(NEVER_BUILT)
        return conclude(takeovers)
    except DeadRun as error:
        report(ConfigError(str(error)), sys.stderr)
    except ConfigError as error:
        report(error, sys.stderr)
    return 1


def _run_to_its_end(args: Namespace, takeovers: Takeovers) -> None:
    with ExitStack() as stack:
        if takeovers.is_dry_run or takeovers.is_range_test:
            takeovers.scratch = tempfile.mkdtemp(prefix="paddle-lr-")
            stack.callback(shutil.rmtree, takeovers.scratch, ignore_errors=True)  # A log there may still be open.
        try:
            runpy.run_path(os.path.abspath(args.script), run_name="__main__")
        except EndOfScript:
            pass
        except AssertionError as error:
            # So PaddleSeg and PaddleOCR refuse an option for a key that their file lacks.
            if SECTION not in str(error) or not any(word.startswith(f"{SECTION}.") for word in args.arguments):
                raise
            raise ConfigError(
                f"the script takes no option for {SECTION}; write it before the script, as in "
                f"`paddle-lr {args.command} -o {SECTION}.fused=true {args.script}`"
            ) from None
        except SystemExit as stop:
            if stop.code or "-h" in args.arguments or "--help" in args.arguments:
                raise
