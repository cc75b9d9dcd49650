"""The fused step: from Paddle's tensors to a kernel's table, once the kernel has proved itself."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import paddle
import xxhash

from ...paddle_internals.dtypes import dtype_of
from ...paddle_internals.ops import copy_of, current_stream
from ..kernels import arguments as columns
from ..kernels.arguments import Launch, Layout
from ..kernels.formula import Formula
from . import tensor_ops
from .buckets import Bucket, Kind, ParameterState
from .rule import Rule

# Paddle's cast to a 16-bit float may round another way than the kernels do.
_TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_PROVEN: set[tuple[Kind, bool]] = set()


class Clip(NamedTuple):
    """This asks for a clip by the global norm. `norm` is given if it is already known."""

    limit: float
    norm: float | None = None


class Averages(NamedTuple):
    """Each parameter of a step has a tensor here that moves towards it by `share`."""

    tensors: Mapping[paddle.Tensor, paddle.Tensor]
    share: float


def require_kernel(place: Any, formula: Formula, layout: Layout) -> None:
    """Report a missing extra or compiler before the first batch. Numba brings its own compiler."""
    backend = _backend(place)
    if place.is_gpu_place() and layout.parameter in columns.DTYPES:
        try:
            with backend.active():
                backend.compile(formula, layout)
        except Exception as error:  # CuPy has many ways to say that it finds no NVRTC.
            raise RuntimeError(
                f"CuPy cannot compile the fused kernel: {error}. Install the CUDA toolkit of your CuPy's version, "
                "with NVRTC, or use fused=False"
            ) from error


def step(buckets: Sequence[Bucket], clip: Clip | None = None, averages: Averages | None = None) -> None:
    by_kind: dict[Kind, list[Bucket]] = defaultdict(list)
    for bucket in buckets:
        by_kind[bucket.kind].append(bucket)
    launches = [(alike[0].states[0].parameter.place, _launch(alike, clip, averages)) for alike in by_kind.values()]
    factor = _clip_factor(clip, launches) if clip and launches else 1.0
    for place, launch in launches:
        backend = _backend(place)
        with backend.active():
            backend.step(launch, factor, averages.share if averages else 0.0)


def squares(bucket: Bucket) -> np.ndarray:
    """Return a row for each tensor, with the squares of the two norms that its trust ratio needs."""
    backend = _backend(bucket.states[0].parameter.place)
    with backend.active():
        return backend.squares(_launch([bucket], None, None))


def norm_of(gradients: Sequence[paddle.Tensor]) -> float | None:
    """Return the norm of dense, contiguous gradients, or None if the kernels do not take their dtype."""
    kinds = defaultdict(list)
    for gradient in gradients:
        device = gradient.place.gpu_device_id() if gradient.place.is_gpu_place() else None
        kinds[gradient.dtype, device].append(gradient)
    if any(dtype_of(alike[0]) not in columns.DTYPES for alike in kinds.values()):
        return None
    sums = []
    for alike in kinds.values():
        table = _table(alike, [math.prod(gradient.shape) for gradient in alike])
        sums.append(float(_squares(alike[0].place, dtype_of(alike[0]), table, columns.SIZE)))
    return math.sqrt(sum(sums))


def _squares(place: Any, dtype: str, table: np.ndarray, wanted_column: int) -> Any:
    """Sum the squared gradients of the rows whose `wanted_column` is positive. The sum stays on the device."""
    backend = _backend(place)
    table = table[table[:, wanted_column] > 0]
    with backend.active():
        return backend.gradient_squares(dtype, table) if len(table) else 0.0


def _clip_factor(clip: Clip, launches: Sequence[tuple[Any, Launch]]) -> Any:
    norm = clip.norm
    if norm is None:
        sums = [_squares(place, launch.layout.gradient, launch.table, columns.CLIPS) for place, launch in launches]
        if len({str(place) for place, _ in launches}) > 1:
            sums = list(map(float, sums))
    with _backend(launches[0][0]).active():
        return clip.limit / np.maximum(np.sqrt(sum(sums)) if norm is None else norm, clip.limit)


def _table(gradients: Sequence[paddle.Tensor], sizes: Sequence[int]) -> np.ndarray:
    table = np.zeros((len(sizes), columns.COLUMNS), np.int64)
    table[:, columns.SIZE] = sizes
    table[:, columns.GRADIENT] = list(map(paddle.Tensor.data_ptr, gradients))
    return table


def _launch(buckets: Sequence[Bucket], clip: Clip | None, averages: Averages | None) -> Launch:
    states = [state for bucket in buckets for state in bucket.states]
    counts = [len(bucket.states) for bucket in buckets]
    gradients = [gradient for bucket in buckets for gradient in bucket.gradients]
    table = _table(gradients, [state.size for state in states])
    addresses = np.fromiter(chain.from_iterable(map(ParameterState.addresses, states)), np.int64).reshape(
        len(states), -1
    )
    table[:, columns.PARAMETER : columns.PARAMETER + addresses.shape[1]] = addresses
    table[:, columns.ADAPTS] = np.repeat([bucket.adapts for bucket in buckets], counts)
    if clip:
        table[:, columns.CLIPS] = [getattr(state.whole, "need_clip", True) for state in states]
    if averages:
        table[:, columns.AVERAGED] = [averages.tensors[state.whole].data_ptr() for state in states]
    coefficients = np.repeat(np.array([bucket.coefficients for bucket in buckets], np.float64), counts, axis=0)
    kind = buckets[0].kind
    return Launch(kind.formula, kind.layout._replace(has_average=bool(averages)), table, coefficients)


def prove(state: ParameterState, has_average: bool = False) -> None:
    """The kernels write through raw pointers, so each first takes two steps that Paddle's ops take too."""
    if (state.kind, has_average) in _PROVEN:
        return
    formula = state.kind.formula
    layout = state.kind.layout
    coefficients = formula.coefficients(*np.linspace(0.7, 0.3, formula.width).tolist())
    ours = _sample(state.parameter.place, state.rule, layout, coefficients)
    theirs = _sample(state.parameter.place, state.rule, layout, coefficients)
    (first,) = ours.states
    (second,) = theirs.states
    average = copy_of(first.weight())
    expected_average = copy_of(first.weight())
    norm = float(np.linalg.norm(ours.gradients[0].astype(layout.real).numpy()))
    halved = (theirs.gradients[0].astype(layout.real) / 2).astype(layout.gradient)
    for _ in range(2):
        step([ours], Clip(norm / 2), Averages({first.parameter: average}, 0.25) if has_average else None)
        tensor_ops.step([theirs._replace(gradients=[halved])])
        expected_average += (second.weight() - expected_average) / 4
    pairs = [(first.parameter, second.parameter), (first.weight(), second.weight()), *zip(first.slots, second.slots)]
    if has_average:
        pairs.append((average, expected_average))
    for pair in pairs:
        found, expected = (tensor.astype(layout.real).numpy() for tensor in pair)
        if not np.allclose(found, expected, rtol=_TOLERANCES[layout.parameter], atol=_TOLERANCES[layout.parameter]):
            raise RuntimeError(f"a fused kernel gives wrong results for {layout} on this machine; use fused=False")
    _PROVEN.add((state.kind, has_average))


def _sample(place: Any, rule: Rule, layout: Layout, coefficients: Any) -> Bucket:
    ramp = paddle.to_tensor(np.linspace(1, 2, 67, dtype="float32"), place=place)
    state = ParameterState(ramp.astype(layout.parameter), rule)
    gradient = (ramp * ramp).astype(layout.gradient)
    state.follow(gradient, layout.has_master)
    return Bucket(coefficients, [state], [gradient])


def _backend(place: Any) -> Any:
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
