"""`build_optimizer`: an `OPTIMIZER` section as a Paddle optimizer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from ..config import values
from ..config.errors import Place, constructing
from ..config.placed import SECTION, place_of
from ..config.section import ACCUMULATE, Section
from ..config.settings import DEFAULT, PEAK, Decay, Scheduled
from ..config.shorthands import spelled_out
from ..config.top_level import keys_beside, warn_of_false_indents
from ..distributed import ranks
from ..optim import sparse
from ..optim.average import Average
from ..optim.clip import RowClip, WholeTensorClip
from ..optim.members.paddle_hooks import missing_hook, with_hooks
from ..optim.members.rule_optimizer import RuleOptimizer, attach_table
from ..optim.settings.matrices import roles_in
from ..optim.settings.membership import membership_of
from ..optim.settings.names import Model, ModelIndex
from ..optim.settings.statistics import settle_statistics
from ..optim.settings.table import Row, Table
from ..optim.settings.thawing import Thawing
from ..optim.settings.whole_model import whole_model
from ..optim.traits import PADDLES
from ..optim.updater import CombinedOptimizer
from ..paddle_internals import fleet
from ..paddle_internals.dtypes import is_half
from ..paddle_internals.layers import can_compute, is_sparse_embedding
from ..paddle_internals.pipeline import count_shared_weights_once, stages_in
from ..schedules import analysis
from ..schedules.adapters import is_constant
from ..schedules.section_scheduler import SectionScheduler, is_for, setting_curves
from . import decay
from .choices import MASTERS_KEY, Choice, choices_of, takes_betas, warn_of_misplaced_keys
from .table import settings_by_group, table_for


def build_optimizer(
    cfg: Mapping[str, Any],
    lr_scheduler: LRScheduler | float,
    model: Model,
    use_amp: bool = False,
    amp_level: str | None = None,
) -> paddle.optimizer.Optimizer:
    """Build the optimizer of an `OPTIMIZER` section. `from_config` builds it together with its scheduler.

    Args:
        cfg: The section's mapping. Only a frozen group changes the model: it holds its BatchNorm statistics.
        lr_scheduler: A scheduler or a number, which is used in place of the section's `learning_rate`. With `groups`,
            `scale_lr` or a scheduled setting, it must come from `schedule_from_config` on the same section.
        model: A layer, or a mapping or list of layers.
        use_amp: Whether the run uses mixed precision.
        amp_level: With `use_amp`, the level `"O2"` needs master weights, so it refuses `multi_precision: false`.

    Example:
        >>> import paddle, paddle_lr
        >>> optimizer = paddle_lr.build_optimizer({"name": "Momentum", "momentum": 0.8}, 0.1, paddle.nn.Linear(2, 2))
        >>> isinstance(optimizer, paddle.optimizer.Momentum), optimizer.get_lr()
        (True, 0.1)
    """
    cfg = spelled_out(cfg, Place((SECTION,)), takes_betas)
    section = Section.read(cfg, place_of(cfg, Place((SECTION,))))
    # The section comes without its file here, but knows the keys of that file.
    if section.place.path == (SECTION,):
        config = keys_beside(section.place)
        root = replace(section.place, path=(), children={})
        warn_of_false_indents(config, root)
        warn_of_misplaced_keys(section, config, root)
    refuse_accumulation(section)
    return optimizer_of(section, lr_scheduler, model, needs_master_weights(use_amp, amp_level))


def refuse_accumulation(section: Section) -> None:
    """For a hand-written loop, which decides by itself when to update."""
    if section.accumulate not in (None, 1):
        raise section.place.at(ACCUMULATE).error(
            "a loop of your own would update after each batch; train with paddle_lr.Run, or remove this key"
        )


def needs_master_weights(use_amp: bool, amp_level: str | None) -> bool:
    if not use_amp or amp_level is None:
        return False
    return values.one_of(("O0", "OD", "O1", "O2"), amp_level, Place(("amp_level",)), "AMP level") == "O2"


def optimizer_of(
    section: Section, rate: LRScheduler | float, model: Model, master_weights: bool = False
) -> paddle.optimizer.Optimizer:
    local = ModelIndex(model)
    stages = stages_in(local.layers[0].layer)
    if not stages or not ranks.are_connected():
        return _optimizer_for(section, rate, local, local, master_weights)
    for stage in stages:
        count_shared_weights_once(stage)
    return ranks.all_or_none(partial(_optimizer_for, section, rate, whole_model(local), local, master_weights))


def _optimizer_for(
    section: Section, rate: LRScheduler | float, whole: ModelIndex, local: ModelIndex, master_weights: bool
) -> paddle.optimizer.Optimizer:
    """Build the optimizer of `local`. Under a pipeline, that is this rank's stage of the `whole` model."""
    if not local.parameters:
        raise ValueError("the model has no parameters to optimize; pass it after its layers are created")
    choices = _checked_choices(section, rate)
    decays = decay.decays_of(section, choices)
    by_group = settings_by_group(section, choices, decays)
    membership = membership_of(section.groups.values(), whole)
    timing = rate.timing if isinstance(rate, SectionScheduler) and (section.groups or section.scheduled) else None
    table = table_for(section, whole, membership, by_group, timing)
    ema = section.ema
    _check_sparse_layers(choices[DEFAULT], local)
    builder = _Builder(table, rate, master_weights, whole)
    optimizer = builder.build_section(section, choices, decays)
    _check_parallel_mode(optimizer, section, local)
    takes_untrained = not fleet.sharding_option("split_param")
    updated = {parameter for parameter in local.parameters.values() if takes_untrained or not parameter.stop_gradient}
    if whole is not local or len(updated) < len(local.parameters):
        # The first optimizer is never stepped. It has made the checks, and answers `describe`.
        whole_model_optimizer = optimizer
        table = table.only(updated)
        optimizer = replace(builder, table=table).build_section(section, choices, decays)
        optimizer.updater.whole_model_optimizer = whole_model_optimizer
    settle_statistics(local, membership.freezers)
    if ema:
        is_fused = any(
            choice.arguments.get("fused") and issubclass(choice.cls, RuleOptimizer) for choice in choices.values()
        )
        frozen = {row.parameter for row in table.rows if row.settings.is_frozen}
        optimizer.updater.average = Average(local, ema.decay, ema.warmup, is_fused, frozen)
    thaws = {settings.thaw for settings in by_group.values() if settings.thaw}
    if thaws:  # After the average, which must cover the statistics that are held only for now.
        optimizer.updater.thawing = Thawing(thaws, local, membership.freezers)
        optimizer.updater.thawing.follow(rate)
    return optimizer


