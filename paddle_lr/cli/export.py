"""`paddle-lr export`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from ..checkpoint.exporting import FORMATS, export_weights
from ..config.errors import printable, shown
from .output import UsageError, counted


def run(args: Namespace) -> int:
    source = Path(args.source).expanduser()
    file = Path(args.file).expanduser()
    if file.suffix.lower() not in FORMATS:
        raise UsageError(f"FILE must end in {' or '.join(FORMATS)}")
    for folder in (source, file.parent):
        if not folder.is_dir():
            raise UsageError(f"there is no folder {folder}")
    if file.parent.resolve().name.startswith("state-"):
        raise UsageError("FILE would be inside a checkpoint; choose another folder")
    export = export_weights(source, file, averaged=not args.raw)
    kind = "the averaged weights" if export.is_averaged else "the weights"
    lines = [f"Wrote {kind} of {export.checkpoint} to {file}: {counted(export.tensors, 'tensor')}."]
    if export.left_out:
        missing = f"{counted(len(export.left_out), 'tensor')}: {shown(export.left_out)}"
        lines.append(
            f"The checkpoint has only the trainable weights, so the file lacks {missing}. "
            "Load the pretrained model first, and then this file."
        )
    if export.checkpoint != source and (source / "best").is_dir():
        lines.append(f"That is the newest checkpoint. For the best one, export {source / 'best'}.")
    print(*map(printable, lines), sep="\n")
    return 0
