"""A `PipelineLayer`, which holds only the layers of its own stage."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer


def stages_in(model: paddle.nn.Layer) -> list[PipelineLayer]:
    layers = (model, *model.children())  # The second are those of a mapping of layers.
    return [layer for layer in layers if isinstance(layer, PipelineLayer) and layer._num_stages > 1]


def without_chunks(layer: paddle.nn.Layer) -> paddle.nn.Layer:
    """With virtual stages, layers are numbered within chunks. In this view they have their numbers in the model."""
    if not isinstance(layer, PipelineLayer) or not getattr(layer, "_model_chunks", None):
        return layer
    chunks = layer._model_chunks
    view = copy.copy(layer)
    shared = set(layer.shared_layers.values())
    children = OrderedDict((name, child) for name, child in layer.named_children() if child not in chunks)
    for start, chunk in zip(layer._start_poss, chunks):
        children |= {str(start + int(name)): child for name, child in chunk.named_children() if child not in shared}
    vars(view)["_sub_layers"] = children
    return view


def shared_parameters(stage: PipelineLayer) -> Iterator[tuple[paddle.Tensor, int, bool]]:
    """Yield each parameter of a layer that stages share, how many earlier stages have it, and whether it is tied."""
    for shared in stage.shared_comm.values():
        names = shared["weight_attr"]
        layer = shared["layer"]
        tied = {getattr(layer, name) for name in ([names] if isinstance(names, str) else names)}
        for parameter in layer.parameters():
            yield parameter, sorted(shared["ranks"]).index(stage.global_rank), parameter in tied


def count_shared_weights_once(stage: PipelineLayer) -> None:
    """Fleet's clip looks for this mark, but Paddle 3 never sets it, and so counts a tied weight on each stage."""
    for parameter, earlier, is_tied in shared_parameters(stage):
        if is_tied:
            parameter.is_firstly_shared = not earlier
