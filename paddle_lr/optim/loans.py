"""Knowing when others hold tensors of our state. They may move one, as a trainer does to offload it."""

from __future__ import annotations

import weakref
from typing import Any

import paddle


class Loans:
    """Hands out tensors, and tells when the kernels must check that each is still where their tables say."""

    def __init__(self) -> None:
        self._handles: weakref.WeakValueDictionary[int, paddle.Tensor] = weakref.WeakValueDictionary()
        self._has_lent = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Loans, ()

    def lend(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Return a second handle to the same tensor. Whatever is done to its memory is done to ours."""
        handle = tensor.detach()
        handle.name = tensor.name
        self._handles[id(handle)] = handle
        self._has_lent = True
        return handle

    def were_out(self) -> bool:
        """Say whether anybody has held a tensor since the last call."""
        had_lent = self._has_lent
        self._has_lent = bool(self._handles)
        return had_lent
