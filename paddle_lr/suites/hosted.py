"""Our section inside a suite's file. It takes the length of the suite's run."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..config import values
from ..config.errors import ConfigError, Place
from ..config.placed import SECTION
from ..config.timeline import Timeline
from ..config.top_level import with_written_length
from . import paddleclas, paddleseg, trainer_arguments
from .overlay import is_overlay
from .source import Source, with_length


class _Host(NamedTuple):
    """A file is the suite's if it has the key `length`, and one of `optimizer_keys` or `marks`."""

    suite: str
    length: str
    optimizer_keys: tuple[str, ...]
    marks: tuple[str, ...]


_HOSTS = (
    _Host("PaddleClas", "Global.epochs", ("Optimizer",), ("Arch",)),
    _Host("PaddleOCR", "Global.epoch_num", ("Optimizer",), ("Architecture",)),
    _Host("PaddleDetection", "epoch", ("LearningRate", "OptimizerBuilder"), ("architecture",)),
    _Host("PaddleSeg", "iters", ("optimizer", "lr_scheduler"), ("train_dataset",)),
    _Host("Trainer", "num_train_epochs", (), ("output_dir", "model_name_or_path", "per_device_train_batch_size")),
)


def _host_of(config: Mapping[str, Any]) -> _Host | None:
    for host in _HOSTS:
        if values.setting(config, host.length) and any(key in config for key in (*host.optimizer_keys, *host.marks)):
            return host
    return None


def replaced_keys(config: Mapping[str, Any]) -> list[str]:
    host = _host_of(config) if SECTION in config and not is_overlay(config[SECTION]) else None
    return [key for key in host.optimizer_keys if key in config] if host else []


def warn_of_replaced_keys(config: Mapping[str, Any], root: Place) -> None:
    """For a file that is only looked at, as its suite's script may yet be started without us."""
    host = _host_of(config)
    if host and (replaced := replaced_keys(config)):
        problem = f"replaces {host.suite}'s {' and '.join(replaced)}, but only under `paddle-lr run` or our builders"
        root.at(SECTION).warn(problem, "replaced")


def hosted_run(config: Mapping[str, Any], root: Place, given: Timeline) -> Timeline:
    """Return the run. The caller's length comes first, then the suite's, then one written beside the section."""
    warn_of_other_length(config, root, given)
    host = _host_of(config)
    if host:
        # The section is whole without the suite's keys, so a fault there is the suite's to find.
        with suppress(ConfigError):
            return _suites_run(host, Source.of_file(config, root, host.suite), given)
    return with_written_length(given, config, root)


def warn_of_other_length(config: Mapping[str, Any], root: Place, given: Timeline) -> None:
    """Warn of an `epochs` or `max_steps` beside the section that is not the length of the suite's run."""
    host = _host_of(config)
    if host is None or given.has_length:
        return
    written = with_written_length(given, config, root)
    with suppress(ConfigError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The run's own warnings come when it is read.
        theirs = _suites_run(host, Source.of_file(config, root, host.suite), given)
        if (written.epochs, written.max_steps) in ((None, None), (theirs.epochs, theirs.max_steps)):
            return
    problem = f"differs from {host.length}, which {host.suite}'s script follows, and so has no effect; remove it"
    if written.has_length:
        root.at("epochs" if written.epochs else "max_steps").warn(problem, "suite-differs")


def _suites_run(host: _Host, config: Source, given: Timeline) -> Timeline:
    if host.suite == "PaddleClas":
        return paddleclas.run_of(config.child("Global"), given)
    if host.suite == "PaddleSeg":
        return paddleseg.run_of(config, given)
    if host.suite == "Trainer":
        return trainer_arguments.run_of(config, given)
    if host.suite == "PaddleOCR":
        return with_length(config.child("Global"), "epoch_num", given)
    return with_length(config, "epoch", given)
