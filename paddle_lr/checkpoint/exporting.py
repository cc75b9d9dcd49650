"""A checkpoint's weights as a plain file, without the model's code."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..config.errors import shown
from ..paddle_internals.ops import cast_array
from . import disk, folder, tensor_files, upgrade
from .evaluated import evaluated_model
from .loading import undamaged
from .protocol import Saved
from .tensor_files import Entry
from .weights import COPY

FORMATS = (".pdparams", ".safetensors")


class Export(NamedTuple):
    """`left_out` are the tensors that a `trainable_only` checkpoint lacks."""

    checkpoint: Path
    tensors: int
    is_averaged: bool
    left_out: list[str]


def export_weights(source: Path, file: Path, averaged: bool) -> Export:
    """Write the weights that `load_checkpoint` would give, in the saved model's dtypes. A failure leaves no file."""
    checkpoint = folder.newest_in(source)
    contents = undamaged(checkpoint)
    saved = upgrade.without_model(contents.components(0), contents.version)
    state = saved["model"].state
    if state["per_rank"]:
        raise ValueError(
            f"each rank has its own {shown(list(state['per_rank']))}, so there is no one model to write; "
            "load the checkpoint on those ranks, and save from there"
        )
    has_only_averages = "run" in saved and "best" in saved["run"].state and "optimizer" not in saved
    if has_only_averages and not averaged:
        raise ValueError(f"{checkpoint} holds only the averaged weights that were scored; leave out --raw")
    if state["left_out"] and file.exists():
        raise ValueError(
            f"{file} exists, and may hold the frozen weights that this checkpoint lacks; choose another name"
        )
    model = evaluated_model(saved, averaged)
    entries = _entries(model)
    with disk.writing(file):
        _write(file, entries)
    return Export(checkpoint, len(entries), has_only_averages or model.state["is_averaged"], sorted(state["left_out"]))


def _entries(model: Saved) -> dict[str, Entry]:
    entries = {
        name: Entry(dtype, shape, partial(_array, model.arrays[name], dtype, shape))
        for name, (dtype, shape) in model.state["tensors"].items()
        if name in model.arrays and COPY not in name
    }
    return entries | {alias: entries[name] for alias, name in model.state["ties"].items() if name in entries}


def _array(stored: Any, dtype: str, shape: list[int]) -> np.ndarray:
    return cast_array(stored.elements(), dtype).reshape(shape)


def _write(file: Path, entries: Mapping[str, Entry]) -> None:
    unfinished = file.with_name(f".{secrets.token_hex(4)}{file.suffix}")
    try:
        if file.suffix.lower() == ".safetensors":
            tensor_files.write(unfinished, entries)
        else:
            paddle.save({name: np.array(entry.fetch()) for name, entry in entries.items()}, str(unfinished))
        disk.replace(unfinished, file)
    finally:
        unfinished.unlink(missing_ok=True)
