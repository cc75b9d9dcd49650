"""Paddle's random generators as plain data. Their states show their fields to pickle alone."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

cpu_generator = core.default_cpu_generator


def seed_cpu(seed: int) -> None:
    """`paddle.seed` also visits every GPU, which a loader's worker has no use for."""
    cpu_generator().manual_seed(seed)


def drawing_on_cpu() -> AbstractContextManager[None]:
    """Return a context in which new tensors are on the CPU, and so take their random numbers from its generator.

    The current device is that of the whole process, so a thread beside the main one leaves it alone.
    """
    if paddle.get_device() == "cpu" or threading.current_thread() is not threading.main_thread():
        return nullcontext()
    return paddle.base.framework._dygraph_place_guard(paddle.CPUPlace())


def snapshot() -> Callable[[], None]:
    """Return a function that puts the generators back as they are now. Unlike `settle`, this changes nothing."""
    restore_plain = _snapshot_current()
    restore_named = {}
    for name in names():
        with named(name):
            restore_named[name] = _snapshot_current()

    def restore() -> None:
        for name, restore_one in restore_named.items():
            with named(name):
                restore_one()
        restore_plain()

    return restore


def _snapshot_current() -> Callable[[], None]:
    cpu_state = cpu_generator().get_state()
    device_states = paddle.get_rng_state()

    def restore() -> None:
        paddle.set_rng_state(device_states)
        cpu_generator().set_state(cpu_state)

    return restore


def names() -> list[str]:
    """Return the names of fleet's own generators, which tensor-parallel layers use for dropout."""
    return list(get_rng_state_tracker().states_)


def named(name: str) -> AbstractContextManager[None]:
    """Return a context in which the named generator takes the place of the device's."""
    return get_rng_state_tracker().rng_state(name)


def _fields(state: Any) -> tuple[Any, ...]:
    """Return the fields of a generator's state. The builds for Windows show none.

    From Python 3.11 on, every object has a `__getstate__` that may fail.
    """
    try:
        return tuple(state.__getstate__())
    except (AttributeError, TypeError):
        return ()


def shows_its_engine() -> bool:
    """Paddle 2.6 does not give out the CPU's engine."""
    return len(_fields(cpu_generator().get_state())) >= 4


def settle() -> None:
    """Where the engine cannot be saved, start it over from a seed, which can."""
    if not shows_its_engine():
        seed_cpu(cpu_generator().random() % 2**63)


def dump() -> dict[str, Any]:
    """Return the CPU's generator, and that of the current device if it is another. Call `settle` first."""
    saved = {"cpu": {"seed": cpu_generator().initial_seed(), "offset": 0, "engine": None}}
    if shows_its_engine():
        _, seed, offset, engine, *_ = _fields(cpu_generator().get_state())
        saved["cpu"] = {"seed": seed, "offset": offset, "engine": bytes(engine).decode()}
    kind, _, index = paddle.get_device().partition(":")
    fields = _fields(paddle.get_rng_state()[int(index)]) if index else ()
    if fields:
        saved[kind] = {"seed": fields[1], "offset": fields[2]}
    return saved


def staged(saved: Mapping[str, Any]) -> Callable[[], None]:
    """Build the states that `dump` saved, and return a function that applies them."""
    cpu = saved["cpu"]
    kind, _, index = paddle.get_device().partition(":")
    has_engine = cpu["engine"] and shows_its_engine()
    cpu_state = _state_like(cpu_generator().get_state(), cpu) if has_engine else None
    device_states = paddle.get_rng_state() if index and kind in saved else []
    if device_states and not _fields(device_states[0]):
        device_states = []
    if device_states:
        device_states[int(index)] = _state_like(device_states[int(index)], saved[kind])

    def restore() -> None:
        if cpu_state is None:
            seed_cpu(cpu["seed"])
        else:
            cpu_generator().set_state(cpu_state)
        if device_states:
            paddle.set_rng_state(device_states)

    return restore


def _state_like(current: Any, saved: Mapping[str, Any]) -> Any:
    device, _, _, *engine = _fields(current)
    if saved.get("engine"):
        engine = [list(saved["engine"].encode())]
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__((device, saved["seed"], saved["offset"], *engine))
    return state
