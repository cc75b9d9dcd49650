"""What a tensor is for, as far as Muon needs to know: a hidden matrix, a stack of such, or something else."""

from __future__ import annotations

import re
from typing import NamedTuple

import paddle

from ...paddle_internals.layers import is_grouped
from .names import ModelIndex, Sublayer

# Words in a tensor's own name that make it a table of vectors, and not a map from inputs to outputs.
_TABLE = re.compile(r"(^|_)(pos\w*|w?[pt]e|emb|embed\w*|tokens?|table|cls|prompts?|queries|latents|bias)($|[_.0-9])")
_HEAD = re.compile(r"(^|_)(heads?|classifiers?|logits?|pred|predictor|score)($|[_0-9])")
_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_CONVOLUTION = re.compile(r"conv(nd|[1-3]d|$)", re.IGNORECASE)


class Role(NamedTuple):
    """Muon orthogonalizes a tensor that `is_hidden`. One that `is_stack` has a matrix for each expert."""

    is_hidden: bool
    is_stack: bool


def role_by_name(parameter: paddle.Tensor) -> Role:
    """Without the model, only the generated name tells of the layer, as in `embedding_0.w_0`."""
    name = parameter.name.lower()
    is_filter = "conv" in name and parameter.ndim > 2
    is_depthwise = is_filter and parameter.shape[1] == 1
    is_table = "embed" in name or (not is_filter and parameter.ndim > 2 and _has_shape_of_table(parameter))
    is_head = re.search(r"head_[0-9]+\.", name) is not None
    return Role(not (is_depthwise or is_table or is_head), is_stack=parameter.ndim == 3 and not is_filter)


def roles_in(model: ModelIndex, has_no_ends: bool = False) -> dict[paddle.Tensor, Role]:
    """Return the role of each tensor with two dimensions or more. A tied one is hidden only if it is so in each layer.

    With `has_no_ends`, embeddings and heads count as hidden. That is for a group that has asked for Muon by name.
    """
    layers = [layer for layer in model.layers if _matrices_of(layer, model)]
    maps = [layer for layer in layers if any(not _is_table(name, layer, model) for name in _matrices_of(layer, model))]
    heads = _named_heads(maps, model) or _guessed_heads(maps, model)
    roles: dict[paddle.Tensor, Role] = {}
    for layer in layers:
        for name in _matrices_of(layer, model):
            parameter = model.parameters[name]
            is_end = layer.path in heads or _is_a(layer, "Embedding")
            is_hidden = has_no_ends if is_end else not _is_table(name, layer, model)
            is_hidden = is_hidden and roles.get(parameter, Role(True, False)).is_hidden
            roles[parameter] = Role(is_hidden, is_stack=parameter.ndim == 3 and not _is_convolution(layer))
    return roles


def _matrices_of(layer: Sublayer, model: ModelIndex) -> list[str]:
    return [name for name in layer.parameters if model.parameters[name].ndim > 1]


def _classes_of(layer: Sublayer) -> list[str]:
    return [cls.__name__ for cls in type(layer.layer).__mro__]


def _is_a(layer: Sublayer, ending: str) -> bool:
    return any(name.endswith(ending) for name in _classes_of(layer))


def _is_convolution(layer: Sublayer) -> bool:
    return any(map(_CONVOLUTION.search, _classes_of(layer)))


def _is_table(name: str, layer: Sublayer, model: ModelIndex) -> bool:
    """Return whether its rows are independent, as in embeddings, positions, tokens and single-channel filters."""
    parameter = model.parameters[name]
    if _is_a(layer, "Embedding"):
        return True
    if _is_convolution(layer) and parameter.ndim > 2:
        return parameter.shape[1] == 1 and is_grouped(layer.layer)
    path, _, attribute = name.rpartition(".")
    if _is_a(layer, "Linear") or path != layer.path:  # A tied weight has the name that it has in another layer.
        return False
    return _TABLE.search(attribute.lower()) is not None or _has_shape_of_table(parameter)


def _has_shape_of_table(parameter: paddle.Tensor) -> bool:
    """Look for a shape such as [1, positions, width], which is added to a batch, or a vector as [channels, 1, 1]."""
    return parameter.shape[:1] == [1] or sum(size > 1 for size in parameter.shape) <= 1


def _named_heads(maps: list[Sublayer], model: ModelIndex) -> set[str]:
    """Return the paths of layers that a name or a class calls a head. Of one with sublayers, only the last counts."""
    attentions = [
        f"{layer.path}."
        for layer in model.layers
        if layer.path and _ATTENTION.search(layer.path + _classes_of(layer)[0])
    ]
    paths = [layer.path for layer in maps]
    heads: set[str] = set()
    for layer in model.layers:
        is_named = _HEAD.search(layer.path.rpartition(".")[2].lower()) or _is_a(layer, "Head")
        if not is_named or f"{layer.path}.".startswith(tuple(attentions)):
            continue
        is_many = isinstance(layer.layer, (paddle.nn.LayerList, paddle.nn.LayerDict))
        roots = [f"{layer.path}.{name}" for name, _ in layer.layer.named_children()] if is_many else [layer.path]
        for root in roots:
            inside = [root] if root in paths else [path for path in paths if not root or path.startswith(f"{root}.")]
            heads.update(inside[-1:])
    return heads


def _guessed_heads(maps: list[Sublayer], model: ModelIndex) -> set[str]:
    """Return the path of the last `Linear`, or of a 1 x 1 convolution that is the last layer of all."""
    last = [layer for layer in maps if _is_a(layer, "Linear") or _is_convolution(layer)][-1:]
    if last and _is_convolution(last[0]):
        kernel = model.parameters[_matrices_of(last[0], model)[0]].shape[2:]
        if set(kernel) == {1}:
            return {last[0].path}
    linears = [layer.path for layer in maps if _is_a(layer, "Linear")]
    return set(linears[-1:])
