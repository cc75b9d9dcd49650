"""Paddle's optimizers, and those of users, as members of an `Updater`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import paddle

from ...distributed import ranks
from ...paddle_internals import fleet, optimizers
from ...paddle_internals.accumulators import parameters_of
from ...paddle_internals.dtypes import is_half
from ...paddle_internals.gradients import widened_on_cpu
from ...paddle_internals.ops import dense, scaled
from ...paddle_internals.optimizers import Gradients, coefficient_of, option_of, rate_for
from ...paddle_internals.sharding import may_be_sliced, parameter_name, slice_name
from .. import sparse, state
from ..clip import clip_gradients
from ..settings.table import Row, Table
from ..splits import Splits
from ..state import Commit, TensorState
from ..traits import Traits
from .base import Applied, Extras, Member
from .master_weights import MasterWeights, may_be_half
from .row_view import section_regularizer

# An optimizer with one of these arguments exempts by itself. The first is asked about a name, the second a tensor.
EXEMPTION_ARGUMENTS = ("apply_decay_param_fun", "exclude_from_weight_decay_fn")
_DECAYS_NAME, _EXCLUDES = EXEMPTION_ARGUMENTS
_RESCALE = "rescale_grad"


class PaddleMember(Member):
    """Runs the update of `plain_class`, which calls back into `PaddleHooks` for each parameter.

    Attributes:
        uses_views: Each op runs on a view of the optimizer that has its parameter's settings.
        given_decay: All that tells the decay of an optimizer that applies it in a way of its own.
        lamb_splits: For Paddle's Lamb on several ranks, tells the tensors that its op must leave to `split_lamb`.
    """

    def __init__(
        self, optimizer: Any, table: Table, plain_class: type, traits: Traits, uses_views: bool, given_decay: float
    ) -> None:
        super().__init__(optimizer, table)
        self.plain_class: Any = plain_class
        self.traits = traits
        self.uses_views = uses_views
        self.given_decay = given_decay
        self.masters = MasterWeights(table, optimizers.knows_masters(optimizer), traits.overrides_op)
        is_paddles_lamb = isinstance(optimizer, paddle.optimizer.Lamb) and not traits.overrides_op
        may_be_split = is_paddles_lamb and paddle.distributed.get_world_size() > 1
        self.lamb_splits = Splits(table.parameters) if may_be_split else None
        self._decays_name = option_of(optimizer, _DECAYS_NAME)
        self._has_rescale_in_a_row = any(_RESCALE in settings.arguments for settings in table.settings)
        self._has_distributed_tensors = any(parameter.is_dist() for parameter in table.parameters)

    def select(self, gradients: Gradients, clip: Any) -> Gradients:
        found = sparse.sparse_parameters(gradients)
        if not found:
            return gradients
        sparse.check_clip(clip, gradients, self.table)
        chosen = {id(parameter) for parameter in found if self._needs_dense(parameter)}
        return [
            (tensor, dense(gradient, tensor) if id(tensor) in chosen else gradient) for tensor, gradient in gradients
        ]

    def _needs_dense(self, parameter: paddle.Tensor) -> bool:
        name = self.table.name_of(parameter)
        if option_of(self.optimizer, "use_multi_tensor"):
            raise sparse.refusal(name, "use_multi_tensor cannot take", "remove that key")
        if not option_of(self.optimizer, "lazy_mode"):
            # A custom device leaves the op to the CPU, where it then writes garbage to the unused rows.
            return not self.traits.takes_sparse or parameter.place.is_custom_place()
        # The user has asked that only the rows in use change, which takes Paddle's sparse op.
        values = self.table.values(self.table.settings_of(parameter), self.optimizer)
        if self.traits.is_decoupled or self._decay(parameter, values.decay):
            raise sparse.refusal(
                name,
                "only Adam without weight decay updates in lazy_mode",
                "give it a group with `optimizer: {name: Adam, lazy_mode: true}` and `weight_decay: 0`",
            )
        return False

    def applies_clip(self, clip: Any, gradients: Gradients) -> bool:
        """Paddle may move distributed gradients before its clip, and a user's class may change any before it."""
        return self._has_distributed_tensors or self.traits.overrides_apply

    def prepare(self, gradients: Gradients, extras: Extras) -> Commit:
        self.table.readings(self.optimizer)  # This refuses a wrong scheduler.
        if ranks.are_connected():
            self._check_slices([tensor for tensor, _ in gradients])
        clip = extras.clip
        if clip is not None and not self.table.has_one_norm:
            clip = partial(clip_gradients, self.table, clip)
        return partial(self._update, gradients, clip)

    def _check_slices(self, tensors: list[paddle.Tensor]) -> None:
        if not option_of(self.optimizer, "use_multi_tensor"):
            return
        if any(parameter_name(tensor.name) != tensor.name for tensor in tensors):
            raise ValueError("use_multi_tensor would keep updating the slices of the first step; remove that key")

    def _update(self, gradients: Gradients, clip: Any) -> None:
        optimizer = self.optimizer
        uses_masters = optimizers.keeps_masters(optimizer) and (
            bool(optimizers.masters_of(optimizer)) or any(may_be_half(tensor) for tensor, _ in gradients)
        )
        with ExitStack() as stack:
            if uses_masters:
                stack.enter_context(self.masters.updating(optimizer, gradients))
                gradients = widened_on_cpu(gradients)
            if self._has_lost_exemptions(gradients):
                stack.enter_context(optimizers.with_option(optimizer, _DECAYS_NAME, self._decays_name))
            optimizers.run_paddles_update(optimizer, self.plain_class, gradients, clip, uses_masters)

    def rescaled(self, gradients: Gradients) -> Gradients:
        """Apply Momentum's `rescale_grad` where Paddle's op ignores it."""
        if not self.traits.decays_in_op or self.traits.overrides_op or not self._has_rescale():
            return gradients
        return [(tensor, self._rescaled(tensor, gradient)) for tensor, gradient in gradients]

    def _has_rescale(self) -> bool:
        return self._has_rescale_in_a_row or option_of(self.optimizer, _RESCALE) != 1

    def _rescaled(self, tensor: paddle.Tensor, gradient: Any) -> Any:
        if gradient is None or not tensor.place.is_cpu_place() or optimizers.momentum_rescales_on_cpu():
            return gradient
        factor = self.table.settings_of(tensor).arguments.get(_RESCALE, option_of(self.optimizer, _RESCALE))
        return scaled(gradient, factor, is_in_place=False)

    def _has_lost_exemptions(self, gradients: Gradients) -> bool:
        """Fleet replaces AdamW's function by one that knows only its fused buffers, even where it passes parameters."""
        if option_of(self.optimizer, _DECAYS_NAME) is self._decays_name or not fleet.axis("sharding").group:
            return False
        return all(self.table.has_row_for(tensor) for tensor, _ in gradients)

    def applied_to(self, row: Row) -> Applied:
        values = self.table.values(row.settings, self.optimizer)
        rate = rate_for(row.parameter, values.rate) if self.traits.follows_schedule else values.rate
        ratio_of = option_of(self.optimizer, "lr_ratio")
        if ratio_of:
            rate *= ratio_of(row.parameter)
        return Applied(row.settings.optimizer, rate, self._decay(row.parameter, values.decay), values.arguments)

    def _decay(self, parameter: paddle.Tensor, row_decay: float | None) -> float:
        optimizer = self.optimizer
        decays_name = option_of(optimizer, _DECAYS_NAME)
        excludes = option_of(optimizer, _EXCLUDES)
        is_excluded = (decays_name and not decays_name(parameter.name)) or (excludes and excludes(parameter))
        if self.table.exempts(parameter) or is_excluded:
            return 0.0
        if self.traits.decay_attribute:
            return float(getattr(optimizer, self.traits.decay_attribute)) if row_decay is None else row_decay
        if getattr(parameter, "regularizer", None) is not None:
            return coefficient_of(parameter.regularizer)
        if row_decay is not None:
            return row_decay
        if section_regularizer(optimizer) is not None:
            return coefficient_of(section_regularizer(optimizer))
        return option_of(optimizer, "regularization_coeff") if self.traits.decays_in_op else self.given_decay

    def shared_arguments(self, attributes: Mapping[str, str]) -> dict[str, Any]:
        return {key: vars(self.optimizer).get(attribute) for key, attribute in attributes.items()}

    def master_of(self, parameter: paddle.Tensor) -> paddle.Tensor | None:
        if not may_be_sliced(parameter):
            return self.masters.current(self.optimizer, parameter)
        masters = optimizers.masters_of(self.optimizer)  # Each update sees every slice, so these are current.
        return masters.get(parameter.name, masters.get(slice_name(parameter.name)))

    def state_tensors(self) -> Iterable[paddle.Tensor]:
        return parameters_of(self.optimizer)

    def flat_state(self) -> dict[str, Any]:
        return self.plain_class.state_dict(self.optimizer)

    def load_lazily(self, flat_state: Mapping[str, Any]) -> bool:
        """Paddle's own method cannot take a compact state, an incomplete one, or masters that are arrays."""
        masters = flat_state.get(state.MASTERS) or {}
        if state.is_compact(flat_state) or not all(map(paddle.is_tensor, masters.values())):
            return False
        lacks_masters = optimizers.keeps_masters(self.optimizer) and not masters
        if lacks_masters and any(is_half(tensor) and not tensor.stop_gradient for tensor in self.state_tensors()):
            return False
        if self._lacks_parameters(flat_state):
            return False
        self.plain_class.set_state_dict(self.optimizer, dict(flat_state))
        self.masters.forget_edits()
        return True

    def _lacks_parameters(self, flat_state: Mapping[str, Any]) -> bool:
        """Say whether the state is of only some of the parameters that train, as when others were frozen."""
        tensors = list(self.state_tensors())
        try:
            saved = state.by_tensor(flat_state, tensors)
        except ValueError:  # A user's class may have keys of its own.
            return False
        missing = [tensor for tensor in tensors if tensor not in saved and not tensor.stop_gradient]
        return bool(saved) and any(not self.table.settings_of(tensor).is_frozen for tensor in missing)

    def stage(self, saved: TensorState) -> Commit:
        fill = state.stage_accumulators(self.optimizer, self.plain_class, saved, self.table.name_of)
        return partial(state.call_all, [fill, self.masters.forget_edits])

    def stage_plain_values(self, saved: Mapping[str, Any]) -> Commit:
        return state.stage_plain_values(self.optimizer, self.plain_class, saved)
