"""What a user should know about logged runs, in words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ..config.errors import printable, shown
from ..config.placed import SECTION
from ..integrations.monitoring import is_higher_better
from ..run.log_format import EVAL, GRAD_NORM, RATE, RATIO
from .output import counted
from .runs import LoggedRun, finite

# An update of this size is about ten times the rounding of a float32 weight.
_STILL_RATIO = 1e-6
_SPIKE = 10
_CHECKED_RATES = 1000
_MOST_STEPS_NAMED = 5
_MOST_GROUPS_NAMED = 8


def remarks_on(run: LoggedRun) -> Iterator[str]:
    yield _progress(run)
    for remarks in (_best, _skips, _spike, _still_groups, _departures):
        yield from remarks(run)
    if run.metrics.unreadable_lines:
        yield f"{counted(run.metrics.unreadable_lines, 'line')} of the log could not be read."


def _progress(run: LoggedRun) -> str:
    if run.plan is None:
        return (
            f"At step {run.last_step:,}. The plan is not drawn: config.yaml is missing, cannot be built here, or "
            "counts the epochs of a stream."
        )
    # In a run of epochs, a skipped update uses up its data.
    skipped = 0 if "max_steps" in run.keys else sum(map(len, run.metrics.skips.values()))
    return f"At step {run.last_step:,} of {max(run.last_step, run.plan.updates - skipped):,}."


def _best(run: LoggedRun) -> Iterator[str]:
    observed = run.metrics.under(EVAL)
    name = next(iter(observed), None)  # The first one drives `best`.
    if name is None:
        return
    steps, values = finite(observed[name])
    if not len(values):
        yield f"No {shown(name)} was finite."
        return
    mode = run.facts.get("best")
    is_higher = mode == "max" if mode else is_higher_better(name)
    extremes = {"lowest": values.argmin(), "highest": values.argmax()}
    if is_higher is not None:
        extremes = {"best": extremes["highest" if is_higher else "lowest"]}
    for word, index in extremes.items():
        yield f"The {word} {printable(name)} is {values[index]:.6g}, at step {steps[index]:,.0f}."


def _skips(run: LoggedRun) -> Iterator[str]:
    for reason, steps in run.metrics.skips.items():
        distinct = list(dict.fromkeys(steps))
        named = ", ".join(map(str, distinct[:_MOST_STEPS_NAMED]))
        more = ", ..." if len(distinct) > _MOST_STEPS_NAMED else ""
        yield f"Skipped {counted(len(steps), 'update')} ({printable(reason)}), after step {named}{more}."


def _spike(run: LoggedRun) -> Iterator[str]:
    if GRAD_NORM not in run.metrics.series:
        return
    steps, norms = finite(run.metrics.series[GRAD_NORM])
    if len(norms) < 2:
        return
    # The first norms are often the highest, so only a rise counts.
    before = norms.cumsum()[:-1] / np.arange(1, len(norms))
    index = (norms[1:] - _SPIKE * before).argmax()
    if norms[index + 1] > _SPIKE * before[index]:
        yield (
            f"The gradient norm jumps to {norms[index + 1]:.3g} at step {steps[index + 1]:,.0f}, "
            f"from a mean of {before[index]:.3g}."
        )


def _still_groups(run: LoggedRun) -> Iterator[str]:
    ratios = run.metrics.under(RATIO)
    rates = run.metrics.under(RATE)
    still = []
    for group, (steps, values) in ratios.items():
        # At the end of a decay, or during a delay, it is meant that an update moves nothing.
        rate_steps, rate_values = rates.get(group, (steps, np.ones(len(steps))))
        is_telling = np.interp(steps, rate_steps, rate_values) >= 0.1 * np.nan_to_num(rate_values).max()
        telling = values[is_telling & np.isfinite(values)]
        if len(telling) and telling.max() < _STILL_RATIO:
            still.append((group, telling.max()))
    for group, ratio in still[:_MOST_GROUPS_NAMED]:
        yield (
            f"The weights of the group {shown(group)} do not move: an update changes them by at most {ratio:.1g} of "
            "their size. Check its learning rate, and that the loss depends on them."
        )
    if len(still) > _MOST_GROUPS_NAMED:
        yield f"Nor do those of {counted(len(still) - _MOST_GROUPS_NAMED, 'other group')}."


def _departures(run: LoggedRun) -> Iterator[str]:
    for group, (steps, rates) in list(run.metrics.under(RATE).items())[:_MOST_GROUPS_NAMED]:
        stride = -(-len(steps) // _CHECKED_RATES)
        planned = run.planned(group, steps[::stride])
        if planned:
            differing = planned.steps[~np.isclose(rates[::stride], planned.values, rtol=1e-6, atol=0)]
            if len(differing):
                yield (
                    f"From about step {differing[0]:,.0f} to {differing[-1]:,.0f}, the group {shown(group)} had other "
                    "rates than config.yaml gives. The config or the batch size has changed during the run."
                )


def differences(runs: Sequence[LoggedRun]) -> Iterator[str]:
    """Yield a line for each key in which the runs differ, with the runs that have each value."""
    known = [run for run in runs if run.facts]
    for key in dict.fromkeys(key for run in known for key in run.keys):
        labels: dict[str, list[str]] = {}
        for run in known:
            labels.setdefault(run.keys.get(key, "not written"), []).append(run.label)
        if len(labels) > 1:
            values = "; ".join(f"{value} ({', '.join(names)})" for value, names in labels.items())
            yield printable(f"{key.removeprefix(f'{SECTION}.')}: {values}")