def check_optimizer(section: Section, scheduler: LRScheduler) -> None:
    """Give the errors and warnings that `optimizer_of` would give for the section, whatever the model."""
    choices = _checked_choices(section, scheduler)
    decays = decay.decays_of(section, choices)
    builder = _Builder(Table([]), scheduler)
    settings_by_group(section, choices, decays)
    section.exemptions, section.ema  # noqa: B018  Reading them checks them.
    for owner, choice in choices.items():
        clip = _clip(section, builder.table) if len(choices) == 1 else None
        builder.build_choice(choice, decays[owner], [], clip)


def _checked_choices(section: Section, rate: LRScheduler | float) -> dict[str, Choice]:
    choices = choices_of(section)
    place = section.place
    # Any other scheduler would leave these keys without effect.
    if (section.needs_section_scheduler or isinstance(rate, SectionScheduler)) and not is_for(rate, section.timing):
        keys = [key for key in ("groups", "scale_lr", PEAK) if section.written.get(key)]
        key_place = place.at(keys[0]) if keys else place
        raise key_place.error(
            "with groups, scale_lr, peak_lr or a scheduled setting, the scheduler must come from schedule_from_config "
            "on this same section; from_config builds both"
        )
    if section.clip and len(choices) == 1:
        main = choices[DEFAULT]
        if not main.traits.clips or not main.schema.takes("grad_clip"):
            raise section.clip.place.error(
                f"{main.name} does not clip gradients; write `grad_clip: null` in the section"
            )
    for owner, choice in choices.items():
        if section.groups:
            choice.require_groups(place.at("groups") if owner == DEFAULT else choice.place, "groups")
        elif section.scheduled:
            choice.require_groups(section.scheduled[0].place, "a schedule for this setting")
        if len(choices) > 1 and choice.traits.overrides_step:
            raise choice.place.error(
                f"{choice.name} has a step() of its own, and cannot be one of several optimizers; use it alone"
            )
    return choices


