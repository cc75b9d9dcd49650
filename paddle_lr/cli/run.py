"""`paddle-lr run`."""

from __future__ import annotations

from argparse import Namespace
from functools import partial

from ..integrations.suite_scripts.guard import Takeovers
from .script import run_script


def run(args: Namespace) -> int:
    if args.dry_run:
        return run_script(args, ["run", "--dry-run"], partial(_show_schedules, args.script))
    return run_script(args, ["run"], lambda _: 0)


def _show_schedules(script: str, takeovers: Takeovers) -> int:
    # These import Paddle, which must wait until the script has set its flags.
    from .configs import Preview
    from .show import page

    for number, takeover in enumerate(takeovers.built, 1):
        label = f"optimizer {number}" if len(takeovers.built) > 1 else ""
        print("", *page(script, Preview.of(label, takeover.plan, takeover.scheduler)), sep="\n")
    print("\nThis was a dry run: nothing was trained. Any warnings are above, in the lines with `paddle_lr:`.")
    return 0
