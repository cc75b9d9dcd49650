"""The one place that clips. A section's clips are Paddle's, but know the table, split tensors and huge gradients."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle

from ..config.settings import DEFAULT
from ..distributed import ranks
from ..paddle_internals.gradients import LARGEST_NORM, scale_gradient, squared_norm, widened_on_cpu
from ..paddle_internals.ops import cast, scaled, sum_of_squares
from ..paddle_internals.optimizers import Gradients, Pair, is_fleets_global_clip
from .settings.table import Table
from .splits import Splits


def clip_gradients(table: Table, clip: Any, gradients: Gradients, known_norm: float | None = None) -> Gradients:
    """Return the clipped gradients. With a `known_norm`, they may be scaled in place."""
    if clip is None and table.has_one_norm:
        return gradients
    if not gradients and not ranks.are_connected():  # Fleet's clip asks the other ranks, so each rank calls it.
        return gradients
    if known_norm is not None:
        if isinstance(clip, paddle.nn.ClipGradByGlobalNorm):
            if known_norm > clip.clip_norm:
                _scale(gradients, clip.clip_norm / known_norm)
            return gradients
        if known_norm > LARGEST_NORM and is_fleets_global_clip(clip):  # It would overflow, and give zeros.
            _scale(gradients, math.sqrt(LARGEST_NORM) / known_norm)
    clipped = _clip_each_share(table, clip, widened_on_cpu(gradients))
    # A clip gives a scalar the shape [1].
    return [(tensor, gradient if tensor.ndim else gradient.reshape([])) for tensor, gradient in clipped]


def _clip_each_share(table: Table, clip: Any, gradients: Gradients) -> Gradients:
    """Call each clip once for each set of gradients that shares a norm."""
    if table.has_one_norm:
        return clip(gradients)
    # Each rank calls the clip for every group, even with nothing in it.
    shares: dict[tuple[Any, str], list[Pair]] = {(clip, group): [] for group in table.clip_groups or [DEFAULT]}
    for tensor, gradient in gradients:
        settings = table.settings_of(tensor)
        group = settings.clip_group if table.clip_groups else DEFAULT
        shares.setdefault((settings.clip or clip, group), []).append((tensor, gradient))
    clipped: list[Pair] = []
    for (share_clip, _), share in shares.items():
        clipped += share_clip(share) if share_clip else share
    return clipped


def _scale(gradients: Gradients, factor: float) -> None:
    with paddle.no_grad():
        for gradient in _to_clip(gradients):
            scale_gradient(gradient, factor)


class RowClip(paddle.nn.ClipGradByGlobalNorm):
    """This clip knows the frozen parameters and the groups by itself, for a wrapper that skips `_apply_optimize`."""

    def __init__(self, clip_norm: float, table: Table) -> None:
        super().__init__(clip_norm)
        self._table = table

    def __call__(self, params_grads: Gradients) -> Gradients:
        return _clip_each_share(self._table, self._clip_together, self._table.unfrozen(params_grads))

    def _clip_together(self, pairs: Gradients) -> Gradients:
        norm = _norm_on_cpu(pairs)
        _shrink_if_huge(pairs, norm or 0, self.clip_norm)
        return pairs if _is_well_below(norm, self.clip_norm) else super().__call__(pairs)


class WholeTensorClip(paddle.nn.ClipGradByNorm):
    """Clips a split gradient by its whole norm. Paddle's would clip each part by that part's norm."""

    def __init__(self, clip_norm: float, parameters: Iterable[paddle.Tensor]) -> None:
        super().__init__(clip_norm)
        self._splits = Splits(parameters)

    @paddle.no_grad()
    def __call__(self, params_grads: Gradients) -> Gradients:
        splits = self._splits
        pairs = [(tensor, gradient) for tensor, gradient in params_grads if gradient is not None]
        tensors = [tensor for tensor, _ in pairs]
        if not splits.need_totals(tensors):
            return self._clip_whole(pairs)
        unsplit: list[Pair] = []
        parts = {}
        for tensor, gradient in pairs:
            if not splits.is_split(tensor):
                unsplit.append((tensor, gradient))
            elif getattr(splits.whole(tensor), "need_clip", True):
                parts[tensor] = gradient
        squares = [sum_of_squares(cast(gradient, "float32")) for gradient in parts.values()]
        local_squares = paddle.concat(squares).tolist() if squares else []
        totals = splits.totals(tensors, dict(zip(parts, local_squares)))
        clipped = dict(super().__call__(unsplit))
        for tensor, (total, _) in totals.items():
            factor = self.clip_norm / np.maximum(np.sqrt(total), self.clip_norm)
            clipped[tensor] = scaled(parts[tensor], factor, False)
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
    """Return the norm of all gradients together, or None if that would take a wait for a device."""
    gradients = _to_clip(pairs)
    if not paddle.in_dynamic_mode():
        return None
    if any(gradient.is_dist() or not gradient.place.is_cpu_place() for gradient in gradients):
        return None
    with paddle.no_grad():
        return math.sqrt(squared_norm(gradients))


def _shrink_if_huge(pairs: Gradients, norm: float, limit: float) -> None:
    """Scale huge gradients down to the limit. Paddle's clip would overflow on them, and give zeros."""
    if LARGEST_NORM < norm < math.inf:
        _scale(pairs, limit / norm)


def _is_well_below(norm: float | None, limit: float) -> bool:
    """Say whether the clip can be skipped. Near the limit, Paddle's own rounding decides."""
    return norm is not None and norm < 0.99 * limit
