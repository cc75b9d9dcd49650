"""Paddle has no hook for an update, but each optimizer asks for a name for its rate as it makes its first one."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import unique_name


def before_first_updates(call: Callable[[Any], None]) -> None:
    """Give each optimizer to `call` before its first update. The generated names stay as they would be."""

    class Watching(unique_name.UniqueNameGenerator):
        def __call__(self, key: str) -> str:
            if key == "learning_rate":
                callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
                optimizers = (caller for caller in callers if isinstance(caller, paddle.optimizer.Optimizer))
                call(next(optimizers, None))
            return super().__call__(key)

    watching = Watching()
    watching.ids = unique_name.generator.ids
    watching.prefix = unique_name.generator.prefix
    unique_name.switch(watching, unique_name.dygraph_parameter_name_checker)
