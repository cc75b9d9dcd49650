"""A trainer holds on to the state that it has loaded. With the optimizer's own copy, that would be there twice."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle

from ..optim.state import MASTERS
from ..paddle_internals.dtypes import as_array


class _ReadOnce:
    """A loaded tensor that waits in the host's memory, and is freed as the optimizer takes it."""

    def __init__(self, tensor: paddle.Tensor) -> None:
        self._array = as_array(tensor)
        self.shape = self._array.shape
        self.dtype = self._array.dtype

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        array = self._array
        del self._array
        return array


def hand_over(state_dict: dict[str, Any]) -> None:
    """Replace the tensors of a flat state, one at a time. Single numbers stay, as a check reads them too."""
    for tensors in (state_dict, state_dict.get(MASTERS, {})):
        for key, value in tensors.items():
            if paddle.is_tensor(value) and not value.is_dist() and math.prod(value.shape) > 1:
                tensors[key] = _ReadOnce(value)
