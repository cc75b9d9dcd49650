"""A model's tensors and its optimizer's state, by structural names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim import named_state
from ..optim.averaging.swapped import require_own_weights
from ..optim.names import Model, bare, stored_tensors, without_ties
from ..optim.table import name_in, trained_by
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.dtypes import dtype_of
from ..paddle_internals.fleet import splits_the_model
from ..paddle_internals.layers import own_parameters, running_statistics_of
from ..paddle_internals.ops import checksum_of
from ..paddle_internals.optimizers import unwrapped
from .changes import warn_of_changes
from .protocol import Commit, Component, Saved


def whole_tensors(model: Model, optimizers: Sequence[Any]) -> dict[str, paddle.Tensor]:
    """The model's tensors, once it is clear that they are all there is to save or to load."""
    ranks.require_connection()
    tensors = without_ties(stored_tensors(model))
    is_split = any(getattr(tensor, "is_distributed", False) or tensor.is_dist() for tensor in tensors.values())
    if is_split or splits_the_model() or any("sharding" in type(own).__module__ for own in optimizers):
        raise ValueError("this works for data-parallel runs; here a rank has only a part of the model or its state")
    for name, tensor in tensors.items():
        if getattr(tensor, "no_sync", False) and not tensor.stop_gradient and ranks.are_connected():
            raise ValueError(f"{name} has no_sync, so it differs between the ranks, and a checkpoint holds only one")
        if dtype_of(tensor).startswith(("float8", "complex128")):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which cannot be saved")
    for optimizer in optimizers:
        if not isinstance(optimizer and unwrapped(optimizer), paddle.optimizer.Optimizer):
            raise TypeError(f"optimizer must be a paddle.optimizer.Optimizer, got {type(optimizer).__name__}")
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            raise TypeError("the history of LBFGS belongs to no single parameter, and cannot be saved")
        if hasattr(optimizer, "inner_optimizer"):
            raise TypeError(f"{type(optimizer).__name__} keeps state outside its state_dict(), which cannot be saved")
        if strays := set(parameters_of(optimizer)).difference(tensors.values()):
            names = shown(sorted(name_in(unwrapped(optimizer), own) for own in strays))
            raise ValueError(
                f"the optimizer updates {names}, which the model lacks; pass the same layers as to the builder"
            )
    return tensors


class Weights(Component):
    """With `trainable_only`, a parameter that has not been trained is left out, and its checksum is kept."""

    def __init__(self, model: Model, optimizers: Sequence[Any], trainable_only: bool = False) -> None:
        self.tensors, self._is_resuming = whole_tensors(model, optimizers), bool(optimizers)
        if optimizers:
            require_own_weights(self.tensors.values(), "save or load a checkpoint")
        trained = {id(parameter) for own in optimizers for parameter in trained_by(unwrapped(own))}
        self.trained = {name: tensor for name, tensor in self.tensors.items() if id(tensor) in trained}
        self._left_out: set[str] = set()
        if trainable_only:
            mark_as_trained(self.trained.values())
            layers = bare(model).sublayers(include_self=True)
            still = {id(own) for layer in layers for own in own_parameters(layer) if not hasattr(own, "_was_trained")}
            still -= {id(own) for layer in layers for own in running_statistics_of(layer)}
            self._left_out = {name for name, tensor in self.tensors.items() if id(tensor) in still}

    def dump(self) -> Saved:
        state = {
            "tensors": {name: description_of(tensor) for name, tensor in self.tensors.items()},
            "stop_gradient": [name for name, tensor in self.tensors.items() if tensor.stop_gradient],
            "left_out": {name: checksum_of(self.tensors[name]) for name in sorted(self._left_out)},
        }
        return Saved(state, {name: tensor for name, tensor in self.tensors.items() if name not in self._left_out})

    def untrained_checksums(self) -> dict[str, str]:
        """Of what no gradient keeps alike on all ranks, such as the statistics of a BatchNorm."""
        names = [name for name, tensor in self.tensors.items() if tensor.stop_gradient and name not in self._left_out]
        return {name: checksum_of(self.tensors[name]) for name in names} if ranks.are_connected() else {}

    def check(self, saved: Saved | None) -> Commit:
        assert saved is not None
        require_own_weights(self.tensors.values(), "load a checkpoint")
        check_descriptions(self.tensors, saved.state["tensors"])
        left_out = saved.state["left_out"]
        if others := [name for name, checksum in left_out.items() if checksum_of(self.tensors[name]) != checksum]:
            raise ValueError(
                f"it has only the trainable weights, and the model's frozen ones are not those of the saved run: "
                f"{shown(others)}. Load the same pretrained model first, with the same seed for any new frozen layers"
            )
        stored = {name: own for name, own in self.tensors.items() if name not in left_out}

        def restore() -> None:
            set_values(stored, saved.arrays)
            if left_out:
                mark_as_trained(stored.values())

        return restore

    def report(self, saved: Saved | None) -> None:
        if saved is None or not self._is_resuming or saved.state["stop_gradient"] is None:
            return
        before = set(saved.state["stop_gradient"])
        changes = {
            name: f"stop_gradient from {name in before} to {tensor.stop_gradient}"
            for name, tensor in self.tensors.items()
            if (name in before) != tensor.stop_gradient
        }
        warn_of_changes(changes)


def mark_as_trained(tensors: Iterable[paddle.Tensor]) -> None:
    """A trained tensor differs from the pretrained one, so `trainable_only` saves it even while it is frozen."""
    for tensor in tensors:
        tensor._was_trained = True


def state_of(optimizer: Any, tensors: Mapping[str, paddle.Tensor]) -> named_state.State:
    generated_names = {name: tensor.name for name, tensor in tensors.items()}
    return named_state.by_parameter(unwrapped(optimizer).state_dict(), generated_names)


def description_of(value: Any) -> list[Any]:
    return [dtype_of(value), list(value.shape)]


def check_descriptions(tensors: Mapping[str, paddle.Tensor], saved: Mapping[str, list[Any]]) -> None:
    """`saved` has the `description_of` each tensor."""
    missing, surplus = sorted(tensors.keys() - saved.keys()), sorted(saved.keys() - tensors.keys())
    if missing or surplus:
        sides = [f"{verb} {shown(names)}" for verb, names in (("lacks", missing), ("has a surplus", surplus)) if names]
        raise ValueError(f"it is for another model: it {' and '.join(sides)}")
    for name, tensor in tensors.items():
        if saved[name] != description_of(tensor):
            theirs, ours = ("{} {}".format(*both) for both in (saved[name], description_of(tensor)))
            raise ValueError(f"it is for another model: its {name} is {theirs}, and the model's is {ours}")


def set_values(tensors: Mapping[str, paddle.Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    for name, tensor in tensors.items():
        tensor.set_value(arrays[name])
