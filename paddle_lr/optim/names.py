"""The names by which configs and checkpoints know a model's tensors."""

from __future__ import annotations

import paddle


def bare(model: paddle.nn.Layer) -> paddle.nn.Layer:
    """`DataParallel` prefixes every name, and a name must mean the same on one rank as on many."""
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, got {type(model).__name__}")
    return next(model.children()) if isinstance(model, paddle.DataParallel) else model


def named_parameters(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """A tied weight appears once, under its first name."""
    return dict(bare(model).named_parameters())


def stored_tensors(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Parameters and lasting buffers under all their names. Hooks and overrides of `state_dict` may give copies."""
    return dict(paddle.nn.Layer.state_dict(bare(model), use_hook=False))


def without_ties(tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """A tied weight keeps the name that sorts first, which does not depend on the order of creation."""
    names = {id(tensors[name]): name for name in sorted(tensors, reverse=True)}
    return {name: tensor for name, tensor in tensors.items() if names[id(tensor)] == name}
