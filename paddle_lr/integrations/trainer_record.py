"""The section beside a trainer's checkpoint, to tell on a resume what has changed."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..checkpoint import disk
from ..config.placed import SECTION
from ..paddle_internals.trainer import Context, around_restoring, around_restoring_flex

_FILE = "optimizer_section.json"


def save_record(trainer: Any, record: Mapping[str, Any]) -> None:
    """Call this after the trainer has saved."""
    checkpoint = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
    if trainer.args.local_process_index == 0 and checkpoint.is_dir():
        unfinished = checkpoint / f"{_FILE}.{trainer.args.process_index}"
        unfinished.write_text(json.dumps(record, indent=2), encoding="utf-8")
        disk.replace(unfinished, checkpoint / _FILE)


def compare_on_resume(trainer: Any, difference: Callable[[Mapping[str, Any]], str]) -> None:
    """`difference` lists what has changed since a record was saved."""

    def compare(checkpoint: str | None) -> Context:
        path = Path(checkpoint or "", _FILE)
        if checkpoint and path.is_file() and not trainer.args.ignore_load_lr_and_optim:
            changes = difference(json.loads(path.read_text(encoding="utf-8")))
            if changes:
                warnings.warn(
                    f"{checkpoint} is from another {SECTION} section. If you did not mean these changes, restore the "
                    f"old config:{changes}",
                    stacklevel=1,
                )
        return nullcontext()

    around_restoring(trainer, compare)
    around_restoring_flex(trainer, compare)
