"""Paddle's random generators as plain data. Their states show their fields to pickle alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.base import core

cpu_generator = core.default_cpu_generator


def seed_cpu(seed: int) -> None:
    """`paddle.seed` also visits every GPU, which a loader's worker has no use for."""
    cpu_generator().manual_seed(seed)


def keeper() -> Callable[[], None]:
    """The function that puts the generators back as they are now. Unlike `dump`, this changes nothing in Paddle 2.6."""
    cpu_state, device_states = cpu_generator().get_state(), paddle.get_rng_state()

    def restore() -> None:
        paddle.set_rng_state(device_states)
        cpu_generator().set_state(cpu_state)

    return restore


def _shows_its_engine() -> bool:
    """Paddle 2.6 does not give out the CPU's engine."""
    return len(cpu_generator().get_state().__getstate__()) >= 4


def dump() -> dict[str, Any]:
    """The CPU's generator, and that of the present device if it is another."""
    if not _shows_its_engine():
        # The engine starts over from a seed that can be saved.
        seed_cpu(cpu_generator().random() % 2**63)
    _, seed, offset, *engine = cpu_generator().get_state().__getstate__()
    saved = {"cpu": {"seed": seed, "offset": offset, "engine": bytes(engine[0]).decode() if engine else None}}
    kind, _, index = paddle.get_device().partition(":")
    if index:
        _, seed, offset, *_ = paddle.get_rng_state()[int(index)].__getstate__()
        saved[kind] = {"seed": seed, "offset": offset}
    return saved


def staged(saved: Mapping[str, Any]) -> Callable[[], None]:
    cpu, (kind, _, index) = saved["cpu"], paddle.get_device().partition(":")
    has_engine = cpu["engine"] and _shows_its_engine()
    cpu_state = _like(cpu_generator().get_state(), cpu) if has_engine else None
    device_states = paddle.get_rng_state() if index and kind in saved else []
    if device_states:
        device_states[int(index)] = _like(device_states[int(index)], saved[kind])

    def restore() -> None:
        if cpu_state is None:
            seed_cpu(cpu["seed"])
        else:
            cpu_generator().set_state(cpu_state)
        if device_states:
            paddle.set_rng_state(device_states)

    return restore


def _like(present: Any, saved: Mapping[str, Any]) -> Any:
    device, _, _, *engine = present.__getstate__()
    if saved.get("engine"):
        engine = [list(saved["engine"].encode())]
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((device, saved["seed"], saved["offset"], *engine))
    return state
