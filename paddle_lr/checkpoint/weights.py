"""A model's tensors and its optimizer's state, by structural names."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim.settings.names import Model, bare, layers_of, stored_tensors, without_ties
from ..optim.settings.table import name_in, trained_by
from ..optim.state import NamedState, by_parameter
from ..optim.swapping import require_training_weights
from ..paddle_internals.dtypes import dtype_of
from ..paddle_internals.fleet import leads_its_stage, model_degrees, splits_the_model
from ..paddle_internals.layers import direct_parameters, running_statistics_of
from ..paddle_internals.ops import cast_array, checksum_of, fill_from
from ..paddle_internals.optimizers import innermost
from ..paddle_internals.pipeline import shared_parameters, stages_in
from ..paddle_internals.sharding import all_parameters, sharding_of, sharding_of_model
from ..paddle_internals.wrappers import optimizer_wrappers
from .changes import warn_of_changes
from .protocol import Commit, Component, Saved

# In the name of a later stage's copy of a parameter that is in a shared layer, but is not tied.
COPY = "@copy"
_WIDER = {"float16": ("float32", "float64"), "bfloat16": ("float32", "float64"), "float32": ("float64",)}


def whole_tensors(model: Model, optimizers: Sequence[Any]) -> dict[str, paddle.Tensor]:
    """Return the model's tensors, for a caller that needs each rank to have all of the model and its state."""
    tensors = all_tensors(model, optimizers)
    is_split = any(getattr(tensor, "is_distributed", False) or tensor.is_dist() for tensor in tensors.values())
    if is_split or splits_the_model() or any(sharding_of(optimizer).is_sharded for optimizer in optimizers):
        raise ValueError(
            "this works for data-parallel runs; here a rank has only a part of the model or its state. "
            "Do this in a run without sharding"
        )
    return tensors


def all_tensors(model: Model, optimizers: Sequence[Any]) -> dict[str, paddle.Tensor]:
    """Return the model's tensors, after checking that they are all there is to save or to load."""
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
        if any("inner_optimizer" in vars(wrapper) for wrapper in optimizer_wrappers(optimizer)):
            raise TypeError(
                f"{type(optimizer).__name__} keeps state outside its state_dict(), which cannot be saved; "
                "train without this wrapper"
            )
        sharding_of(optimizer)  # Its refusals name the cause better.
        strays = set(all_parameters(optimizer)).difference(tensors.values())
        if strays:
            names = shown(sorted(name_in(innermost(optimizer), parameter) for parameter in strays))
            raise ValueError(
                f"the optimizer updates {names}, which the model lacks; pass the same layers as to the builder"
            )
    return tensors


