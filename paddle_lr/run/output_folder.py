"""`check_args`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import paddle

from ..distributed.ranks import from_every_rank
from .folder_lock import LOCK_FILE


def check_args(args: Any) -> None:
    """Create a script's output folder, and refuse one that is not empty. Nothing is ever deleted.

    After `init_parallel_env()`, call this on every rank. No rank returns before all have looked at the folder. Before
    it, the ranks cannot wait for each other, so the first file of a quick rank would fail a slow one.

    Args:
        args: An object with `output_dir`, such as the result of `argparse`. A `~` in it is replaced by the home
            folder. If it has a true `overwrite_output`, the folder may have files. If it has `dataset`, that is
            changed to lower case.

    Raises:
        ValueError: The folder is not empty, or cannot be created.

    Example:
        >>> import argparse, os, tempfile, paddle_lr
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paddle_lr.check_args(args := argparse.Namespace(output_dir=f"{folder}/out", dataset="SST-2"))
        ...     os.listdir(folder), args.dataset
        (['out'], 'sst-2')
    """
    is_first_rank = paddle.distributed.get_rank() == 0
    for has_turn in (is_first_rank, not is_first_rank):  # Rank 0 goes first, as NFS remembers a folder as missing.
        own = _prepare_folder(args.output_dir, getattr(args, "overwrite_output", False)) if has_turn else None
        problem = next(filter(None, from_every_rank(own)), None)
        if problem:
            raise ValueError(problem)
    expanded = os.path.expanduser(args.output_dir)
    if expanded != os.fspath(args.output_dir):  # The script must write where we have looked.
        args.output_dir = expanded if isinstance(args.output_dir, str) else Path(expanded)
    if isinstance(getattr(args, "dataset", None), str):
        args.dataset = args.dataset.lower()


def _prepare_folder(folder: str | os.PathLike[str], overwrite: bool) -> str | None:
    """Create the folder, and return what is wrong with it, if anything. Raising would leave the other ranks waiting."""
    if not folder:
        return "output_dir is not set; give a folder"
    folder = os.path.expanduser(folder)
    try:
        os.makedirs(folder, exist_ok=True)
        if overwrite or set(os.listdir(folder)) <= {LOCK_FILE}:
            return None
    except OSError as error:
        return f"output_dir {os.fspath(folder)!r} cannot be used as a folder: {error.strerror}"
    return f"output_dir {os.fspath(folder)!r} is not empty; choose another, or set overwrite_output"
