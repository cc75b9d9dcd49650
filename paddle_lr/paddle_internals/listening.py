"""Hearing of the calls that change a parameter and leave no trace in its address or its `inplace_version`.

A hook is an attribute of one parameter, which hides the method of its class. It holds its listeners weakly.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

# The functions that fill a layer from a saved state, in Paddle's `Layer` and in its `Model`.
_LOADERS = {("paddle.nn.layer.layers", "set_state_dict"), ("paddle.hapi.model", "load")}
_GRADIENT_HOOK = "gradient_hook"


class WriteListener:
    """Hears of the writes to one parameter's values."""

    def __init__(self, parameter: paddle.Tensor) -> None:
        self.parameter = parameter
        for method in ("set_value", "copy_"):
            _WriteHook.add(parameter, method, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Add the hooks again, as a copy of a parameter has none."""
        vars(self).update(state)
        WriteListener.__init__(self, self.parameter)

    def before_write(self, is_load: bool) -> None:
        """This is called before each write. `is_load` is true within a layer's `set_state_dict`."""

    def before_load(self) -> None:
        """This is called before we load the parameter ourselves."""

    def after_load(self) -> None:
        """This is called after we have loaded the parameter ourselves."""

    def after_averaging(self, holder: Any) -> None:
        """This is called when the average of `holder`, an optimizer or EMA, has been swapped into the parameter."""


class ClearListener:
    """Hears when gradients are cleared. If it `drops` them, they become None in place of zeros."""

    drops = False

    def __init__(self, parameters: Iterable[paddle.Tensor]) -> None:
        self._parameters = list(parameters)
        self.has_cleared = False
        for parameter in self._parameters:
            _ClearHook.add(parameter, "clear_gradient", self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Add the hooks again, as a copy of a parameter has none."""
        ClearListener.__init__(self, state["_parameters"])
        vars(self).update(state)


def on_gradient(parameter: paddle.Tensor, listener: Any) -> None:
    """Call `listener.saw_gradient(id(parameter))` each time that a backward pass has added to its gradient.

    Paddle cannot remove such a hook, so a parameter gets one for all its listeners.
    """
    is_new = _GRADIENT_HOOK not in vars(parameter)
    _GradientHook.add(parameter, _GRADIENT_HOOK, listener)
    if is_new:
        parameter._register_backward_hook(vars(parameter)[_GRADIENT_HOOK])


@contextmanager
def loading(tensors: Iterable[paddle.Tensor]) -> Iterator[None]:
    """Tell the listeners of these tensors that we load them. Any state that the block restores goes with them."""
    tensors = list(tensors)
    for tensor in tensors:
        for listener in listeners_of(tensor):
            listener.before_load()
    yield
    for tensor in tensors:
        for listener in listeners_of(tensor):
            listener.after_load()


def listeners_of(tensor: paddle.Tensor) -> list[WriteListener]:
    hook = tensor.set_value
    return hook.listeners() if isinstance(hook, _Hook) else []


class _Hook:
    def __init__(self, parameter: paddle.Tensor, method: str) -> None:
        self._parameter: Any = weakref.ref(parameter)
        self._original: Any = getattr(type(parameter), method, None)
        self._listeners: list[weakref.ref[Any]] = []

    @classmethod
    def add(cls, parameter: paddle.Tensor, method: str, listener: Any) -> None:
        attributes = getattr(parameter, "__dict__", None)
        if attributes is None:  # A plain tensor takes no attributes.
            return
        if method not in attributes:
            attributes[method] = cls(parameter, method)
        hook = attributes[method]
        hook._listeners = [weakref.ref(alive) for alive in (*hook.listeners(), listener)]

    def listeners(self) -> list[Any]:
        return [listener for reference in self._listeners if (listener := reference()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        # Paddle copies a parameter's attributes, and then drops those that it does not know.
        return type(None), ()


class _WriteHook(_Hook):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A layer has no hook for a load. It calls `set_value`, just as a loop that clamps a weight does.
        caller = sys._getframe(1)
        is_load = (caller.f_globals.get("__name__"), caller.f_code.co_name) in _LOADERS
        for listener in self.listeners():
            listener.before_write(is_load)
        return self._original(self._parameter(), *args, **kwargs)


class _ClearHook(_Hook):
    def __call__(self, set_to_zero: bool = True) -> None:
        for listener in self.listeners():
            listener.has_cleared = True
            set_to_zero = set_to_zero and not listener.drops
        self._original(self._parameter(), set_to_zero)


class _GradientHook(_Hook):
    def __call__(self) -> None:
        for listener in self.listeners():
            listener.saw_gradient(id(self._parameter()))
