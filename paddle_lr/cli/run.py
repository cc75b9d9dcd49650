"""`paddle-lr run`. The script runs in this process, as under `python SCRIPT`."""

from __future__ import annotations

import os
import runpy
import sys
from argparse import Namespace
from collections.abc import Sequence

from ..config.errors import ConfigError
from ..integrations.suite_scripts.configure import register_hooks
from ..integrations.suite_scripts.guard import NEVER_BUILT, DeadRun, EndOfDryRun, Takeovers
from .output import report


def run(args: Namespace, arguments: Sequence[str]) -> int:
    if not os.path.isfile(args.script) or args.script.lower().endswith((".json", ".yml", ".yaml")):
        args.parser.error(f"there is no script {args.script}; write `paddle-lr run tools/train.py -c config.yml`")
    sys.argv = [args.script, *arguments]
    sys.path[0] = os.path.dirname(os.path.realpath(args.script))
    takeovers = register_hooks()
    takeovers.is_dry_run = args.dry_run
    try:
        runpy.run_path(os.path.abspath(args.script), run_name="__main__")
    except EndOfDryRun:
        _show_schedules(args.script, takeovers)
    except DeadRun as error:
        report(ConfigError(str(error)), sys.stderr)
        return 1
    except ConfigError as error:
        report(error, sys.stderr)
        return 1
    except SystemExit as stop:
        if stop.code or "-h" in arguments or "--help" in arguments:
            raise
    if not takeovers.built:
        report(ConfigError(NEVER_BUILT), sys.stderr)
        return 1
    return 0


def _show_schedules(script: str, takeovers: Takeovers) -> None:
    # These import Paddle, which must wait until the script has set its flags.
    from .configs import Preview
    from .show import page

    for number, takeover in enumerate(takeovers.built, 1):
        label = f"optimizer {number}" if len(takeovers.built) > 1 else ""
        print("", *page(script, Preview.of(label, takeover.plan, takeover.scheduler)), sep="\n")
    print("\nThis was a dry run: nothing was trained. Any warnings are above, in the lines with `paddle_lr:`.")
