"""What each parameter gets. The table is made once, and reading it changes nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import paddle

from ...config.settings import DEFAULT, Decay, Scheduled
from ...paddle_internals.gradients import trainable
from ...paddle_internals.optimizers import Gradients, innermost, scheduler_of
from ...paddle_internals.sharding import all_parameters, parameter_name
from ...schedules.section_scheduler import Readings, readings_of, setting_curves

if TYPE_CHECKING:
    from ..updater import Updater

_NO_CURVES = Readings(0, None, {}, {})


@dataclass(eq=False)
class Thaw:
    """The end of a group's `frozen: DURATION`. `Thawing` keeps `is_pending` in line with the scheduler."""

    group: str
    is_pending: bool = False


@dataclass(frozen=True, eq=False)
class Settings:
    """What a parameter gets. Rows that get the same settings share one of these.

    `decay` and `arguments` are what the row gets in place of its optimizer's own. `owner` is the group that chose the
    optimizer, or `default` for the section. A group that is written in Python may have a `clip`, and its multiplier of
    the rate is the `layer_factor`. A group with `inherit` keeps the clip of `base_group`, and perhaps its rate.
    """

    group: str
    optimizer: str
    owner: str = DEFAULT
    is_frozen: bool = False
    is_exempt: bool = False
    layer_factor: float = 1.0
    decay: Decay | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    clip: Any = None
    thaw: Thaw | None = None
    base_group: str | None = None
    has_base_rate: bool = False

    @property
    def is_frozen_now(self) -> bool:
        return self.is_frozen or (self.thaw is not None and self.thaw.is_pending)

    @property
    def clip_group(self) -> str:
        return self.base_group or self.group

    @property
    def rate_group(self) -> str:
        return self.clip_group if self.has_base_rate else self.group


class Values(NamedTuple):
    """`Settings` at one step. The rate lacks a parameter's own multiplier. A decay of None is the optimizer's own."""

    rate: float
    decay: float | None
    arguments: Mapping[str, float]


class Row(NamedTuple):
    name: str
    parameter: paddle.Tensor
    settings: Settings


