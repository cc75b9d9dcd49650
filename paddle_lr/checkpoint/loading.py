"""`load_checkpoint`."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from ..distributed import ranks
from ..optim import named_state
from ..paddle_internals.optimizers import unwrapped
from . import components, folder, weights


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: paddle.nn.Layer,
    optimizer: paddle.optimizer.Optimizer | None,
    loader: paddle.io.DataLoader | None = None,
    scaler: paddle.amp.GradScaler | None = None,
) -> Any:
    """Go on from the checkpoint in the folder `path`, and give its `extra`. Call it on every rank.

    Nothing changes unless all of it fits, on all ranks. Rates come from today's config, at the saved step.
    With `optimizer=None`, only the model is loaded, and the random state stays as it is.
    """

    def stage() -> tuple[folder.Contents, list[components.Commit]]:
        tensors, contents = weights.whole_tensors(model, optimizer), folder.read(Path(path))
        state, rank = contents.state, paddle.distributed.get_rank()

        def array_of(name: str) -> Any:
            return contents.tensors.get(f"rank/{rank}/{name}", contents.tensors[f"model/{name}"])

        is_known_rank = rank < len(state["ranks"])
        with naming(Path(path, folder.MANIFEST)):
            commits = [
                weights.stage_model(tensors, state["model"], array_of),
                components.stage_loader(
                    loader, state["loader"], reenters=components.acts_between_epochs(optimizer, state)
                ),
                components.stage_scaler(scaler, state["ranks"][rank if is_known_rank else 0]["scaler"]),
            ]
            if optimizer is not None:
                commits += [
                    _stage_optimizer(unwrapped(optimizer), tensors, contents),
                    components.stage_scheduler(optimizer, state["scheduler"]),
                    partial(weights.reset_gradients, tensors, set(state["zeroed_gradients"])),
                    components.stage_random(state["ranks"][rank]["random"]) if is_known_rank else components.nothing,
                ]
        return contents, commits

    contents, commits = ranks.all_or_none(stage)
    if len(set(ranks.from_every_rank(contents.checksum))) > 1:
        raise ValueError(f"the ranks see different checkpoints in {os.fspath(path)}; copy rank 0's to every node")
    ranks.all_or_none(lambda: [commit() for commit in commits])
    if optimizer is not None:
        components.warn_of_new_rates(optimizer, contents.state["rates"])
    return contents.state["extra"]


@contextmanager
def naming(file: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(file)} cannot be loaded: {error}") from error


def _stage_optimizer(
    optimizer: Any, tensors: Mapping[str, paddle.Tensor], contents: folder.Contents
) -> components.Commit:
    state: named_state.State = defaultdict(dict)
    for key in filter(lambda key: key.startswith("optimizer/"), contents.tensors):
        _, slot, name = key.split("/", 2)
        state[name][slot] = contents.tensors[key]
    commit = named_state.staged(optimizer, tensors, state)
    if (saved := contents.state["optimizer"]) != (present := type(optimizer).__name__):
        warnings.warn(f"the checkpoint is from {saved}, and goes on with {present}", stacklevel=2)
    return commit
