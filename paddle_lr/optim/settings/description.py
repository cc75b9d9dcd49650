"""`describe` and `group_lrs`: what the next update will apply."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from prettytable import PrettyTable

from ...config.errors import printable
from ...config.settings import DEFAULT
from ...paddle_internals import fleet
from ...paddle_internals.optimizers import coefficient_of, copy_rate, innermost, rate_attribute_of, scheduler_of
from ...schedules.section_scheduler import SectionScheduler, StagedScheduler, readings_of, thaws_of
from ..members.base import Member
from ..members.row_view import section_regularizer
from ..traits import traits_of
from .arguments import L1Strength
from .table import Row, updater_of

_MOST_LINES = 21
_LONGEST_NAME = 40


@dataclass(frozen=True)
class ParameterSettings:
    """What the next update applies to one parameter. The numbers are 0 if it does not train.

    `arguments` has those of the optimizer that the group sets, or that follow a schedule.
    """

    group: str
    optimizer: str
    learning_rate: float
    weight_decay: float
    arguments: Mapping[str, float]


class _Entry(NamedTuple):
    """What is printed about one parameter.

    `factor` tells rows apart that have one rate for now, as all do at the start of a warm-up. `rate_group` is the
    group whose curve the parameter follows, if it ever trains.
    """

    name: str
    settings: ParameterSettings
    factor: float
    remark: str
    elements: int
    rate_group: str = ""


class Description(Mapping[str, ParameterSettings]):
    """Maps the names of the parameters to their settings, and prints as a table."""

    def __init__(self, entries: Iterable[_Entry]) -> None:
        self._entries = {entry.name: entry for entry in entries}

    def __getitem__(self, name: str) -> ParameterSettings:
        return self._entries[name].settings

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return self.with_peaks({})

    def with_peaks(self, peaks: Mapping[str, float]) -> str:
        """Return the table, with a column for the highest rate of each line. `peaks` has those of the groups."""
        entries = list(self._entries.values())
        clusters = _clustered(
            entries, lambda entry: (*_kind(entry), entry.factor, entry.settings.learning_rate, entry.rate_group)
        )
        if len(clusters) > _MOST_LINES:
            clusters = _clustered(entries, _kind)
        if len(clusters) > _MOST_LINES:
            lines = [_line(cluster, peaks) for cluster in clusters[: _MOST_LINES - 1]]
            left_out = clusters[_MOST_LINES - 1 :]
            left_out_entries = [entry for cluster in left_out for entry in cluster]
            lines.append({"group": f"({len(left_out):,} more lines)", **_counts(left_out_entries)})
        else:
            lines = [_line(cluster, peaks) for cluster in clusters]
        lines.append({"group": "total", **_counts(entries)})
        return _printed(lines)


def describe(optimizer: Any) -> Description:
    """Say what the next update applies to each parameter.

    Args:
        optimizer: The result of `from_config` or `build_optimizer`, or a wrapper around it.

    Returns:
        A mapping from each parameter's name to its `group`, `optimizer`, `learning_rate`, `weight_decay` and
        `arguments`. The numbers include layer decay, `ParamAttr` and exemptions. Printed, it is a short table.

    Example:
        >>> import paddle, paddle_lr
        >>> groups = {"bias": {"params": "bias", "learning_rate": 0.5, "weight_decay": 0}}
        >>> config = {"OPTIMIZER": {"name": "AdamW", "learning_rate": 0.1, "groups": groups}}
        >>> optimizer, _ = paddle_lr.from_config(config, paddle.nn.Linear(4, 2))
        >>> paddle_lr.describe(optimizer)["bias"].learning_rate
        0.5
        >>> print(paddle_lr.describe(optimizer))
        group    optimizer  learning rate  weight decay  tensors  elements  first parameter
        default  AdamW      0.1            0.01                1         8  weight
        bias     AdamW      0.5            0                   1         2  bias
        total                                                  2        10
    """
    inner = innermost(optimizer)
    updater = updater_of(inner)
    if updater is None or not updater.table.is_from_section:
        raise TypeError(
            f"describe needs an optimizer from from_config or build_optimizer, and this {type(inner).__name__} is not"
        )
    if updater.whole_model_optimizer is not None:
        copy_rate(inner, updater.whole_model_optimizer)
        return describe(updater.whole_model_optimizer)
    members = updater.members
    return Description(_entry(row, members[row.settings.owner]) for row in updater.table.rows)


def group_lrs(optimizer: Any) -> dict[str, float]:
    """The current learning rate of each group, `default` first. It is before layer decay and `ParamAttr` multipliers.

    Args:
        optimizer: An optimizer, or a wrapper around it.

    Example:
        >>> import paddle, paddle_lr
        >>> groups = {"bias": {"params": "bias", "learning_rate": 0.5}}
        >>> config = {"OPTIMIZER": {"name": "SGD", "learning_rate": 0.1, "groups": groups}}
        >>> optimizer, _ = paddle_lr.from_config(config, paddle.nn.Linear(2, 2))
        >>> paddle_lr.group_lrs(optimizer)
        {'default': 0.1, 'bias': 0.5}
    """
    inner = innermost(optimizer)
    scheduler = scheduler_of(inner)
    if isinstance(scheduler, SectionScheduler):
        rates = readings_of(scheduler, scheduler.timing).rates
        waiting = scheduler.waiting if isinstance(scheduler, StagedScheduler) else ()
        return {group: 0.0 if group in waiting else rate for group, rate in rates.items()} | _inherited(inner, rates)
    return {DEFAULT: float(inner.get_lr())}


def _inherited(optimizer: Any, rates: Mapping[str, float]) -> dict[str, float]:
    """Return the highest rate in each group whose parameters inherit from other groups."""
    updater = updater_of(optimizer)
    if updater is None:
        return {}
    table = (updater.whole_model_optimizer or optimizer).updater.table
    highest: dict[str, float] = {}
    for settings in table.inheriting:
        rate = 0.0 if settings.is_frozen_now else rates[settings.rate_group]
        highest[settings.group] = max(rate, highest.get(settings.group, 0.0))
    return highest


def _entry(row: Row, member: Member) -> _Entry:
    name, parameter, settings = row
    elements = math.prod(parameter.shape)
    if fleet.is_tensor_parallel(parameter):
        elements *= fleet.axis("model").size
    if settings.is_frozen or parameter.stop_gradient:
        still = ParameterSettings(settings.group, settings.optimizer, 0.0, 0.0, {})
        return _Entry(name, still, 1.0, "frozen" if settings.is_frozen else "stop_gradient", elements)
    applied = member.applied_to(row)
    multiplier = rate_attribute_of(parameter)
    factor = settings.layer_factor
    if isinstance(multiplier, (int, float)):
        factor *= multiplier
    if settings.thaw and settings.thaw.is_pending:
        step = thaws_of(scheduler_of(member.optimizer))[settings.thaw.group]
        still = ParameterSettings(settings.group, applied.rule_name, 0.0, 0.0, {})
        return _Entry(name, still, factor, f"frozen until step {step:,}", elements, settings.rate_group)
    remarks = [f"{key} {_number(value)}" for key, value in applied.arguments.items()]
    remarks += ["L1"] if isinstance(applied.decay, L1Strength) else _decay_remarks(member.optimizer, row)
    described = ParameterSettings(
        settings.group, applied.rule_name, applied.rate, float(applied.decay), applied.arguments
    )
    return _Entry(name, described, factor, ", ".join(remarks), elements, settings.rate_group)


def _number(value: float) -> str:
    return str(value) if isinstance(value, bool) else f"{value:.4g}"


def _decay_remarks(optimizer: Any, row: Row) -> list[str]:
    """Return what one number for the decay does not say."""
    regularizer = getattr(row.parameter, "regularizer", None)
    if row.settings.is_exempt:
        return []
    if regularizer is not None and traits_of(type(optimizer)).is_decoupled:
        return [f"regularizer {coefficient_of(regularizer):.4g}"]
    if regularizer is None and row.settings.decay:
        return ["L1"] if row.settings.decay.is_l1 else []
    return ["L1"] if isinstance(regularizer or section_regularizer(optimizer), paddle.regularizer.L1Decay) else []


def _kind(entry: _Entry) -> tuple[Hashable, ...]:
    return entry.settings.group, entry.settings.optimizer, str(entry.settings.weight_decay), entry.remark


def _clustered(entries: Iterable[_Entry], key_of: Callable[[_Entry], Hashable]) -> list[list[_Entry]]:
    """Return the entries of each line, which are those with the same key. A group's lines stay together.

    Weights and biases take turns in a model, so a line has more than neighbours.
    """
    groups: dict[str, dict[Hashable, list[_Entry]]] = {}
    for entry in entries:
        clusters = groups.setdefault(entry.settings.group, {})
        clusters.setdefault(key_of(entry), []).append(entry)
    return [cluster for clusters in groups.values() for cluster in clusters.values()]


def _line(entries: Sequence[_Entry], peaks: Mapping[str, float]) -> dict[str, str]:
    name, settings, _, remark, *_ = entries[0]
    highest = [peaks[entry.rate_group] * entry.factor for entry in entries if entry.rate_group in peaks]
    factors = _range([entry.factor for entry in entries])
    return {
        "group": _short(settings.group),
        "optimizer": _short(settings.optimizer),
        "learning rate": _range([entry.settings.learning_rate for entry in entries]),
        "peak": _range(highest) if highest else "",
        "factor": "" if factors == "1" else factors,
        "weight decay": f"{settings.weight_decay:.4g}",
        "also": remark,
        **_counts(entries),
        "first parameter": _short(name),
    }


def _counts(entries: Sequence[_Entry]) -> dict[str, str]:
    return {"tensors": f"{len(entries):,}", "elements": f"{sum(entry.elements for entry in entries):,}"}


def _range(numbers: Sequence[float]) -> str:
    return f"{min(numbers):.4g}" if min(numbers) == max(numbers) else f"{min(numbers):.3g} to {max(numbers):.3g}"


def _short(name: str) -> str:
    text = printable(name)
    kept = (_LONGEST_NAME - 3) // 2  # The end tells a weight from a bias.
    return text if len(text) <= _LONGEST_NAME else f"{text[:kept]}...{text[-kept - 1 :]}"


def _printed(lines: Sequence[Mapping[str, str]]) -> str:
    columns = [column for column in lines[0] if any(line.get(column) for line in lines)]
    table = PrettyTable(columns, border=False)
    table.left_padding_width = 0
    table.right_padding_width = 2
    table.align = "l"
    table.align["tensors"] = "r"
    table.align["elements"] = "r"
    table.add_rows([[line.get(column, "") for column in columns] for line in lines])
    return "\n".join(line.rstrip() for line in table.get_string().splitlines())
