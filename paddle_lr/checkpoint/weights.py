"""A model's tensors and its optimizer's state, by structural names."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim import state as named_state
from ..optim.settings.names import Model, bare, layers_of, stored_tensors, without_ties
from ..optim.settings.table import name_in, trained_by
from ..optim.swapping import require_training_weights
from ..paddle_internals.dtypes import dtype_of
from ..paddle_internals.fleet import leads_its_stage, model_degrees, splits_the_model
from ..paddle_internals.layers import direct_parameters, running_statistics_of
from ..paddle_internals.ops import cast_array, checksum_of, fill_from
from ..paddle_internals.optimizers import innermost
from ..paddle_internals.pipeline import shared_parameters, stages_in
from ..paddle_internals.sharding import all_parameters, sharding_of, sharding_of_model
from ..paddle_internals.wrappers import optimizer_wrappers, without_prefixes
from .changes import warn_of_changes
from .protocol import Commit, Component, Saved

# In the name of a later stage's copy of a parameter that is in a shared layer, but is not tied.
_COPY = "@copy"
_WIDER = {"float16": ("float32", "float64"), "bfloat16": ("float32", "float64"), "float32": ("float64",)}


def whole_tensors(model: Model, optimizers: Sequence[Any]) -> dict[str, paddle.Tensor]:
    """For what works only if each rank has all of the model and its state."""
    tensors = all_tensors(model, optimizers)
    is_split = any(getattr(tensor, "is_distributed", False) or tensor.is_dist() for tensor in tensors.values())
    if is_split or splits_the_model() or any(sharding_of(own).is_sharded for own in optimizers):
        raise ValueError(
            "this works for data-parallel runs; here a rank has only a part of the model or its state. "
            "Do this in a run without sharding"
        )
    return tensors


def all_tensors(model: Model, optimizers: Sequence[Any]) -> dict[str, paddle.Tensor]:
    """The model's tensors, once it is clear that they are all there is to save or to load."""
    ranks.require_connection()
    tensors = without_ties(stored_tensors(model))
    for name, tensor in tensors.items():
        if dtype_of(tensor).startswith(("float8", "complex128")):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which cannot be saved; cast it, or use paddle.save")
    for optimizer in optimizers:
        if not isinstance(optimizer and innermost(optimizer), paddle.optimizer.Optimizer):
            raise TypeError(f"optimizer must be a paddle.optimizer.Optimizer, got {type(optimizer).__name__}")
        if isinstance(innermost(optimizer), paddle.optimizer.LBFGS):
            raise TypeError("the history of LBFGS belongs to no single parameter, and cannot be saved; use paddle.save")
        if any("inner_optimizer" in vars(own) for own in optimizer_wrappers(optimizer)):
            raise TypeError(
                f"{type(optimizer).__name__} keeps state outside its state_dict(), which cannot be saved; "
                "train without this wrapper"
            )
        sharding_of(optimizer)  # Its refusals name the cause better.
        if strays := set(all_parameters(optimizer)).difference(tensors.values()):
            names = shown(sorted(name_in(innermost(optimizer), own) for own in strays))
            raise ValueError(
                f"the optimizer updates {names}, which the model lacks; pass the same layers as to the builder"
            )
    return tensors


