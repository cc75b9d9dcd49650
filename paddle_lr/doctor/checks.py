"""What the self-test checks. Each check returns a remark, or raises."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from ..distributed import arrays, ranks
from ..optim.engine.backends import backend_for
from ..paddle_internals.generators import drawing_on_cpu
from .timing import fused_beside_paddles
from .training import UPDATES, Case, in_plain_loop, in_run

_FUSED = ("SGD", "Momentum", "Adam", "AdamW", "Lamb", "LARS", "Lion", "Muon", "ScheduleFreeAdamW")
_OTHERS = ("Adagrad", "Adadelta", "Adamax", "RMSProp")
# Neither the decay nor the gradient may drown the other.
_KEYS: dict[str, dict[str, Any]] = {
    **{name: {"weight_decay": 0.01} for name in ("Adam", "Adagrad", "Adamax", "RMSProp")},
    **{name: {"learning_rate": 1.0, "weight_decay": 0.01} for name in ("SGD", "Momentum", "Adadelta")},
    "LARS": {"learning_rate": 1.0, "eta": 0.05, "weight_decay": 0.01},
    "Lamb": {"learning_rate": 0.1},
    "ScheduleFreeAdamW": {"learning_rate": 0.02, "ema": None},
}
# Rounding may turn the sign of a number near 0, and Lion or Adam make a full step of that.
_MOST_OUTLIERS = 8
# Of the distance that the weights move. Muon's matrix products may be rounded to 10 bits on a GPU.
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2, "Muon": 5e-2}


class NotChecked(Exception):
    """This machine lacks what the check needs."""


class WrongResult(Exception):
    """All ranks raise this together."""


class Check(NamedTuple):
    title: str
    run: Callable[[], str]


def all_checks() -> list[Check]:
    """Call this before the ranks connect, as each computes the references by itself."""
    checks = [_against_cpu(name, _case(name)) for name in (*_FUSED, *_OTHERS)]
    checks += _of_adamw("AdamW")
    try:
        backend_for(paddle.zeros([1]).place)
    except (ModuleNotFoundError, ValueError) as error:
        return [*checks, Check("fused: true", partial(_leave_out, str(error)))]
    except Exception as error:
        return [*checks, Check("fused: true", partial(_fail, error))]
    checks += [_against_cpu(f"{name}, fused", _case(name, fused=True)) for name in _FUSED]
    checks += _of_adamw("AdamW, fused", fused=True)
    return [*checks, Check("the speed of fused AdamW", fused_beside_paddles)]


def _case(name: str, **keys: bool) -> Case:
    return Case({"name": name, **_KEYS.get(name, {}), **keys})


def _of_adamw(title: str, **keys: bool) -> Iterator[Check]:
    section = _case("AdamW", **keys).keys
    yield _against_cpu(f"{title}, a GradScaler and an overflow", Case(section, overflows=True))
    yield _against_cpu(f"{title}, float16 weights", Case(section, "float16", overflows=True))
    yield _against_cpu(f"{title}, bfloat16 weights", Case(section, "bfloat16"))
    yield Check(f"{title}, a save and an exact resume", partial(_resume, Case(section, dropout=0.5)))


def _leave_out(reason: str) -> str:
    raise NotChecked(reason)


def _fail(error: Exception) -> str:
    raise error


def _against_cpu(title: str, case: Case) -> Check:
    try:
        with drawing_on_cpu():
            expected = in_plain_loop(case)
    except Exception as error:
        return Check(f"{title}, on the CPU", partial(_fail, error))
    return Check(title, partial(_compare, case, expected))


def _require_paddles_ops(case: Case) -> None:
    """What a device lacks is no fault of this package."""
    weight = paddle.create_parameter([2, 2], "float32")
    try:
        if case.dtype != "float32" and not weight.place.is_cpu_place():  # A CPU adds gradients without this op.
            weight.astype(case.dtype) + weight.astype(case.dtype)
        if case.keys["name"] in _OTHERS:
            weight.grad = paddle.ones([2, 2])
            getattr(paddle.optimizer, case.keys["name"])(0.1, parameters=[weight]).step()
    except (NotImplementedError, RuntimeError, ValueError) as error:
        raise NotChecked(f"Paddle itself cannot do this on the device: {str(error).strip().splitlines()[0]}") from None


def _compare(case: Case, expected: np.ndarray) -> str:
    _require_paddles_ops(case)
    found, *of_other_ranks = arrays.gathered(in_run(case))
    gaps = np.sort(np.abs(found - expected))
    difference = np.linalg.norm(gaps[:-_MOST_OUTLIERS]) / np.linalg.norm(expected)
    if not np.isfinite(gaps).all():
        raise WrongResult("the weights have NaN or infinity")
    if difference > _TOLERANCES.get(case.keys["name"], _TOLERANCES[case.dtype]):
        raise WrongResult(f"the weights differ from the CPU's by {difference:.2g} of the distance that they move")
    for rank, other in enumerate(of_other_ranks, 1):
        if not np.array_equal(other, found):
            raise WrongResult(f"rank {rank} has other weights than rank 0")
    return "Paddle turns the scaler off on a CPU" if case.overflows and paddle.get_device() == "cpu" else ""


def _resume(case: Case) -> str:
    with ExitStack() as stack:
        own = tempfile.mkdtemp(prefix="paddle-lr-")
        stack.callback(shutil.rmtree, own, ignore_errors=True)
        folder = ranks.from_every_rank(own)[0]
        if not all(ranks.from_every_rank(Path(folder).is_dir())):
            raise NotChecked("the machines do not share a temporary folder; set TMPDIR to one that they do")
        in_run(case, folder, stop=UPDATES // 2)
        is_exact = np.array_equal(in_run(case, folder, seed=1), in_run(case))
        if not all(ranks.from_every_rank(is_exact)):
            raise WrongResult("the resumed run ends with other weights than an unbroken one")
    return ""
