"""Paddle has no hook for an update, but each optimizer asks for a name for its rate as it makes its first one."""

from __future__ import annotations

from collections.abc import Callable

from paddle.base import unique_name


def before_first_updates(call: Callable[[], None]) -> None:
    """Run `call` before the first update of any optimizer. The generated names stay as they would be."""

    class Watching(unique_name.UniqueNameGenerator):
        def __call__(self, key: str) -> str:
            if key == "learning_rate":
                call()
            return super().__call__(key)

    watching = Watching()
    watching.ids, watching.prefix = unique_name.generator.ids, unique_name.generator.prefix
    unique_name.switch(watching, unique_name.dygraph_parameter_name_checker)