class Weights(Component):
    """With `trainable_only`, a parameter that has not been trained is left out, and its checksum is kept."""

    is_per_stage = True

    def __init__(self, model: Model, optimizers: Sequence[Any], trainable_only: bool = False) -> None:
        tensors, self._is_resuming = all_tensors(model, optimizers), bool(optimizers)
        stages = stages_in(bare(model)) if ranks.are_connected() else []
        copies = [own for stage in stages for own in shared_parameters(stage) if own[1]]
        suffixes = {tensor: f"{_COPY}{earlier}" for tensor, earlier, is_tied in copies if not is_tied}
        tied = {tensor for tensor, _, is_tied in copies if is_tied}
        self.tensors = {name + suffixes.get(tensor, ""): tensor for name, tensor in tensors.items()}
        # The first stage saves these. Under sharding, its ranks may cut them in other places.
        self.tied_copies = {name for name, tensor in tensors.items() if tensor in tied}
        if optimizers:
            require_training_weights(self.tensors.values(), "save or load a checkpoint")
        shardings = [(sharding_of(own), set(trained_by(own))) for own in optimizers]
        of_model = next((own for own, _ in shardings if own.is_sharded), None) or sharding_of_model(layers_of(model))
        self._held = {name: of_model.held(tensor) for name, tensor in self.tensors.items()}
        self._updaters = {name: own for own, its in shardings for name, it in self.tensors.items() if it in its}
        self.trained = {name: self.tensors[name] for name in self._updaters}
        self.is_stage = bool(stages)
        are_parts = any(not own.is_whole or own.part is None for own in self._held.values())
        self.is_sharded = of_model.is_sharded or any(own.is_dist() for own in self.tensors.values())
        self.is_split = self.is_stage or self.is_sharded or are_parts
        self._left_out: set[str] = set()
        if trainable_only:
            mark_as_trained(self.trained.values())
            layers = bare(model).sublayers(include_self=True)
            still = {
                id(own) for layer in layers for own in direct_parameters(layer) if not hasattr(own, "_was_trained")
            }
            still -= {id(own) for layer in layers for own in running_statistics_of(layer)}
            # The checksum of a part would mean nothing to another layout.
            self._left_out = {name for name in self._whole_names() if id(self.tensors[name]) in still}

    def _whole_names(self) -> list[str]:
        return [name for name, held in self._held.items() if held.part is not None and held.is_whole]

    def _descriptions(self) -> dict[str, list[Any]]:
        return {name: [dtype_of(held.tensor), held.whole_shape] for name, held in self._held.items()}

    def _checksum(self, name: str, dtype: str | None = None) -> str:
        tensor = self._held[name].tensor
        return checksum_of(tensor if dtype is None else tensor.detach().astype(dtype))

    def dump(self) -> Saved:
        state = {
            "tensors": self._descriptions(),
            "stop_gradient": [name for name, tensor in self.tensors.items() if tensor.stop_gradient],
            "left_out": {name: self._checksum(name) for name in sorted(self._left_out)},
            "per_rank": {name: rank_layout() for name, held in self._held.items() if held.part is None},
        }
        own = self._held | {name: it.local_weight(self.tensors[name]) for name, it in self._updaters.items()}
        unsaved = self._left_out | self.tied_copies
        return Saved(state, {name: held for name, held in own.items() if held and name not in unsaved})

    def untrained_checksums(self) -> dict[str, str]:
        """Of what no gradient keeps alike on all ranks, such as the statistics of a BatchNorm."""
        names = [
            name for name in self._whole_names() if self.tensors[name].stop_gradient and name not in self._left_out
        ]
        return {name: self._checksum(name) for name in names} if ranks.are_connected() else {}

    def check(self, saved: Saved | None) -> Commit:
        assert saved is not None
        require_training_weights(self.tensors.values(), "load a checkpoint")
        described = self._by_own_names(saved, saved.state["tensors"])
        if others := [name for name, layout in saved.state.get("per_rank", {}).items() if layout != rank_layout()]:
            raise ValueError(
                f"it has other values of {shown(others)} for each of {saved.state['per_rank'][others[0]][0]} ranks, "
                "so it needs the same ranks in the same layout"
            )
        narrower = {} if self._is_resuming else self._narrower_dtypes(described)
        described |= {name: [dtype_of(self.tensors[name]), described[name][1]] for name in narrower}
        check_descriptions(self._descriptions(), {n: it for n, it in described.items() if self.expects(n)})
        left_out = {
            name: own
            for name, own in self._by_own_names(saved, saved.state["left_out"]).items()
            if name in self.tensors
        }
        self._check_frozen(left_out, narrower)
        arrays = self._by_own_names(saved, saved.arrays)
        stored = {name: held for name, held in self._held.items() if name not in left_out}

        def restore() -> None:
            for name, (tensor, part) in stored.items():
                values = arrays[name].elements() if part is None else arrays[name].read(part)
                fill_from(tensor, cast_array(values, dtype_of(tensor)))
            if saved.state["left_out"]:
                mark_as_trained(self.tensors[name] for name in stored)

        return restore

    def _narrower_dtypes(self, described: Mapping[str, list[Any]]) -> dict[str, str]:
        """The saved dtypes of the tensors that the model has in a wider one."""
        saved = {name: dtype for name, (dtype, _) in described.items() if name in self.tensors}
        return {name: dtype for name, dtype in saved.items() if dtype_of(self.tensors[name]) in _WIDER.get(dtype, ())}

    def _by_own_names(self, saved: Saved, values: Mapping[str, Any]) -> dict[str, Any]:
        """A copy that the saved run did not have gets the value of the first stage."""
        found = dict(zip(map(self.naming(saved), values), values.values()))
        new = {name: name.partition(_COPY)[0] for name in self.tensors if name not in saved.state["tensors"]}
        return found | {name: found[first] for name, first in new.items() if first in found}

    def naming(self, saved: Saved) -> Callable[[str], str]:
        """From a saved name to today's. The first release stored the prefix of some wrappers."""
        names = saved.state["tensors"]
        return without_prefixes if self.tensors.keys().isdisjoint(names) and not self.is_stage else str

    def expects(self, name: str) -> bool:
        """A stage leaves the other tensors to the other stages."""
        return name in self.tensors or not (self.is_stage or _COPY in name)

    def check_all_stages(self, saved: Saved) -> None:
        """All ranks must call this."""
        stages = ranks.from_every_rank([*self.tensors] * leads_its_stage()) if self.is_stage else [self.tensors]
        unused = sorted(saved.state["tensors"].keys() - {name for own in stages for name in own})
        if self.is_stage and (surplus := [name for name in unused if _COPY not in name]):
            raise ValueError(f"it is for another model: it has a surplus {shown(surplus)}")
        if copies := [name.partition(_COPY)[0] for name in unused if _COPY in name]:
            warnings.warn(
                f"the stages of the saved pipeline each had their own {shown(copies)}, and this model takes that of "
                "the first stage; if a later stage trained one of them, load into a pipeline that shares them too",
                stacklevel=2,
            )

    def _check_frozen(self, checksums: Mapping[str, str], narrower: Mapping[str, str]) -> None:
        whole = set(self._whole_names())
        present = {name: self._checksum(name, narrower.get(name)) for name in checksums if name in whole}
        if others := [name for name, checksum in present.items() if checksum != checksums[name]]:
            raise ValueError(
                f"it has only the trainable weights, and the model's frozen ones are not those of the saved run: "
                f"{shown(others)}. Load the same pretrained model first, with the same seed for any new frozen layers"
            )
        if split := [name for name in checksums if name not in whole]:
            warnings.warn(
                f"the checkpoint has only the trainable weights. The ranks now divide {shown(split)}, so it cannot be "
                "checked that those are the frozen weights of the saved run",
                stacklevel=2,
            )

    def report(self, saved: Saved | None) -> None:
        if saved is None or not self._is_resuming or saved.state["stop_gradient"] is None:
            return
        before = set(map(self.naming(saved), saved.state["stop_gradient"]))
        changes = {
            name: f"stop_gradient from {name in before} to {tensor.stop_gradient}"
            for name, tensor in self.tensors.items()
            if (name in before) != tensor.stop_gradient
        }
        warn_of_changes(changes)