def _check_parallel_mode(optimizer: Any, section: Section, model: ModelIndex) -> None:
    """Refuse now, on all ranks, what is already known to be impossible."""
    updater = optimizer.updater
    for member in updater.members.values():
        member.refuse_splits(are_sliced=fleet.sharding_option("split_param"))
    is_ours = updater.is_combined or isinstance(optimizer, RuleOptimizer)
    if is_ours and any(parameter.is_dist() for parameter in model.parameters.values()):
        name = "a section with several optimizers" if updater.is_combined else f"our {type(optimizer).__name__}"
        raise section.place.at("name").error(
            f"the model has distributed tensors, and Paddle's shard_optimizer does not take {name}; "
            "use one AdamW or SGD without `fused`, or shard with fleet"
        )


def _check_sparse_layers(choice: Choice, model: ModelIndex) -> None:
    """Refuse sparse embeddings under LBFGS, which takes its gradients past every hook."""
    if issubclass(choice.cls, paddle.optimizer.LBFGS):
        for _, layer, names in model.layers:
            if is_sparse_embedding(layer) and not layer.weight.stop_gradient:
                raise sparse.refusal(names[0], "LBFGS cannot take", "choose another optimizer")


def _clip(section: Section, table: Table) -> Any:
    clip = section.clip
    if clip is None:
        return None
    if clip.name == "ClipGradByGlobalNorm":
        return RowClip(clip.limit, table)
    if clip.name == "ClipGradByNorm":
        return WholeTensorClip(clip.limit, (row.parameter for row in table.rows))
    return getattr(paddle.nn, clip.name)(clip.limit)


