"""A section's clips by norm. They are Paddle's, but know the table, split tensors and very large gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import paddle

from ..paddle_internals.gradients import LARGEST_NORM, scale_gradient, squared_norm
from ..paddle_internals.ops import cast, scaled, sum_of_squares
from ..paddle_internals.optimizers import Gradients
from .settings.table import Table
from .splits import Splits


class RowClip(paddle.nn.ClipGradByGlobalNorm):
    """Knows the frozen parameters and the groups by itself, for a wrapper that skips `_apply_optimize`."""

    _plain_class = paddle.nn.ClipGradByGlobalNorm

    def __init__(self, clip_norm: float, table: Table) -> None:
        super().__init__(clip_norm)
        self._table = table

    def __call__(self, params_grads: Gradients) -> Gradients:
        return self._table.clipped(self._clip_together, params_grads)

    def _clip_together(self, pairs: Gradients) -> Gradients:
        norm = _norm_on_cpu(pairs)
        _shrink_if_huge(pairs, norm or 0, self.clip_norm)
        return pairs if _is_well_below(norm, self.clip_norm) else super().__call__(pairs)


class WholeTensorClip(paddle.nn.ClipGradByNorm):
    """Paddle's would clip each part of a gradient by that part's norm."""

    def __init__(self, clip_norm: float, parameters: Iterable[paddle.Tensor]) -> None:
        super().__init__(clip_norm)
        self._splits = Splits(parameters)

    @paddle.no_grad()
    def __call__(self, params_grads: Gradients) -> Gradients:
        splits, pairs = self._splits, [pair for pair in params_grads if pair[1] is not None]
        if not splits.need_totals(tensors := [tensor for tensor, _ in pairs]):
            return self._clip_whole(pairs)
        chosen = {p: g for p, g in pairs if splits.is_split(p) and getattr(splits.whole(p), "need_clip", True)}
        squares = [sum_of_squares(cast(own, "float32")) for own in chosen.values()]
        totals = splits.totals(tensors, dict(zip(chosen, paddle.concat(squares).tolist() if squares else ())))
        clipped = dict(super().__call__([pair for pair in pairs if not splits.is_split(pair[0])]))
        for tensor, (total, _) in totals.items():
            clipped[tensor] = scaled(chosen[tensor], self.clip_norm / np.maximum(np.sqrt(total), self.clip_norm), False)
        return [(tensor, clipped.get(tensor, gradient)) for tensor, gradient in pairs]

    def _clip_whole(self, pairs: Gradients) -> Gradients:
        total = _norm_on_cpu(pairs)
        if total is not None and LARGEST_NORM < total < math.inf:
            for pair in pairs:
                _shrink_if_huge([pair], _norm_on_cpu([pair]) or 0, self.clip_norm)
        return pairs if _is_well_below(total, self.clip_norm) else super().__call__(pairs)


def _to_clip(pairs: Gradients) -> list[paddle.Tensor]:
    return [gradient for tensor, gradient in pairs if gradient is not None and getattr(tensor, "need_clip", True)]


def _norm_on_cpu(pairs: Gradients) -> float | None:
    """The norm of all together, or None if that would take a wait for a device."""
    gradients = _to_clip(pairs)
    if not paddle.in_dynamic_mode() or any(one.is_dist() or not one.place.is_cpu_place() for one in gradients):
        return None
    with paddle.no_grad():
        return math.sqrt(squared_norm(gradients))


def _shrink_if_huge(pairs: Gradients, norm: float, limit: float) -> None:
    """Paddle's clip would overflow on such gradients, and give zeros."""
    if LARGEST_NORM < norm < math.inf:
        with paddle.no_grad():
            for gradient in _to_clip(pairs):
                scale_gradient(gradient, limit / norm)


def _is_well_below(norm: float | None, limit: float) -> bool:
    """Near the limit, Paddle's own rounding decides."""
    return norm is not None and norm < 0.99 * limit
