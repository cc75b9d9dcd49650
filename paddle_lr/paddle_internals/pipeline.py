"""A `PipelineLayer`, which holds only the layers of its own stage."""

from __future__ import annotations

import copy
from collections import OrderedDict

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


def count_shared_weights_once(stage: PipelineLayer) -> None:
    """Fleet's clip looks for this mark, but Paddle 3 never sets it, and so counts a tied weight on each stage."""
    for shared in stage.shared_comm.values():
        names = shared["weight_attr"]
        for name in [names] if isinstance(names, str) else names:
            getattr(shared["layer"], name).is_firstly_shared = stage.global_rank == min(shared["ranks"])
