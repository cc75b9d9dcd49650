"""Flex checkpoints. Paddle offers only AdamW's state to one, and has no public way to list what one holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import paddle

from .optimizers import replaced


def saved_tensors(folder: Path) -> dict[str, tuple[list[int], str]]:
    """Return the whole shape and the dtype of each tensor, by its key."""
    tensors = {}
    for path in folder.glob("*.metadata"):
        for key, parts in paddle.load(str(path)).state_dict_metadata.items():
            tensors[key] = (list(parts[0].global_shape), parts[0].dtype)
    return tensors


def offering(optimizer: Any, tensors: Callable[[], Mapping[str, paddle.Tensor]]) -> AbstractContextManager[None]:
    """Make the trainer save or fill these tensors, which are whole on every rank, as the optimizer's state."""
    from paddle.distributed.flex_checkpoint.dcp.sharded_weight import make_replicated_sharded_weight

    def sharded_state_dict(_: Any) -> dict[str, Any]:
        return {key: make_replicated_sharded_weight(key, tensor) for key, tensor in tensors().items()}

    # Before it loads, the trainer has state made for the parameters that have AdamW's keys.
    return replaced(optimizer, {"sharded_state_dict": sharded_state_dict, "_create_accumulators": lambda *_: None})


def without_wrapper(optimizer: Any) -> AbstractContextManager[None]:
    """To load under bfloat16, PaddleFormers asks what the optimizer wraps, even if it is no wrapper."""
    return nullcontext() if hasattr(optimizer, "_inner_opt") else replaced(optimizer, {"_inner_opt": None})