@dataclass(frozen=True)
class _Builder:
    table: Table
    rate: LRScheduler | float
    # Whether the caller's AMP level cannot do without master weights.
    needs_masters: bool = False
    model: ModelIndex | None = None

    def build_section(self, section: Section, choices: Mapping[str, Choice], decays: Mapping[str, Decay | None]) -> Any:
        clip = _clip(section, self.table)
        if len(choices) == 1:
            return self.build_choice(choices[DEFAULT], decays[DEFAULT], self.table.rows, clip)
        rows_by_owner: dict[str, list[Row]] = {owner: [] for owner in choices}
        for row in self.table.rows:
            rows_by_owner[row.settings.owner].append(row)
        has_masters = choices[DEFAULT].arguments.get(MASTERS_KEY, True)
        members = {}
        for owner, rows in rows_by_owner.items():
            member = self.build_choice(choices[owner], decays[owner], rows, has_masters=has_masters)
            if rows:  # A member without rows is built only to check its arguments.
                members[owner] = member
        return CombinedOptimizer(self.rate, self.table, members, clip, has_masters)

    def build_choice(
        self,
        choice: Choice,
        weight_decay: Decay | None,
        rows: Sequence[Row],
        clip: Any = None,
        has_masters: bool = True,
    ) -> Any:
        """Build one optimizer. Without `rows`, this only checks the arguments.

        `has_masters` holds unless the choice says otherwise.
        """
        strength = None if weight_decay is None else self._highest(weight_decay.strength)
        arguments = {key: self._highest(value) for key, value in choice.arguments.items()}
        if weight_decay is not None:
            arguments |= decay.decay_arguments(choice, weight_decay, strength or 0.0)
        has_masters = arguments.pop(MASTERS_KEY, has_masters)
        self._check_masters(choice, has_masters, rows)
        if MASTERS_KEY in choice.schema.parameters:
            arguments[MASTERS_KEY] = has_masters
        exempt = [row.parameter for row in rows if row.settings.is_exempt]
        is_ours = issubclass(choice.cls, RuleOptimizer)
        uses_views = bool(rows) and not is_ours and self._needs_views(choice, arguments, exempt)
        cls: Any = choice.cls if is_ours or not rows else with_hooks(choice.cls)
        if exempt:
            exemption_arguments = decay.exemption_arguments(choice, self.table)
            if not is_ours:  # Ours read the table.
                arguments |= exemption_arguments
        if clip is not None:
            arguments["grad_clip"] = clip
        rate = self._rate_for(choice)
        parameters = [row.parameter for row in rows] or [_placeholder_parameter()]
        with constructing(choice.name, choice.place):
            optimizer = cls(learning_rate=rate, parameters=parameters, **arguments)
        decay.check_reach(optimizer, choice, strength, [row.settings for row in rows])
        if is_ours:
            attach_table(optimizer, self.table, has_masters)
        elif rows:
            given_decay = decay.default_decay(choice) if strength is None else strength
            optimizer.attach_table(self.table, uses_views, given_decay, has_masters)
        if choice.traits.orthogonalizes and self.model:
            optimizer.updater.first_member.roles = roles_in(self.model, has_no_ends=choice.owner != DEFAULT)
        return optimizer

    def _check_masters(self, choice: Choice, has_masters: bool, rows: Sequence[Row]) -> None:
        if self.needs_masters and not has_masters:
            raise choice.place.at(MASTERS_KEY).error(
                "is false, but the AMP level O2 needs master weights; remove this key"
            )
        # Such a class may update its weights past every hook.
        is_beyond_reach = issubclass(choice.cls, paddle.optimizer.LBFGS) or (
            choice.traits.overrides_step and not issubclass(choice.cls, (*PADDLES, RuleOptimizer))
        )
        has_halves = any(is_half(row.parameter) and not row.parameter.stop_gradient for row in rows)
        keeps_them_itself = MASTERS_KEY in choice.schema.parameters
        if has_masters and is_beyond_reach and not keeps_them_itself and (has_halves or self.needs_masters):
            raise choice.place.at("name").error(
                f"{choice.name} keeps no master weights, without which 16-bit weights lose small updates; "
                f"choose another optimizer, keep the weights in float32, or write `{MASTERS_KEY}: false`"
            )

    def _needs_views(self, choice: Choice, arguments: dict[str, Any], exempt: list[Any]) -> bool:
        """Say whether each op needs its row's settings. If so, refuse a class that cannot take them."""
        has_regularizers = any(getattr(parameter, "regularizer", None) for parameter in exempt)
        exempts_itself = decay.exemption_argument(choice) and not has_regularizers
        has_row_settings = self.table.timing is not None or bool(exempt and not exempts_itself)
        needs_views = has_row_settings and choice.traits.takes_groups
        if needs_views and can_compute():
            with constructing(choice.name, choice.place):
                problem = missing_hook(choice.cls, arguments)
            if problem:
                raise choice.place.at("name").error(
                    f"{choice.name} cannot give each parameter its own settings "
                    f"in Paddle {paddle.__version__}: {problem}. Choose another optimizer"
                )
        return needs_views

    def _highest(self, value: Any) -> Any:
        """Return what the constructor gets for a setting. If that is scheduled, each update takes the table's value."""
        return analysis.peak(setting_curves(self.rate)[value.name]) if isinstance(value, Scheduled) else value

    def _rate_for(self, choice: Choice) -> LRScheduler | float:
        if not isinstance(self.rate, LRScheduler):
            return values.rate(self.rate, Place(("lr_scheduler",)))
        if choice.traits.follows_schedule:
            return self.rate
        if not is_constant(self.rate):
            problem = f"{choice.name} reads its learning rate once and cannot follow a schedule; give a number"
            raise choice.place.at("learning_rate").error(problem)
        return self.rate()


@cache
def _placeholder_parameter() -> paddle.Tensor:
    with paddle.utils.unique_name.guard():
        return paddle.create_parameter([1], "float32", default_initializer=paddle.nn.initializer.Constant())