def rank_layout() -> list[int]:
    return [paddle.distributed.get_world_size(), *model_degrees()]


def mark_as_trained(tensors: Iterable[paddle.Tensor]) -> None:
    """A trained tensor differs from the pretrained one, so `trainable_only` saves it even while it is frozen."""
    for tensor in tensors:
        tensor._was_trained = True


def state_of(optimizer: Any, tensors: Mapping[str, paddle.Tensor]) -> named_state.State:
    generated_names = {name: tensor.name for name, tensor in tensors.items()}
    return named_state.by_parameter(innermost(optimizer).state_dict(), generated_names)


def description_of(value: Any) -> list[Any]:
    return [dtype_of(value), list(value.shape)]


def check_descriptions(tensors: Mapping[str, list[Any]], saved: Mapping[str, list[Any]]) -> None:
    """Both have the `description_of` each tensor."""
    missing, surplus = sorted(tensors.keys() - saved.keys()), sorted(saved.keys() - tensors.keys())
    if missing or surplus:
        sides = [f"{verb} {shown(names)}" for verb, names in (("lacks", missing), ("has a surplus", surplus)) if names]
        raise ValueError(f"it is for another model: it {' and '.join(sides)}")
    for name, own in tensors.items():
        if saved[name] != own:
            theirs, ours = ("{} {}".format(*both) for both in (saved[name], own))
            raise ValueError(f"it is for another model: its {name} is {theirs}, and the model's is {ours}")


def set_values(tensors: Mapping[str, paddle.Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    for name, tensor in tensors.items():
        tensor.set_value(arrays[name])
