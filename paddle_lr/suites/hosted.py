"""Our section inside a suite's file. It replaces the suite's optimizer keys, and takes the length of its run."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..config import values
from ..config.errors import ConfigError, Place
from ..config.placed import SECTION
from ..config.timeline import Timeline
from ..config.top_level import with_written_length
from . import paddleclas, paddleseg, trainer_arguments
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
    host = _host_of(config) if SECTION in config else None
    return [key for key in host.optimizer_keys if key in config] if host else []


def warn_of_replaced_keys(config: Mapping[str, Any], root: Place) -> None:
    """For a file that is only looked at, as its suite's script may yet be started without us."""
    host = _host_of(config)
    if host and (replaced := replaced_keys(config)):
        problem = f"replaces {host.suite}'s {' and '.join(replaced)}, but only under `paddle-lr run` or our builders"
        root.at(SECTION).warn(problem, "replaced")


def hosted_run(config: Mapping[str, Any], root: Place, given: Timeline) -> Timeline:
    """Return the run. The caller's length comes first, then one written beside the section, then the suite's."""
    timeline = with_written_length(given, config, root)
    host = _host_of(config)
    if host is None:
        return timeline
    # The section is whole without the suite's keys, so a fault there is the suite's to find.
    with suppress(ConfigError):
        suite_timeline = _suites_run(host, Source(config, root, host.suite), given)
        if not timeline.has_length:
            return suite_timeline
        if (timeline.epochs, timeline.max_steps) != (suite_timeline.epochs, suite_timeline.max_steps):
            problem = f"differs from {host.length}, which {host.suite}'s script follows; remove it"
            root.at("epochs" if timeline.epochs else "max_steps").warn(problem, "suite-differs")
    return timeline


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
