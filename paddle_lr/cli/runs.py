"""From the command's arguments to the folders of runs."""

from __future__ import annotations

import os
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..builders.section import checked_plan, schedule_of
from ..config.errors import ConfigError, printable
from ..config.loading import read_config
from ..config.timeline import Timeline
from ..run import log_format
from ..run.log_reading import Metrics, Series, read_metrics
from ..run.section_record import flat_keys
from ..schedules.adapters import has_plateau
from .configs import Preview
from .output import UsageError, reported

_OPTIONS_FOR_CONFIGS = (
    "iters_per_epoch",
    "samples",
    "global_batch_size",
    "epochs",
    "max_steps",
    "overrides",
    "optimizer",
)
_PLAN_POINTS = 2000


@dataclass(frozen=True)
class LoggedRun:
    """`facts` are those of the config's first line, and `keys` the config as flat text.

    `plan` is missing if the config is, or cannot be built here, as with a class that a script registers.
    """

    label: str
    metrics: Metrics
    facts: Mapping[str, Any]
    keys: Mapping[str, str]
    plan: Preview | None

    @property
    def last_step(self) -> int:
        return int(max((series.steps[-1] for series in self.metrics.series.values()), default=0))

    def planned(self, group: str, steps: np.ndarray | None = None) -> Series | None:
        """Return the rates that the config gives these updates, or a sample of all. Some only a run can know."""
        plan = self.plan
        if plan is None or group not in plan.curves or has_plateau(plan.scheduler):
            return None
        if group in plan.section.groups and plan.section.groups[group].inherits_rate:
            return None
        curve = plan.curves[group]
        if steps is None:
            steps = np.array(plan.sampled(curve, _PLAN_POINTS)[0]) + 1
        return Series(steps, np.array([curve.at(plan.first + max(0, int(step) - 1)) for step in steps]))


def are_runs(paths: Iterable[str]) -> bool:
    return any(map(os.path.isdir, paths))


def logged_runs(args: Namespace) -> list[LoggedRun]:
    if any(getattr(args, option) for option in _OPTIONS_FOR_CONFIGS):
        raise UsageError("a run's folder says what was run, so the options for configs have no effect; leave them out")
    folders = list(dict.fromkeys(map(Path, args.files)))
    for folder in folders:
        if not folder.is_dir():
            problem = "is no folder; give either configs or runs" if folder.exists() else "does not exist"
            raise UsageError(f"{folder} {problem}")
        if not (folder / log_format.METRICS).is_file():
            raise UsageError(
                f"{folder} is a folder without {log_format.METRICS}; name a config in it, or the output_dir of a Run "
                "that has made an update"
            )
    names = Counter(folder.resolve().name for folder in folders)
    labels = [folder.resolve().name if names[folder.resolve().name] == 1 else str(folder) for folder in folders]
    return list(map(_logged_run, folders, map(printable, labels)))


def _logged_run(folder: Path, label: str) -> LoggedRun:
    path = folder / log_format.CONFIG
    with reported(str(path)):
        facts = log_format.header_of(path) if path.is_file() else None
        if facts and facts.get("format") != log_format.VERSION:
            raise ConfigError("is from a newer release; upgrade paddle_lr")
        config = read_config(path) if facts else {}
    with reported(str(folder / log_format.METRICS)):
        metrics = read_metrics(folder / log_format.METRICS)
    facts = facts or {}
    keys = flat_keys({**config, "global batch size": facts.get("global_batch_size")})
    return LoggedRun(label, metrics, facts, keys, _plan_of(config, facts) if config else None)


def _plan_of(config: Mapping[str, Any], facts: Mapping[str, Any]) -> Preview | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The run has given them.
            plan = checked_plan(config, Timeline.given(facts.get("num_iters")))
            preview = Preview.of("", plan, schedule_of(plan, facts.get("global_batch_size")))
    except ConfigError:
        return None
    return preview if preview.updates else None


def by_name(runs: Iterable[LoggedRun], prefix: str) -> dict[str, list[tuple[LoggedRun, Series]]]:
    """Map each metric or group under a prefix of the log to the runs that have it."""
    found: dict[str, list[tuple[LoggedRun, Series]]] = {}
    for run in runs:
        for name, series in run.metrics.under(prefix).items():
            found.setdefault(name, []).append((run, series))
    return found


def finite(series: Series) -> Series:
    is_finite = np.isfinite(series.values)
    return Series(series.steps[is_finite], series.values[is_finite])


def thinned(series: Series, points: int, *, keeps_peaks: bool = False) -> Series:
    """Return at most `points` finite values: the mean of each stretch, or with `keeps_peaks` its highest."""
    steps, values = finite(series)
    if len(steps) <= points:
        return Series(steps, values)
    starts = np.arange(points) * len(steps) // points
    counts = np.diff(starts, append=len(steps))
    merged = np.maximum.reduceat(values, starts) if keeps_peaks else np.add.reduceat(values, starts) / counts
    return Series(steps[starts + counts - 1], merged)


def usual_top(values: np.ndarray) -> float:
    """Return the highest value to draw. A spike or a divergence would flatten all the rest."""
    lowest, usual, highest = np.percentile(values, [0, 80, 100])
    return min(highest, lowest + 6 * (usual - lowest)) if usual > lowest else highest