class Table:
    """Has a row of settings for each parameter.

    With a `timing`, the rates and settings are curves of the section's scheduler. Without, there is one rate.

    Each of `clip_groups` is clipped alone. Without any, all parameters are clipped together.
    """

    def __init__(
        self, rows: Iterable[Row], timing: Any = None, clip_groups: Sequence[str] = (), is_from_section: bool = True
    ) -> None:
        self.rows = tuple(rows)
        self.timing = timing
        self.clip_groups = clip_groups
        self.is_from_section = is_from_section
        self.parameters = tuple(row.parameter for row in self.rows)
        self.settings = tuple(dict.fromkeys(row.settings for row in self.rows))
        self.has_frozen = any(settings.is_frozen for settings in self.settings)
        self.thaws = {settings.thaw for settings in self.settings if settings.thaw}
        self.inheriting = [settings for settings in self.settings if settings.base_group]
        self.has_exemptions = any(settings.is_exempt for settings in self.settings)
        self.has_l1 = any(settings.decay and settings.decay.is_l1 for settings in self.settings)
        self.has_arguments = any(settings.arguments for settings in self.settings)
        self.has_one_norm = not clip_groups and not any(settings.clip for settings in self.settings)
        self._by_identity = {id(row.parameter): row for row in self.rows}
        self._unfrozen_ids = {id(row.parameter) for row in self.rows if not row.settings.is_frozen}
        self._by_generated_name = {row.parameter.name: row for row in self.rows}

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies of the parameters have other identities and other generated names.
        return Table, (self.rows, self.timing, self.clip_groups, self.is_from_section)

    def only(self, parameters: Collection[paddle.Tensor]) -> Table:
        return Table((row for row in self.rows if row.parameter in parameters), self.timing, self.clip_groups)

    def over(self, python_table: Table) -> Table:
        """Lay this table over the groups that the constructor of a user's subclass has made."""
        if all(settings.group == DEFAULT for settings in python_table.settings):
            return self

        @cache
        def combined(upper: Settings, lower: Settings) -> Settings:
            factor = upper.layer_factor * lower.layer_factor
            return replace(
                upper, layer_factor=factor, arguments={**lower.arguments, **upper.arguments}, clip=lower.clip
            )

        rows = list(self.rows)
        for index, row in enumerate(rows):
            if python_table.has_row_for(row.parameter):
                rows[index] = row._replace(settings=combined(row.settings, python_table.settings_of(row.parameter)))
        return Table(rows, self.timing, self.clip_groups)

    def settings_of(self, tensor: paddle.Tensor) -> Settings:
        """Return the settings of a parameter, or of a slice or shard, which Paddle names after it."""
        row = self._by_identity.get(id(tensor))
        return self._settings_named(tensor.name) if row is None else row.settings

    def name_of(self, tensor: paddle.Tensor) -> str:
        row = self._by_identity.get(id(tensor)) or self._row_named(tensor.name)
        return tensor.name if row is None else row.name

    def parameter_for(self, tensor: paddle.Tensor) -> paddle.Tensor:
        """Return the parameter that a slice belongs to. Any other tensor stands for itself."""
        row = self._by_identity.get(id(tensor)) or self._row_named(tensor.name)
        return tensor if row is None else row.parameter

    def has_row_for(self, tensor: paddle.Tensor) -> bool:
        return id(tensor) in self._by_identity or self._row_named(tensor.name) is not None

    def decays_name(self, generated_name: str) -> bool:
        """Say whether the parameter gets weight decay. This is AdamW's `apply_decay_param_fun`."""
        return not self._settings_named(generated_name).is_exempt

    def exempts(self, tensor: paddle.Tensor) -> bool:
        """Say whether the parameter gets no weight decay. This is Lamb's `exclude_from_weight_decay_fn`."""
        return self.settings_of(tensor).is_exempt

    def readings(self, optimizer: Any) -> Readings:
        """Return the values of the section's curves. It is the same object for as long as they stay where they are."""
        return _NO_CURVES if self.timing is None else readings_of(scheduler_of(optimizer), self.timing)

    def values(self, settings: Settings, optimizer: Any) -> Values:
        """Return the values of these settings for the next update of `optimizer`."""
        readings = self.readings(optimizer)
        rate = float(optimizer.get_lr()) if self.timing is None else readings.rates[settings.rate_group]
        decay = None
        if settings.is_exempt:
            decay = 0.0
        elif settings.decay:
            decay = _current_value(settings.decay.strength, readings)
        arguments = {key: _current_value(setting, readings) for key, setting in settings.arguments.items()}
        return Values(rate * settings.layer_factor, decay, arguments)

    def next_beta1(self, settings: Settings, optimizer: Any) -> float | None:
        """Return the `beta1` of the update after the next, if it follows a schedule."""
        beta1 = settings.arguments.get("beta1")
        if not isinstance(beta1, Scheduled):
            return None
        scheduler = scheduler_of(optimizer)
        return setting_curves(scheduler)[beta1.name].at(scheduler.last_epoch + 1)

    def unfrozen(self, pairs: Gradients) -> Gradients:
        """Return the same list if none of it is frozen now."""
        ids = map(id, map(itemgetter(0), pairs))
        if not self.has_pending_thaw and (not self.has_frozen or self._unfrozen_ids.issuperset(ids)):
            return pairs
        return [pair for pair in pairs if not self.settings_of(pair[0]).is_frozen_now]

    @property
    def has_pending_thaw(self) -> bool:
        return any(thaw.is_pending for thaw in self.thaws)

    def _row_named(self, generated_name: str) -> Row | None:
        name = parameter_name(generated_name)
        row = self._by_generated_name.get(name)
        if row is not None:
            return row
        # A parameter can be renamed.
        return next((row for row in self.rows if row.parameter.name == name), None)

    def _settings_named(self, generated_name: str) -> Settings:
        if len(self.settings) == 1:  # Then a buffer of many parameters has their settings too.
            return self.settings[0]
        row = self._row_named(generated_name)
        if row is None:
            raise ValueError(
                f"the optimizer was asked to update {generated_name}, which is no parameter of the model that it was "
                "built for. Build it after the model is complete, and turn off tensor_fusion"
            )
        return row.settings


def _current_value(setting: float | Scheduled, readings: Readings) -> float:
    return readings.settings[setting.name] if isinstance(setting, Scheduled) else setting


def updater_of(optimizer: Any) -> Updater | None:
    """Return the updater inside any wrappers. One of Paddle's optimizers that no builder made has none."""
    return getattr(innermost(optimizer), "__dict__", {}).get("updater")


def table_of(optimizer: Any) -> Table | None:
    updater = updater_of(optimizer)
    return updater.table if updater else None


def is_from_section(optimizer: Any) -> bool:
    table = table_of(optimizer)
    return table is not None and table.is_from_section


def has_ema(optimizer: Any) -> bool:
    updater = updater_of(optimizer)
    return updater is not None and updater.average is not None


def name_in(optimizer: Any, parameter: paddle.Tensor) -> str:
    """Return the model's name for a parameter, for a message. Without a table, return Paddle's generated name."""
    table = table_of(optimizer)
    return table.name_of(parameter) if table else parameter.name


def trained_by(optimizer: Any) -> list[paddle.Tensor]:
    """Return the optimizer's parameters, without those that are frozen for good or have `stop_gradient`."""
    table = table_of(optimizer)
    parameters = trainable(all_parameters(optimizer))
    if table and table.has_frozen:
        return [parameter for parameter in parameters if not table.settings_of(parameter).is_frozen]
    return parameters


def updated_by(optimizer: Any) -> list[paddle.Tensor]:
    """Return those of `trained_by` that the next update moves."""
    table = table_of(optimizer)
    parameters = trained_by(optimizer)
    if table and table.has_pending_thaw:
        return [parameter for parameter in parameters if not table.settings_of(parameter).is_frozen_now]
    return parameters
