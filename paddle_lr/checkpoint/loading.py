"""`load_checkpoint`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import paddle

from ..config import values
from ..config.errors import Place, shown
from ..distributed import ranks
from ..optim.settings.names import Model
from ..paddle_internals.listening import loading
from . import folder, upgrade
from .assembly import Parts, on_all_ranks
from .components import UserState
from .contents import Contents
from .evaluated import evaluated_model
from .protocol import Commit, Component, Saved
from .weights import Weights


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Model,
    optimizer: Any,
    loader: Any = None,
    scaler: paddle.amp.GradScaler | None = None,
    state: Mapping[str, Any] | None = None,
    averaged: bool = True,
) -> Any:
    """Restore what `save_checkpoint` saved. Call it on every rank. Nothing changes unless all of it fits, on all ranks.

    The learning rates come from the current config, at the saved step.

    Args:
        path: The checkpoint's folder, or the `output_dir` of a `Run` for its newest checkpoint.
        model: A layer, or a list or mapping of layers, in the form in which it was saved.
        optimizer: An optimizer, or a list or mapping of them. With None, the optimizer and the random state are not
            loaded, and the model gets the weights that the run evaluates: the average, if it kept one. The model may
            then have a wider dtype than was saved, and gets the master weights.
        loader: A loader from `create_dataloader`, or a list or mapping of them.
        scaler: A `GradScaler`.
        state: Maps names to objects with `state_dict` and `set_state_dict`.
        averaged: With false, a load without an optimizer gives the weights that train, and not their average.

    Returns:
        The `extra` that was saved.

    Example:
        >>> import tempfile, paddle, paddle_lr
        >>> saved, model = paddle.nn.Linear(2, 2), paddle.nn.Linear(2, 2)
        >>> optimizer = paddle.optimizer.SGD(0.1, parameters=saved.parameters())
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     paddle_lr.save_checkpoint(folder, model=saved, optimizer=optimizer)
        ...     paddle_lr.load_checkpoint(folder, model=model, optimizer=None)
        >>> model.weight.tolist() == saved.weight.tolist()
        True
    """
    averaged = values.flag(averaged, Place(("averaged",)))
    contents = on_all_ranks(lambda: undamaged(folder.newest_in(Path(path).expanduser())), is_first=True)
    load_components(contents, Parts(model, optimizer, loader, scaler, state), averaged)
    extra = contents.get("extra")
    return extra and extra.state


def undamaged(path: Path) -> Contents:
    try:
        return read_contents(path)
    except folder.DamagedError as error:
        raise folder.DamagedError(f"{error}. Copy it again, or load an older checkpoint") from None


def read_contents(path: Path) -> Contents:
    """Read and verify a checkpoint. All ranks must call this, and give up if it fails on one."""
    if not ranks.are_connected():
        return Contents(folder.read(path))
    return Contents(folder.read(path, paddle.distributed.get_rank(), paddle.distributed.get_world_size()))


def load_components(contents: Contents, parts: Parts, averaged: bool = True) -> None:
    if len(set(ranks.from_every_rank(contents.checksum))) > 1:
        raise ValueError(f"the ranks see different checkpoints in {contents.path.parent}; copy rank 0's to every node")

    def check() -> tuple[dict[str, Component], dict[str, Saved], dict[str, Commit]]:
        components = parts.components()
        weights = cast(Weights, components["model"])
        with naming(contents.path):
            saved = contents.components(paddle.distributed.get_rank())
            saved = upgrade.current_components(saved, weights.tensors.keys(), weights.is_stage)
            if not parts.optimizers:
                saved["model"] = evaluated_model(saved, averaged)
            commits = {name: component.check(saved.get(name)) for name, component in components.items()}
        if parts.optimizers:
            _warn_of_unused(contents.names - components.keys())
        return components, saved, commits

    components, saved, commits = on_all_ranks(check)
    weights = cast(Weights, components["model"])
    with naming(contents.path):
        weights.check_all_stages(saved["model"])
    with loading(weights.tensors.values()):
        # The user's objects go first, as only they can still refuse.
        with ExitStack() as undo:

            def commit_user_states() -> None:
                for name, component in components.items():
                    if isinstance(component, UserState):
                        undo.callback(component.check(component.dump()))
                        commits.pop(name)()

            ranks.all_or_none(commit_user_states)
            undo.pop_all()
        on_all_ranks(lambda: [commit() for commit in commits.values()])
    for name, component in components.items():
        component.report(saved.get(name))


def _warn_of_unused(names: set[str]) -> None:
    unused = sorted(name for name in names if name.startswith(("state.", "optimizer")))
    if unused:
        warnings.warn(
            f"the checkpoint also has {shown(unused)}, which this load does not restore; "
            "pass them to load_checkpoint too",
            stacklevel=3,
        )


@contextmanager
def naming(file: str | os.PathLike[str]) -> Iterator[None]:
    """Put the name of the file before the message of any `ValueError` in the block."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{os.fspath(file)} cannot be loaded: {error}") from error
