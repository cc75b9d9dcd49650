"""A `PipelineLayer`, which holds only the layers of its own stage."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator

import paddle
from paddle.distributed.fleet.meta_parallel import PipelineLayer


def stages_in(model: paddle.nn.Layer) -> list[PipelineLayer]:
    layers = (model, *model.children())  # The second are those of a mapping of layers.
    return [own for own in layers if isinstance(own, PipelineLayer) and own._num_stages > 1]


def without_chunks(layer: paddle.nn.Layer) -> paddle.nn.Layer:
    """With virtual stages, layers are numbered within chunks. In this view they have their numbers in the model."""
    if not isinstance(layer, PipelineLayer) or not (chunks := getattr(layer, "_model_chunks", None)):
        return layer
    view, shared = copy.copy(layer), set(layer.shared_layers.values())
    children = OrderedDict((name, own) for name, own in layer.named_children() if own not in chunks)
    for start, chunk in zip(layer._start_poss, chunks):
        children |= {str(start + int(name)): own for name, own in chunk.named_children() if own not in shared}
    vars(view)["_sub_layers"] = children
    return view


def shared_parameters(stage: PipelineLayer) -> Iterator[tuple[paddle.Tensor, int, bool]]:
    """Those of layers that several stages have: each, how many earlier stages have it, and whether it is tied."""
    for shared in stage.shared_comm.values():
        names, layer = shared["weight_attr"], shared["layer"]
        tied = {getattr(layer, name) for name in ([names] if isinstance(names, str) else names)}
        for parameter in layer.parameters():
            yield parameter, sorted(shared["ranks"]).index(stage.global_rank), parameter in tied


def count_shared_weights_once(stage: PipelineLayer) -> None:
    """Fleet's clip looks for this mark, but Paddle 3 never sets it, and so counts a tied weight on each stage."""
    for parameter, earlier, is_tied in shared_parameters(stage):
        if is_tied:
            parameter.is_firstly_shared = not earlier
