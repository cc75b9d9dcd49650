"""The whole model of a pipeline, without its values, so that a section means the same on every stage."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import paddle

from ...distributed import ranks
from ...paddle_internals import fleet
from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.layers import empty_parameter, is_grouped, mark_as_grouped
from .names import ModelIndex

_BASES = (paddle.nn.Sequential, paddle.nn.LayerList, paddle.nn.LayerDict, paddle.nn.Layer)
_ATTRIBUTES = ("stop_gradient", "is_distributed", "regularizer")


class _Parameter(NamedTuple):
    shape: list[int]
    dtype: str
    attributes: dict[str, Any]


class _Layer(NamedTuple):
    """`parameters` go by their names in the whole model."""

    classes: tuple[str, ...]
    parameters: list[str]
    is_grouped: bool


def whole_model(stage: ModelIndex) -> ModelIndex:
    """Return an index with this stage's parameters, and empty ones for the other stages'. All ranks must call this."""
    outline = None
    if fleet.leads_its_stage():
        layers = {
            path: _Layer(tuple(cls.__name__ for cls in type(layer).__mro__), names, is_grouped(layer))
            for path, layer, names in stage.layers
        }
        parameters = {name: _outline_of(parameter) for name, parameter in stage.parameters.items()}
        outline = layers, parameters
    outlines = list(filter(None, ranks.from_every_rank(outline)))
    layers = {path: layer for stage_layers, _ in outlines for path, layer in stage_layers.items()}
    with paddle.utils.unique_name.guard("other_stage_"):
        tensors: dict[str, paddle.Tensor] = {}
        for _, parameters in outlines:
            tensors |= {name: empty_parameter(*parameter) for name, parameter in parameters.items()}
        tensors |= stage.parameters
        built = {path: _class_of(layer.classes)() for path, layer in layers.items()}
    for path in sorted(layers, key=lambda path: _number_in_pipeline(path, layers)):
        if layers[path].is_grouped:
            mark_as_grouped(built[path])
        if path:
            parent, _, attribute = path.rpartition(".")
            built[parent].add_sublayer(attribute, built[path])
        for index, name in enumerate(layers[path].parameters):
            owner, _, attribute = name.rpartition(".")
            built[path].add_parameter(attribute if owner == path else f"tied_{index}", tensors[name])
    return ModelIndex(built[""])


def _outline_of(parameter: paddle.Tensor) -> _Parameter:
    attributes = {name: getattr(parameter, name, None) for name in _ATTRIBUTES}
    multiplier = parameter.optimize_attr.get("learning_rate")
    if isinstance(multiplier, (int, float)):
        attributes["optimize_attr"] = {"learning_rate": multiplier}
    return _Parameter(list(parameter.shape), dtype_of(parameter), attributes)


def _number_in_pipeline(path: str, layers: dict[str, _Layer]) -> int:
    """Virtual stages take turns. All other layers keep their order."""
    parent, _, name = path.rpartition(".")
    return int(name) if name.isdigit() and "PipelineLayer" in layers[parent].classes else -1


@cache
def _class_of(names: tuple[str, ...]) -> type:
    """Return a class without code, whose bases have these names."""
    cls: type = next(base for base in _BASES if base.__name__ in names)
    inherited = {base.__name__ for base in cls.__mro__}
    for name in reversed([name for name in names if name not in inherited]):
        cls = type(name, (cls,), {})
    return cls
