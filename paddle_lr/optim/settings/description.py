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
from ...schedules.section_scheduler import SectionScheduler, readings_of
from ..members.base import Member
from ..members.row_view import section_regularizer
from ..traits import traits_of
from .table import Row, updater_of

_MOST_LINES, _LONGEST_NAME = 21, 40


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
    """`factor` tells rows apart that have one rate for now, as all do at the start of a warm-up."""

    name: str
    settings: ParameterSettings
    factor: float
    remark: str
    elements: int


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
        entries = list(self._entries.values())
        runs = _gathered(entries, lambda own: (*_kind(own), own.factor, own.settings.learning_rate))
        if len(runs) > _MOST_LINES:
            runs = _gathered(entries, _kind)
        left_out = runs[_MOST_LINES - 1 :] if len(runs) > _MOST_LINES else []
        lines = [_line(run) for run in runs[: len(runs) - len(left_out)]]
        if left_out:
            lines.append({"group": f"({len(left_out):,} more lines)", **_counts([e for run in left_out for e in run])})
        return _printed([*lines, {"group": "total", **_counts(entries)}])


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
    """The present learning rate of each group, `default` first. It is before layer decay and `ParamAttr` multipliers.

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
    if isinstance(scheduler := scheduler_of(inner), SectionScheduler):
        return dict(readings_of(scheduler, scheduler.timing).rates)
    return {DEFAULT: float(inner.get_lr())}


def _entry(row: Row, member: Member) -> _Entry:
    name, parameter, settings = row
    elements = math.prod(parameter.shape) * (fleet.axis("model").size if fleet.is_tensor_parallel(parameter) else 1)
    if settings.is_frozen or parameter.stop_gradient:
        still = ParameterSettings(settings.group, settings.optimizer, 0.0, 0.0, {})
        return _Entry(name, still, 1.0, "frozen" if settings.is_frozen else "stop_gradient", elements)
    applied = member.applied_to(row)
    multiplier = rate_attribute_of(parameter)
    factor = settings.layer_factor * (multiplier if isinstance(multiplier, (int, float)) else 1.0)
    remarks = [f"{key} {_number(value)}" for key, value in applied.arguments.items()]
    remarks += _decay_remarks(member.optimizer, row)
    described = ParameterSettings(settings.group, applied.rule_name, applied.rate, applied.decay, applied.arguments)
    return _Entry(name, described, factor, ", ".join(remarks), elements)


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


def _gathered(entries: Iterable[_Entry], key_of: Callable[[_Entry], Hashable]) -> list[list[_Entry]]:
    """Weights and biases take turns in a model, so a line has more than neighbours. A group's lines stay together."""
    groups: dict[str, dict[Hashable, list[_Entry]]] = {}
    for entry in entries:
        groups.setdefault(entry.settings.group, {}).setdefault(key_of(entry), []).append(entry)
    return [run for runs in groups.values() for run in runs.values()]


def _line(run: Sequence[_Entry]) -> dict[str, str]:
    name, settings, _, remark, _ = run[0]
    factors = _range([entry.factor for entry in run])
    return {
        "group": _short(settings.group),
        "optimizer": _short(settings.optimizer),
        "learning rate": _range([entry.settings.learning_rate for entry in run]),
        "factor": "" if factors == "1" else factors,
        "weight decay": f"{settings.weight_decay:.4g}",
        "also": remark,
        **_counts(run),
        "first parameter": _short(name),
    }


def _counts(entries: Sequence[_Entry]) -> dict[str, str]:
    return {"tensors": f"{len(entries):,}", "elements": f"{sum(entry.elements for entry in entries):,}"}


def _range(numbers: Sequence[float]) -> str:
    return f"{min(numbers):.4g}" if min(numbers) == max(numbers) else f"{min(numbers):.3g} to {max(numbers):.3g}"


def _short(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 3]}..."


def _printed(lines: Sequence[Mapping[str, str]]) -> str:
    columns = [column for column in lines[0] if any(line.get(column) for line in lines)]
    table = PrettyTable(columns, border=False)
    table.left_padding_width, table.right_padding_width, table.align = 0, 2, "l"
    table.align["tensors"] = table.align["elements"] = "r"
    table.add_rows([[line.get(column, "") for column in columns] for line in lines])
    return "\n".join(line.rstrip() for line in table.get_string().splitlines())
