"""A model's tensors and its optimizer's state, by structural names."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import paddle

from ..config.errors import shown
from ..distributed import ranks
from ..optim import named_state
from ..optim.names import stored_tensors, without_ties
from ..paddle_internals.accumulators import parameters_of
from ..paddle_internals.dtypes import dtype_of
from ..paddle_internals.fleet import splits_the_model
from ..paddle_internals.ops import filled, read_only_array
from ..paddle_internals.optimizers import unwrapped
from .components import Commit


def whole_tensors(model: paddle.nn.Layer, optimizer: Any) -> dict[str, paddle.Tensor]:
    """The model's tensors, once it is clear that they are all there is to save or to load."""
    if paddle.distributed.get_world_size() > 1 and not ranks.are_connected():
        raise RuntimeError("call paddle.distributed.init_parallel_env() first, as the ranks must act together")
    tensors = without_ties(stored_tensors(model))
    is_split = any(getattr(tensor, "is_distributed", False) or tensor.is_dist() for tensor in tensors.values())
    if is_split or splits_the_model() or "sharding" in type(optimizer).__module__:
        raise ValueError("this works for data-parallel runs; here a rank has only a part of the model or its state")
    for name, tensor in tensors.items():
        if dtype_of(tensor).startswith(("float8", "complex128")):
            raise TypeError(f"{name} is {dtype_of(tensor)}, which cannot be saved")
    if optimizer is not None:
        if not isinstance(unwrapped(optimizer), paddle.optimizer.Optimizer):
            raise TypeError(f"optimizer must be a paddle.optimizer.Optimizer, got {type(optimizer).__name__}")
        if isinstance(optimizer, paddle.optimizer.LBFGS):
            raise TypeError("the history of LBFGS belongs to no single parameter, and cannot be saved")
        if hasattr(optimizer, "inner_optimizer"):
            raise TypeError(f"{type(optimizer).__name__} keeps state outside its state_dict(), which cannot be saved")
        if strays := set(parameters_of(optimizer)).difference(tensors.values()):
            names = shown(sorted(parameter.name for parameter in strays))
            raise ValueError(
                f"the optimizer updates {names}, which the model lacks; pass the same layers as to the builder"
            )
    return tensors


def on_host(value: Any) -> np.ndarray:
    return np.require(read_only_array(value) if paddle.is_tensor(value) else value, requirements="C")


def state_of(optimizer: Any, tensors: Mapping[str, paddle.Tensor]) -> named_state.State:
    generated_names = {name: tensor.name for name, tensor in tensors.items()}
    return named_state.by_parameter(unwrapped(optimizer).state_dict(), generated_names)


def description_of(value: Any) -> list[Any]:
    return [dtype_of(value), list(value.shape)]


def stage_model(
    tensors: Mapping[str, paddle.Tensor], saved: Mapping[str, list[Any]], array_of: Callable[[str], np.ndarray]
) -> Commit:
    """`saved` has the `description_of` each tensor."""
    missing, surplus = sorted(tensors.keys() - saved.keys()), sorted(saved.keys() - tensors.keys())
    if missing or surplus:
        sides = [f"{verb} {shown(names)}" for verb, names in (("lacks", missing), ("has a surplus", surplus)) if names]
        raise ValueError(f"it is for another model: it {' and '.join(sides)}")
    for name, tensor in tensors.items():
        if saved[name] != description_of(tensor):
            theirs, ours = ("{} {}".format(*both) for both in (saved[name], description_of(tensor)))
            raise ValueError(f"it is for another model: its {name} is {theirs}, and the model's is {ours}")

    def restore() -> None:
        for name, tensor in tensors.items():
            tensor.set_value(array_of(name))

    return restore


def reset_gradients(tensors: Mapping[str, paddle.Tensor], zeroed: Collection[str]) -> None:
    """A cleared gradient is zero, and still moves a parameter that the next step does not use; None does not."""
    for name, tensor in tensors.items():
        if tensor.stop_gradient:
            continue
        if tensor.grad is not None:
            tensor.clear_gradient(name in zeroed)
        elif name in zeroed:
            tensor.grad = filled(tensor, 0)
