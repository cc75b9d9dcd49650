"""`check_args`."""

from __future__ import annotations

import os
from typing import Any

from ..distributed.ranks import from_every_rank


def check_args(args: Any) -> None:
    """Create `args.output_dir` and lower-case `args.dataset`. Nothing is ever deleted.

    A folder that is not empty is a `ValueError`, unless `args.overwrite_output`. Once the ranks are connected, all
    must call this, and none returns before all have looked, so a quick rank's output cannot fail a slow one.
    """
    problems = from_every_rank(_prepare_folder(args.output_dir, getattr(args, "overwrite_output", False)))
    if problem := next(filter(None, problems), None):
        raise ValueError(problem)
    if isinstance(getattr(args, "dataset", None), str):
        args.dataset = args.dataset.lower()


def _prepare_folder(folder: str | os.PathLike[str], overwrite: bool) -> str | None:
    """What is wrong with the folder, if anything. Raising here would leave the other ranks waiting."""
    if not folder:
        return "output_dir is not set"
    folder = os.path.expanduser(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        if overwrite or not os.listdir(folder):
            return None
    except OSError as error:
        return f"output_dir {os.fspath(folder)!r} cannot be used as a folder: {error.strerror}"
    return f"output_dir {os.fspath(folder)!r} is not empty; choose another, or set overwrite_output"
