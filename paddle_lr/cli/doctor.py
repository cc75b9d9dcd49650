"""`paddle-lr doctor`."""

from __future__ import annotations

import platform
import warnings
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from importlib import metadata

import paddle

from .. import __version__
from ..config.errors import printable
from ..distributed import ranks
from ..doctor.checks import Check, NotChecked, WrongResult, all_checks
from .output import RED, YELLOW, counted, styled

_PACKAGES = ("numpy", "numba", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_OK = "ok"
_FAILED = "FAILED"
_SKIPPED = "skipped"
_STYLES = {_OK: "32", _FAILED: RED, _SKIPPED: YELLOW}
_LONGEST_REMARK = 400


def run(_: Namespace) -> int:
    is_first_rank = paddle.distributed.get_rank() == 0
    if is_first_rank:
        print(_versions(), _device(), "", sep="\n", flush=True)
    counts: Counter[str] = Counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The checks overflow on purpose.
        checks = all_checks()
        if paddle.distributed.get_world_size() > 1:
            paddle.distributed.init_parallel_env()
        for check in checks:
            verdict, remark = _outcome(check)
            counts[verdict] += 1
            if is_first_rank:
                print(_line(verdict, check.title, remark), flush=True)
    if is_first_rank:
        print(f"\n{counted(counts[_OK], 'check')} passed, {counts[_FAILED]} failed, and {counts[_SKIPPED]} skipped.")
    ranks.from_every_rank(None)  # The launcher ends all ranks as soon as one fails.
    return 1 if counts[_FAILED] else 0


def _outcome(check: Check) -> tuple[str, str]:
    try:
        return _OK, check.run()
    except NotChecked as reason:
        return _SKIPPED, str(reason)
    except WrongResult as error:
        return _FAILED, str(error)
    except Exception as error:
        remark = f"{type(error).__name__}: {error}"
        if not ranks.are_connected():
            return _FAILED, remark
        # The other ranks may be waiting in a collective. The launcher ends them, and shows this rank's output.
        print(_line(_FAILED, f"{check.title}, on rank {paddle.distributed.get_rank()}", remark), flush=True)
        raise SystemExit(1) from None


def _line(verdict: str, title: str, remark: str) -> str:
    """A failure says all that a report needs."""
    text = ": ".join(filter(None, (title, " ".join(remark.split())[:_LONGEST_REMARK])))
    context = f" [{_versions()}; {_device()}]" if verdict == _FAILED else ""
    return f"{styled(f'{verdict:<8}', _STYLES[verdict])}{printable(text + context)}"


def _versions() -> str:
    versions = {"paddle_lr": __version__, "Paddle": paddle.__version__, "Python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _device() -> str:
    device = paddle.get_device()
    if device.startswith("gpu"):
        device += f" ({paddle.device.cuda.get_device_name()}, CUDA {paddle.version.cuda()})"
    return (
        f"{platform.system()} {platform.machine()}, {counted(paddle.distributed.get_world_size(), 'rank')} on {device}"
    )
