"""What an update reads of its tensors to see whether its plan still fits.

This is most of the host's time in a fused update. So each property is one `map` of a built-in, and is read once.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any

import numpy as np
import paddle

from ...paddle_internals.gradients import gradients_of
from ...paddle_internals.ops import on_current_device
from ...paddle_internals.optimizers import Pair

_address = paddle.Tensor.data_ptr
_shape = attrgetter("shape")
_is_contiguous = paddle.Tensor.is_contiguous


class Survey(Sequence[Pair]):
    """The pairs of a tensor and its gradient in one update. It must not outlive that update."""

    def __init__(self, tensors: Sequence[paddle.Tensor], gradients: Sequence[paddle.Tensor]) -> None:
        self.tensors = tensors
        self.gradients = gradients

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, index: Any) -> Any:
        return self.tensors[index], self.gradients[index]

    def __iter__(self) -> Iterator[Pair]:
        return zip(self.tensors, self.gradients)

    @classmethod
    def of_pairs(cls, pairs: Sequence[Pair]) -> Survey:
        if isinstance(pairs, cls):
            return pairs
        return cls(list(map(itemgetter(0), pairs)), list(map(itemgetter(1), pairs)))

    @classmethod
    def of_parameters(cls, parameters: Sequence[paddle.Tensor]) -> Survey:
        """Return those of the parameters that have a gradient."""
        gradients: list[Any] = gradients_of(parameters)
        if not any(map(is_, gradients, repeat(None))):
            return cls(parameters, gradients)
        has_gradient = list(map(is_not, gradients, repeat(None)))
        return cls(list(compress(parameters, has_gradient)), list(compress(gradients, has_gradient)))

    @cached_property
    def are_dense(self) -> bool:
        return all(map(paddle.Tensor.is_dense, self.gradients))

    @cached_property
    def are_contiguous(self) -> bool:
        return all(map(_is_contiguous, self.gradients))

    def contiguous(self) -> Survey:
        if self.are_contiguous:
            return self
        gradients = [tensor if tensor.is_contiguous() else tensor.detach().contiguous() for tensor in self.gradients]
        return Survey(self.tensors, gradients)

    def beside_their_tensors(self) -> Survey:
        """On a custom device, an op that falls back to the CPU may leave a gradient there, as a scaler's does."""
        if not self.tensors or not self.tensors[0].place.is_custom_place():
            return self
        gradients = [
            on_current_device(gradient) if tensor.place.is_custom_place() else gradient for tensor, gradient in self
        ]
        return Survey(self.tensors, gradients)

    @cached_property
    def addresses(self) -> np.ndarray:
        """Those of the gradients, which may change without a new plan."""
        return np.frombuffer(array("q", list(map(_address, self.gradients))), np.int64)

    @cached_property
    def regularizers(self) -> list[Any]:
        """Each tensor's own, or None. A slice has that of its parameter."""
        return list(map(getattr, self.tensors, repeat("regularizer"), repeat(None)))

    @cached_property
    def need_clip(self) -> list[bool]:
        return need_clip_of(self.tensors)

    @cached_property
    def fingerprints(self) -> list[list[Any]]:
        """Lists that stay equal for as long as the state and the kernels' tables fit these tensors.

        Places are slow to compare, but a model that goes to another one gets new memory.
        """
        return [
            list(map(_address, self.tensors)),
            list(map(_is_contiguous, self.tensors)),
            _dtypes(self.tensors),
            _dtypes(self.gradients),
            list(chain.from_iterable(map(_shape, self.gradients))),
        ]

    def fingerprint_of_each(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self.fingerprints[:-1], map(_shape, self.gradients))


def need_clip_of(tensors: Sequence[paddle.Tensor]) -> list[bool]:
    return list(map(getattr, tensors, repeat("need_clip"), repeat(True)))


def are_same(first: Sequence[paddle.Tensor], second: Sequence[paddle.Tensor]) -> bool:
    """Say whether two lists have the very same tensors. `==` would compare their values."""
    return len(first) == len(second) and all(map(is_, first, second))


def _dtypes(tensors: Sequence[paddle.Tensor]) -> list[Any]:
    """Only the two floats of 16 bits cannot be told apart by their size, which is much quicker to ask for."""
    sizes = list(map(paddle.Tensor.element_size, tensors))
    return list(map(attrgetter("dtype"), tensors)) if 2 in sizes else sizes
