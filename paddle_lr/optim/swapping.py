"""Which tensors hold their averages for the moment."""

from __future__ import annotations

from collections.abc import Iterable

import paddle

SWAPPED: set[paddle.Tensor] = set()


def require_training_weights(tensors: Iterable[paddle.Tensor], action: str) -> None:
    if SWAPPED and not SWAPPED.isdisjoint(tensors):
        raise RuntimeError(
            f"cannot {action} inside averaged_weights() or run.evaluating(), as the model holds the averaged weights "
            "there; do it after the `with` block"
        )
