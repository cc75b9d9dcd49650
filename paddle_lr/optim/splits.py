"""Norms of whole tensors, where a rank has only a slice or a tensor-parallel part of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..distributed import ranks
from ..paddle_internals import fleet
from ..paddle_internals.ops import cast, scaled, sum_of_squares
from ..paddle_internals.optimizers import Gradients
from ..paddle_internals.sharding import group_of_slices, parameter_name


class Splits:
    """`tensors` are always all those of one update: parameters, or slices of them."""

    def __init__(self, parameters: Iterable[paddle.Tensor]) -> None:
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        self._by_name: dict[str, paddle.Tensor] = {}

    def whole(self, tensor: paddle.Tensor) -> paddle.Tensor:
        if tensor in self._indices:
            return tensor
        if (name := parameter_name(tensor.name)) not in self._by_name:
            self._by_name = {parameter.name: parameter for parameter in self._indices}
        if name not in self._by_name:
            raise ValueError(
                f"{tensor.name} was not given to the optimizer, and is no slice of what was. If it is a buffer of many "
                "parameters, turn off tensor_fusion: this section needs each parameter by itself"
            )
        return self._by_name[name]

    def is_split(self, tensor: paddle.Tensor) -> bool:
        return self.whole(tensor) is not tensor or fleet.is_tensor_parallel(tensor)

    def are_sliced(self, tensors: Sequence[paddle.Tensor]) -> bool:
        """The same on all ranks. Under `split_param`, one of them may have nothing to update."""
        return any(self.whole(own) is not own for own in tensors) if tensors else fleet.sharding_option("split_param")

    def need_totals(self, tensors: Sequence[paddle.Tensor]) -> bool:
        """If so, all ranks must call `totals`."""
        return ranks.are_connected() and (self.are_sliced(tensors) or self._has_parallel_tensors())

    def totals(self, tensors: Sequence[paddle.Tensor], own: Mapping[paddle.Tensor, Any]) -> dict[paddle.Tensor, Any]:
        """`own` has one or two sums for some split tensors. It takes one all-reduce for each way they are split."""
        sums, rows = np.zeros((len(self._indices), 2)), {key: self._indices[self.whole(key)] for key in own}
        if self.are_sliced(tensors):
            for tensor in (key for key in own if key not in self._indices):
                sums[rows[tensor]] = own[tensor]
            sums = ranks.summed_array(sums, group_of_slices((self.whole(key), key) for key in tensors))
        for tensor in (key for key in own if key in self._indices):
            sums[rows[tensor]] = own[tensor]
        if self._has_parallel_tensors():
            is_parallel = np.array(list(map(fleet.is_tensor_parallel, self._indices)))
            sums[is_parallel] = ranks.summed_array(sums[is_parallel], fleet.axis("model").group)
        return {tensor: sums[row] for tensor, row in rows.items()}

    def _has_parallel_tensors(self) -> bool:
        return fleet.axis("model").size > 1 and any(map(fleet.is_tensor_parallel, self._indices))


class WholeTensorClip(paddle.nn.ClipGradByNorm):
    """Paddle's would clip each part of a gradient by that part's norm."""

    def __init__(self, clip_norm: float, parameters: Iterable[paddle.Tensor]) -> None:
        super().__init__(clip_norm)
        self._splits = Splits(parameters)

    @paddle.no_grad()
    def __call__(self, params_grads: Gradients) -> Gradients:
        splits, pairs = self._splits, [pair for pair in params_grads if pair[1] is not None]
        if not splits.need_totals(tensors := [tensor for tensor, _ in pairs]):
            return super().__call__(params_grads)
        chosen = {p: g for p, g in pairs if splits.is_split(p) and getattr(splits.whole(p), "need_clip", True)}
        squares = [sum_of_squares(cast(own, "float32")) for own in chosen.values()]
        totals = splits.totals(tensors, dict(zip(chosen, paddle.concat(squares).tolist() if squares else ())))
        clipped = dict(super().__call__([pair for pair in pairs if not splits.is_split(pair[0])]))
        for tensor, (total, _) in totals.items():
            clipped[tensor] = scaled(chosen[tensor], self.clip_norm / np.maximum(np.sqrt(total), self.clip_norm), False)
        return [(tensor, clipped.get(tensor, gradient)) for tensor, gradient in pairs]
