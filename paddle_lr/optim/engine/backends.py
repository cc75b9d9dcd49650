"""Finding the kernels for a device: Numba's for the CPU, and CuPy's for a GPU."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import paddle
import xxhash

from ...paddle_internals.ops import current_stream
from ..kernels.arguments import DTYPES, Layout
from ..kernels.formula import Formula


def require_kernel(place: Any, formula: Formula, layout: Layout) -> None:
    """Report a missing extra or compiler before the first batch. Numba brings its own compiler."""
    backend = backend_for(place)
    if place.is_gpu_place() and layout.parameter in DTYPES:
        try:
            with backend.active():
                backend.compile(formula, layout)
        except Exception as error:  # CuPy has many ways to say that it finds no NVRTC.
            raise RuntimeError(
                f"CuPy cannot compile the fused kernel: {error}. Install the CUDA toolkit of your CuPy's version, "
                "with NVRTC, or use fused=False"
            ) from error


def backend_for(place: Any) -> Any:
    if place.is_cpu_place():
        return _kernels("cpu", "numba", "fused")
    if not place.is_gpu_place():
        raise ValueError(f"there are no fused kernels for {place}; use fused=False")
    return _launcher(place.gpu_device_id(), current_stream(place.gpu_device_id()))


@cache
def _launcher(device: int, stream: int) -> Any:
    return _kernels("cuda", "cupy", f"cuda{paddle.version.cuda().partition('.')[0]}").Launcher(device, stream)


@cache
def _kernels(module: str, package: str, extra: str) -> ModuleType:
    if _has_broken_zlib() and package != "numba":
        raise RuntimeError(
            f"Paddle 2.6 breaks zlib, and {package} would crash: put `import zlib` before `import paddle`"
        )
    try:
        if _has_broken_zlib():  # Numba needs it only to shorten the names of its functions.
            import_module("numba.core.targetconfig").TargetConfig.get_mangle_string = _name_without_zlib
        return import_module(f"..kernels.{module}", __package__)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        remedy = f'run `pip install ".[{extra}]"` in a clone of paddle_lr'
        raise ModuleNotFoundError(f"fused=True needs {package}: {remedy}", name=package) from None


def _name_without_zlib(options: Any) -> str:
    return xxhash.xxh3_64_hexdigest(options.summary().encode())


def _has_broken_zlib() -> bool:
    """Paddle 2.6 exports half of a zlib of its own, which the system's library then binds to if it loads later."""
    if sys.platform != "linux" or not paddle.__version__.startswith("2.") or "zlib" in sys.builtin_module_names:
        return False
    return next(name for name in list(sys.modules) if name == "zlib" or name.endswith(".libpaddle")) != "zlib"
