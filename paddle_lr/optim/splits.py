"""Norms of whole tensors, where a rank has only a slice or a tensor-parallel part of each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ..distributed import ranks
from ..paddle_internals import fleet
from ..paddle_internals.sharding import group_of_slices, parameter_name


class Splits:
    """`tensors` are always all those of one update: parameters, or slices of them."""

    def __init__(self, parameters: Iterable[paddle.Tensor]) -> None:
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        self._by_name: dict[str, paddle.Tensor] = {}

    def whole(self, tensor: paddle.Tensor) -> paddle.Tensor:
        if tensor in self._indices:
            return tensor
        name = parameter_name(tensor.name)
        if name not in self._by_name:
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
        """All ranks get the same answer. Under `split_param`, one of them may have nothing to update."""
        if not tensors:
            return fleet.sharding_option("split_param")
        return any(self.whole(tensor) is not tensor for tensor in tensors)

    def need_totals(self, tensors: Sequence[paddle.Tensor]) -> bool:
        """Return whether all ranks must call `totals`."""
        return ranks.are_connected() and (self.are_sliced(tensors) or self._has_parallel_tensors())

    def totals(
        self, tensors: Sequence[paddle.Tensor], local_sums: Mapping[paddle.Tensor, Any]
    ) -> dict[paddle.Tensor, Any]:
        """Add up one or two local sums for some split tensors, with one all-reduce for each way they are split."""
        sums = np.zeros((len(self._indices), 2))
        rows = {tensor: self._indices[self.whole(tensor)] for tensor in local_sums}
        if self.are_sliced(tensors):
            for tensor, local_sum in local_sums.items():
                if tensor not in self._indices:
                    sums[rows[tensor]] = local_sum
            group = group_of_slices((self.whole(tensor), tensor) for tensor in tensors)
            sums = ranks.summed_array(sums, group)
        for tensor, local_sum in local_sums.items():
            if tensor in self._indices:
                sums[rows[tensor]] = local_sum
        if self._has_parallel_tensors():
            is_parallel = np.array(list(map(fleet.is_tensor_parallel, self._indices)))
            sums[is_parallel] = ranks.summed_array(sums[is_parallel], fleet.axis("model").group)
        return {tensor: sums[row] for tensor, row in rows.items()}

    def _has_parallel_tensors(self) -> bool:
        return fleet.axis("model").size > 1 and any(map(fleet.is_tensor_parallel, self._indices))
