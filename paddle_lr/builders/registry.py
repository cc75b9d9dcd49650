"""The names that a config may use, and how users and other packages add to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from importlib import metadata
from typing import Any

import paddle

from .. import custom_lr
from ..config.arguments import require_key
from ..config.errors import Place, shown
from ..config.values import one_of
from ..optim.traits import OURS


@cache
def _advertised(group: str) -> Mapping[str, Mapping[str, metadata.EntryPoint]]:
    """Return, for each name, the entry points that claim it, by their targets."""
    found: dict[str, dict[str, metadata.EntryPoint]] = defaultdict(dict)
    for distribution in metadata.distributions():
        for entry in distribution.entry_points:
            if entry.group == group:
                found[entry.name][entry.value] = entry
    return dict(found)


class Registry:
    """The subclasses of `base` in `namespace`, and those advertised under the entry point `group`."""

    def __init__(self, kind: str, base: type, namespace: dict[str, Any], group: str) -> None:
        self._kind = kind
        self._base = base
        self._namespace = namespace
        self._group = group

    def register(self, cls: Any, name: str | None) -> Any:
        if cls is None:
            return partial(self.register, name=name)
        if not self._accepts(cls):
            raise TypeError(f"expected a subclass of {self._base.__name__}, got {shown(cls)}")
        name = cls.__name__ if name is None else name
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a string that is not empty, got {shown(name)}")
        if name in self._namespace:
            raise ValueError(f"the {self._kind} name {name!r} is already registered; choose another with name=")
        self._namespace[name] = cls
        return cls

    def names(self) -> set[str]:
        return {*self._known(), *_advertised(self._group)}

    def _known(self) -> list[str]:
        return [name for name, value in self._namespace.items() if self._accepts(value)]

    def name_in(self, cfg: Mapping[Any, Any], place: Place) -> str:
        """Return the value of the key `name`, spelled as it was registered."""
        require_key(cfg, "name", place)
        known = self._known()
        if cfg["name"] not in [*known, *_advertised(self._group)]:
            _advertised.cache_clear()  # A notebook may have installed the package since the last look.
        return one_of({*known, *_advertised(self._group)}, cfg["name"], place.at("name"), self._kind)

    def named_in(self, cfg: Mapping[Any, Any], place: Place) -> type:
        """Return the class that the key `name` stands for."""
        name = self.name_in(cfg, place)
        entries = _advertised(self._group).get(name, {})
        claims = {self._load(entry, place.at("name")) for entry in entries.values()}
        if self._accepts(self._namespace.get(name)):
            claims.add(self._namespace[name])
        if len(claims) > 1:
            rivals = " and ".join(sorted(f"{cls.__module__}.{cls.__qualname__}" for cls in claims))
            raise place.at("name").error(
                f"the {self._kind} name {name!r} is claimed by {rivals}; rename or uninstall one of them"
            )
        return claims.pop()

    def _load(self, entry: metadata.EntryPoint, place: Place) -> type:
        try:
            cls = entry.load()
        except Exception as error:
            raise place.error(
                f"the entry point {entry.value} failed to load: {error!r}; repair or uninstall its package"
            ) from error
        if not self._accepts(cls):
            raise place.error(
                f"the entry point {entry.value} is not a subclass of {self._base.__name__}; "
                "repair or uninstall its package"
            )
        return cls

    def _accepts(self, value: object) -> bool:
        return isinstance(value, type) and issubclass(value, self._base) and value is not self._base


SCHEDULERS = Registry("scheduler", paddle.optimizer.lr.LRScheduler, vars(custom_lr), "paddle_lr.schedulers")
# Ours come last, so they keep their names if Paddle gets classes of the same ones.
OPTIMIZERS = Registry(
    "optimizer",
    paddle.optimizer.Optimizer,
    {name: getattr(paddle.optimizer, name) for name in paddle.optimizer.__all__} | {cls.__name__: cls for cls in OURS},
    "paddle_lr.optimizers",
)


def register_lr_scheduler(cls: type | None = None, name: str | None = None) -> Any:
    """Let configs name a scheduler of your own. Use it as `@decorator`, as `@decorator(name=...)`, or call it.

    Args:
        cls: A subclass of `paddle.optimizer.lr.LRScheduler`. Its arguments are the keys of its config.
        name: The name in configs. By default, that of the class.

    Raises:
        ValueError: The name is taken.

    Example:
        >>> import paddle, paddle_lr
        >>> @paddle_lr.register_lr_scheduler
        ... class Halving(paddle.optimizer.lr.LRScheduler):
        ...     def get_lr(self):
        ...         return self.base_lr / 2**self.last_epoch
        >>> paddle_lr.build_lr({"name": "Halving", "learning_rate": 1, "iter_step": True}).lr_at(2)
        0.25
    """
    return SCHEDULERS.register(cls, name)


def register_optimizer(cls: type | None = None, name: str | None = None) -> Any:
    """Let configs name an optimizer of your own. Use it as `@decorator`, as `@decorator(name=...)`, or call it.

    Args:
        cls: A subclass of `paddle.optimizer.Optimizer`. Its arguments are the keys of its config.
        name: The name in configs. By default, that of the class.

    Raises:
        ValueError: The name is taken.

    Example:
        >>> import paddle, paddle_lr
        >>> @paddle_lr.register_optimizer(name="MySGD")
        ... class Custom(paddle.optimizer.SGD):
        ...     pass
        >>> isinstance(paddle_lr.build_optimizer({"name": "MySGD"}, 0.1, paddle.nn.Linear(2, 2)), Custom)
        True
    """
    return OPTIMIZERS.register(cls, name)
