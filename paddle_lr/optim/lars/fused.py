"""The fused step: from Paddle's tensors to a kernel's table, once the kernel has proved itself."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import paddle

from ..kernels.arguments import Layout, Rule
from . import tensor_ops
from .slot import Group, Slot, Update

# Paddle's cast to a 16-bit float may round another way than the kernels do.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


def kernels_for(place: Any) -> ModuleType:
    if not place.is_gpu_place() and not place.is_cpu_place():
        raise ValueError(f"LARS has no fused kernels for {place}; use fused=False")
    module, package, extra = ("cuda", "cupy", "cuda") if place.is_gpu_place() else ("cpu", "numba", "fused")
    if _has_broken_zlib():
        raise RuntimeError(
            f"Paddle 2.6 breaks zlib, and {package} would crash: put `import zlib` before `import paddle`"
        )
    try:
        return import_module(f"..kernels.{module}", __package__)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        remedy = f'run `pip install ".[{extra}]"` in a clone of paddle_lr'
        raise ModuleNotFoundError(f"LARS(fused=True) needs {package}: {remedy}", name=package) from None


@cache
def _has_broken_zlib() -> bool:
    """Paddle 2.6 exports half of a zlib of its own, which the system's library then binds to if it loads later."""
    if sys.platform != "linux" or not paddle.__version__.startswith("2.") or "zlib" in sys.builtin_module_names:
        return False
    return next(name for name in list(sys.modules) if name == "zlib" or name.endswith(".libpaddle")) != "zlib"


class Fused:
    def __init__(self) -> None:
        self._proven: set[tuple[str, Layout]] = set()
        self._launchers: dict[tuple[int, int], Any] = {}

    def prove(self, slot: Slot) -> None:
        """The kernels write through raw pointers, so each first takes a step that tensor ops take too."""
        if slot.kind in self._proven:
            return
        layout, results = slot.kind[1], []
        for step in (self.step, tensor_ops.step):
            sample, gradient = _sample(slot.parameter.place, layout)
            for _ in range(2):
                step(Rule(0.5, 0.01, 0.5), layout, [(sample, gradient, (0.4, 0.9, 0.1, True))])
            states = (sample.parameter, sample.velocity, sample.master)
            results.append([state.astype(layout.real).numpy() for state in states if state is not None])
        if not np.allclose(results[0], results[1], rtol=0, atol=_TOLERANCES[layout.parameter]):
            raise RuntimeError(f"LARS's fused kernel gives wrong results for {slot.kind} here; use fused=False")
        self._proven.add(slot.kind)

    def step(self, rule: Rule, layout: Layout, updates: Sequence[Update]) -> None:
        rows = np.fromiter(chain.from_iterable([slot.row for slot, _, _ in updates]), np.int64)
        settings = np.fromiter(chain.from_iterable([settings for _, _, settings in updates]), np.float64)
        runner = self._runner(updates[0][0].parameter.place)
        runner.step(rule, layout, rows.reshape(len(updates), -1), settings.reshape(len(updates), -1))

    def _runner(self, place: Any) -> Any:
        kernels = kernels_for(place)
        if not place.is_gpu_place():
            return kernels
        device = place.gpu_device_id()
        key = (device, paddle.device.cuda.current_stream(device).cuda_stream)
        if key not in self._launchers:
            self._launchers[key] = kernels.Launcher(*key)
        return self._launchers[key]


def _sample(place: Any, layout: Layout) -> tuple[Slot, paddle.Tensor]:
    ramp = paddle.to_tensor(np.linspace(1, 2, 67, dtype="float32"), place=place)
    gradient = (ramp * ramp).astype(layout.gradient)
    slot = Slot(ramp.astype(layout.parameter), Group(1.0, 0.0, 0.0, adapt=True), is_plain=False)
    slot.follow(gradient, layout.has_master)
    return slot, gradient
