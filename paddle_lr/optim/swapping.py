"""Which tensors hold their averages for the moment. Each such tensor carries a mark."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import repeat
from typing import Any

import paddle

from ..paddle_internals.listening import WriteListener, listeners_of
from ..paddle_internals.optimizers import replaced

_MARK = "holds_average"
# The holders whose averages are in some model. While there is none, an update need not look for marks.
_active_holders: list[int] = []


class _AverageListener(WriteListener):
    def __init__(self, parameter: paddle.Tensor, holders: dict[int, Any]) -> None:
        super().__init__(parameter)
        self._holders = holders

    def after_averaging(self, holder: Any) -> None:
        self._holders.pop(id(holder), None)
        self._holders[id(holder)] = holder


class AveragesUsed:
    """Notes each optimizer or EMA whose averages are put into these parameters."""

    def __init__(self, parameters: Iterable[paddle.Tensor]) -> None:
        self._holders: dict[int, Any] = {}
        self._listeners = [_AverageListener(parameter, self._holders) for parameter in parameters]

    @property
    def holders(self) -> list[Any]:
        """Those since the last `forget`, the latest last."""
        return list(self._holders.values())

    def forget(self) -> None:
        self._holders.clear()


@contextmanager
def marked_as_averaged(tensors: Iterable[paddle.Tensor], holder: Any) -> Iterator[None]:
    with ExitStack() as stack:
        _active_holders.append(id(holder))
        stack.callback(_active_holders.remove, id(holder))
        for tensor in tensors:
            if hasattr(tensor, "__dict__"):  # A plain tensor takes no attributes.
                stack.enter_context(replaced(tensor, {_MARK: True}))
            for listener in listeners_of(tensor):
                listener.after_averaging(holder)
        yield


def any_holds_average(tensors: Iterable[paddle.Tensor]) -> bool:
    return bool(_active_holders) and any(map(hasattr, tensors, repeat(_MARK)))


def require_training_weights(tensors: Iterable[paddle.Tensor], action: str) -> None:
    if any_holds_average(tensors):
        raise RuntimeError(
            f"cannot {action} inside averaged_weights() or run.evaluating(), as the model holds the averaged weights "
            "there; do it after the `with` block"
        )