class Weights(Component):
    """The model's tensors. With `trainable_only`, only the checksum of a parameter that was never trained is kept."""

    is_per_stage = True

    def __init__(self, model: Model, optimizers: Sequence[Any], trainable_only: bool = False) -> None:
        tensors = all_tensors(model, optimizers)
        self._is_resuming = bool(optimizers)
        stages = stages_in(bare(model)) if ranks.are_connected() else []
        suffixes = {}
        tied = set()
        for stage in stages:
            for tensor, earlier_stages, is_tied in shared_parameters(stage):
                if earlier_stages and is_tied:
                    tied.add(tensor)
                elif earlier_stages:
                    suffixes[tensor] = f"{COPY}{earlier_stages}"
        self.tensors = {name + suffixes.get(tensor, ""): tensor for name, tensor in tensors.items()}
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        others = {name: tensor for name, tensor in stored_tensors(model).items() if name not in tensors}
        self._ties = {alias: names[id(tensor)] for alias, tensor in others.items()}
        # The first stage saves these. Under sharding, its ranks may cut them in other places.
        self.tied_copies = {name for name, tensor in tensors.items() if tensor in tied}
        if optimizers:
            require_training_weights(self.tensors.values(), "save or load a checkpoint")

        shardings = [sharding_of(optimizer) for optimizer in optimizers]
        sharded = [sharding for sharding in shardings if sharding.is_sharded]
        model_sharding = sharded[0] if sharded else sharding_of_model(layers_of(model))
        self._shards = {name: model_sharding.local_shard(tensor) for name, tensor in self.tensors.items()}
        # For each trained tensor, the sharding of the optimizer that updates it.
        self._shardings = {}
        for optimizer, sharding in zip(optimizers, shardings):
            trained = set(trained_by(optimizer))
            self._shardings.update({name: sharding for name, tensor in self.tensors.items() if tensor in trained})
        self.trained = {name: self.tensors[name] for name in self._shardings}

        self.is_stage = bool(stages)
        has_parts = any(not shard.is_whole or shard.part is None for shard in self._shards.values())
        self.is_sharded = model_sharding.is_sharded or any(tensor.is_dist() for tensor in self.tensors.values())
        self.is_split = self.is_stage or self.is_sharded or has_parts
        self._left_out: set[str] = set()
        if trainable_only:
            mark_as_trained(self.trained.values())
            untrained = _untrained_ids(model)
            # The checksum of a part would mean nothing to another layout.
            self._left_out = {name for name in self._whole_names() if id(self.tensors[name]) in untrained}

    def _whole_names(self) -> list[str]:
        return [name for name, shard in self._shards.items() if shard.part is not None and shard.is_whole]

    def _descriptions(self) -> dict[str, list[Any]]:
        return {name: [dtype_of(shard.tensor), shard.whole_shape] for name, shard in self._shards.items()}

    def _checksum(self, name: str, dtype: str | None = None) -> str:
        tensor = self._shards[name].tensor
        return checksum_of(tensor if dtype is None else tensor.detach().astype(dtype))

    def dump(self) -> Saved:
        state = {
            "tensors": self._descriptions(),
            "stop_gradient": [name for name, tensor in self.tensors.items() if tensor.stop_gradient],
            "ties": self._ties,
            "left_out": {name: self._checksum(name) for name in sorted(self._left_out)},
            "per_rank": {name: rank_layout() for name, shard in self._shards.items() if shard.part is None},
        }
        updated = {name: sharding.local_weight(self.tensors[name]) for name, sharding in self._shardings.items()}
        shards = self._shards | updated
        unsaved = self._left_out | self.tied_copies
        return Saved(state, {name: shard for name, shard in shards.items() if shard and name not in unsaved})

    def untrained_checksums(self) -> dict[str, str]:
        """Return the checksums of what no gradient keeps alike on all ranks, such as the statistics of a BatchNorm."""
        names = [
            name for name in self._whole_names() if self.tensors[name].stop_gradient and name not in self._left_out
        ]
        return {name: self._checksum(name) for name in names} if ranks.are_connected() else {}

    def check(self, saved: Saved | None) -> Commit:
        assert saved is not None
        require_training_weights(self.tensors.values(), "load a checkpoint")
        described = self._with_new_copies(saved, saved.state["tensors"])
        layouts = saved.state["per_rank"]
        others = [name for name, layout in layouts.items() if layout != rank_layout()]
        if others:
            raise ValueError(
                f"it has other values of {shown(others)} for each of {layouts[others[0]][0]} ranks, "
                "so it needs the same ranks in the same layout"
            )
        narrower = {} if self._is_resuming else self._narrower_dtypes(described)
        described |= {name: [dtype_of(self.tensors[name]), described[name][1]] for name in narrower}
        expected = {name: description for name, description in described.items() if self.expects(name)}
        check_descriptions(self._descriptions(), expected)
        checksums = self._with_new_copies(saved, saved.state["left_out"])
        left_out = {name: checksum for name, checksum in checksums.items() if name in self.tensors}
        self._check_frozen(left_out, narrower)
        arrays = self._with_new_copies(saved, saved.arrays)
        stored = {name: shard for name, shard in self._shards.items() if name not in left_out}

        def restore() -> None:
            for name, (tensor, part) in stored.items():
                values = arrays[name].elements() if part is None else arrays[name].read(part)
                fill_from(tensor, cast_array(values, dtype_of(tensor)))
            if saved.state["left_out"]:
                mark_as_trained(self.tensors[name] for name in stored)

        return restore

    def _narrower_dtypes(self, described: Mapping[str, list[Any]]) -> dict[str, str]:
        """Return the saved dtypes of the tensors that the model has in a wider one."""
        saved = {name: dtype for name, (dtype, _) in described.items() if name in self.tensors}
        return {name: dtype for name, dtype in saved.items() if dtype_of(self.tensors[name]) in _WIDER.get(dtype, ())}

    def _with_new_copies(self, saved: Saved, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values`, with the first stage's value for each copy that the saved run did not have."""
        completed = dict(values)
        for name in self.tensors:
            original = name.partition(COPY)[0]
            if name not in saved.state["tensors"] and original in values:
                completed[name] = values[original]
        return completed

    def expects(self, name: str) -> bool:
        """Return whether a saved tensor is for this rank. A stage leaves the other tensors to the other stages."""
        return name in self.tensors or not (self.is_stage or COPY in name)

    def check_all_stages(self, saved: Saved) -> None:
        """Raise or warn if no stage takes a saved tensor. All ranks must call this."""
        used = set(self.tensors)
        if self.is_stage:
            names_by_rank = ranks.from_every_rank(list(self.tensors) if leads_its_stage() else [])
            used = {name for names in names_by_rank for name in names}
        unused = sorted(saved.state["tensors"].keys() - used)
        surplus = [name for name in unused if COPY not in name]
        if self.is_stage and surplus:
            raise ValueError(f"it is for another model: it has a surplus {shown(surplus)}")
        copies = [name.partition(COPY)[0] for name in unused if COPY in name]
        if copies:
            warnings.warn(
                f"the stages of the saved pipeline each had their own {shown(copies)}, and this model takes that of "
                "the first stage; if a later stage trained one of them, load into a pipeline that shares them too",
                stacklevel=2,
            )

    def _check_frozen(self, checksums: Mapping[str, str], narrower: Mapping[str, str]) -> None:
        whole = set(self._whole_names())
        current = {name: self._checksum(name, narrower.get(name)) for name in checksums if name in whole}
        others = [name for name, checksum in current.items() if checksum != checksums[name]]
        if others:
            raise ValueError(
                f"it has only the trainable weights, and the model's frozen ones are not those of the saved run: "
                f"{shown(others)}. Load the same pretrained model first, with the same seed for any new frozen layers"
            )
        split = [name for name in checksums if name not in whole]
        if split:
            warnings.warn(
                f"the checkpoint has only the trainable weights. The ranks now divide {shown(split)}, so it cannot be "
                "checked that those are the frozen weights of the saved run",
                stacklevel=2,
            )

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


def rank_layout() -> list[int]:
    return [paddle.distributed.get_world_size(), *model_degrees()]


def mark_as_trained(tensors: Iterable[paddle.Tensor]) -> None:
    """Mark tensors so that `trainable_only` saves them even while frozen, as they differ from the pretrained ones."""
    for tensor in tensors:
        tensor._was_trained = True  # noqa: SLF001 (The mark is ours, and is private so that users do not see it.)


def _untrained_ids(model: Model) -> set[int]:
    """Return the ids of the parameters that were never trained, and are not running statistics."""
    untrained: set[int] = set()
    statistics: set[int] = set()
    for layer in bare(model).sublayers(include_self=True):
        untrained.update(id(tensor) for tensor in direct_parameters(layer) if not hasattr(tensor, "_was_trained"))
        statistics.update(map(id, running_statistics_of(layer)))
    return untrained - statistics


def state_of(optimizer: Any, tensors: Mapping[str, paddle.Tensor]) -> NamedState:
    generated_names = {name: tensor.name for name, tensor in tensors.items()}
    return by_parameter(innermost(optimizer).state_dict(), generated_names)


def description_of(value: Any) -> list[Any]:
    return [dtype_of(value), list(value.shape)]


def check_descriptions(tensors: Mapping[str, list[Any]], saved: Mapping[str, list[Any]]) -> None:
    """Raise unless the model's tensors match the saved ones. Both mappings hold the `description_of` each tensor."""
    missing = sorted(tensors.keys() - saved.keys())
    surplus = sorted(saved.keys() - tensors.keys())
    problems = []
    if missing:
        problems.append(f"lacks {shown(missing)}")
    if surplus:
        problems.append(f"has a surplus {shown(surplus)}")
    if problems:
        raise ValueError(f"it is for another model: it {' and '.join(problems)}")
    for name, description in tensors.items():
        if saved[name] != description:
            theirs = "{} {}".format(*saved[name])
            ours = "{} {}".format(*description)
            raise ValueError(f"it is for another model: its {name} is {theirs}, and the model's is {ours}")


def set_values(tensors: Mapping[str, paddle.Tensor], arrays: Mapping[str, np.ndarray]) -> None:
    for name, tensor in tensors.items():
        tensor.set_value(arrays[name])
