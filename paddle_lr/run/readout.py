"""Bringing many small tensors to the host with one wait for the device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

import paddle

from ..paddle_internals.dtypes import widest_dtype
from ..paddle_internals.ops import joined


def read_together(*groups: Sequence[paddle.Tensor]) -> list[list[float]]:
    """Return the elements of each group of tensors as one list."""
    tensors = [tensor for group in groups for tensor in group]
    devices = [str(tensor.place) for tensor in tensors]
    by_device = defaultdict(list)
    for device, tensor in zip(devices, tensors):
        by_device[device].append(tensor)
    elements = {
        device: iter(joined(alike, widest_dtype(alike[0].place)).numpy().tolist())
        for device, alike in by_device.items()
    }
    sources = map(elements.__getitem__, devices)
    return [
        [number for tensor in group for number in islice(next(sources), math.prod(tensor.shape))] for group in groups
    ]
