"""The names by which configs and checkpoints know a model's tensors and layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, Union

import paddle

from ...config.errors import Place
from ...config.values import one_of
from ...paddle_internals.layers import direct_parameters
from ...paddle_internals.pipeline import without_chunks
from ...paddle_internals.wrappers import model_wrappers

Model = Union[paddle.nn.Layer, Mapping[str, paddle.nn.Layer], Sequence[paddle.nn.Layer]]


def bare(model: Model) -> paddle.nn.Layer:
    """Return one layer without wrappers. They prefix every name, which must mean the same on one rank as on many."""
    if isinstance(model, paddle.nn.Layer):
        *_, inner = model_wrappers(model)
        return without_chunks(inner)
    if not isinstance(model, (Mapping, list, tuple)):
        raise TypeError(f"model must be a paddle.nn.Layer, or a mapping or list of them; got {type(model).__name__}")
    layers = list(model.items() if isinstance(model, Mapping) else enumerate(model))
    for key, layer in layers:
        if not isinstance(layer, paddle.nn.Layer):
            raise TypeError(f"model[{key!r}] must be a paddle.nn.Layer; got {type(layer).__name__}")
    with paddle.utils.unique_name.guard():
        return paddle.nn.LayerDict({str(key): bare(layer) for key, layer in layers})


def layers_of(model: Model) -> list[paddle.nn.Layer]:
    """Return the layers as they were given, with their wrappers."""
    if isinstance(model, paddle.nn.Layer):
        return [model]
    return list(model.values() if isinstance(model, Mapping) else model)


def named_parameters(model: Model) -> dict[str, paddle.Tensor]:
    """A tied weight appears once, under its first name."""
    return dict(bare(model).named_parameters())


class Sublayer(NamedTuple):
    """`parameters` are the names of the layer's own parameters, without those of its sublayers."""

    path: str
    layer: paddle.nn.Layer
    parameters: list[str]


class ModelIndex:
    """This lists a model's parameters and layers, each in the model's order. The first layer is the model itself."""

    def __init__(self, model: Model) -> None:
        root = bare(model)
        self.parameters = named_parameters(root)
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.layers = [
            Sublayer(path, layer, [names[id(p)] for p in direct_parameters(layer) if id(p) in names])
            for path, layer in root.named_sublayers(include_self=True)
        ]

    @cached_property
    def _by_class(self) -> Mapping[str, list[Sublayer]]:
        found = defaultdict(list)
        for sublayer in self.layers:
            for name in {cls.__name__ for cls in type(sublayer.layer).__mro__[:-1]}:
                found[name].append(sublayer)
        return found

    def of_class(self, name: str, place: Place) -> list[Sublayer]:
        """Return the layers whose class, or one of its base classes, has this name."""
        if name not in self._by_class:
            name = one_of(self._by_class, name, place, "layer class")
        return self._by_class[name]


def stored_tensors(model: paddle.nn.Layer) -> dict[str, paddle.Tensor]:
    """Return parameters and persistable buffers by all their names. Hooks and overrides of `state_dict` may copy."""
    return dict(paddle.nn.Layer.state_dict(bare(model), use_hook=False))


def without_ties(tensors: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
    """A tied weight keeps the name that sorts first, which does not depend on the order of creation."""
    names = {id(tensors[name]): name for name in sorted(tensors, reverse=True)}
    return {name: tensor for name, tensor in tensors.items() if names[id(tensor)] == name}
