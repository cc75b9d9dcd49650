"""Paddle's Lamb on split tensors. Its op would take the norms of a part, so our rule runs on its state instead."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import paddle

from ..config.settings import DECAY
from ..paddle_internals.gradients import outside_auto_cast
from ..paddle_internals.ops import fill_in_place
from ..paddle_internals.optimizers import Gradients, Mixin, rate_for
from .engine import tensor_ops
from .engine.buckets import Bucket, ParameterState
from .engine.whole_norms import with_whole_norms
from .rules.lamb import Lamb
from .splits import Splits

_RULE = Lamb._rule


class SplitLamb(Mixin):
    @cached_property
    def _splits(self) -> Splits:
        return Splits(row.parameter for row in self._parameter_table.rows)

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> Any:
        return None if self._splits.is_split(param_and_grad[0]) else super()._append_optimize_op(block, param_and_grad)

    def _finish_update(self, block: Any, parameters_and_grads: Gradients) -> None:
        pairs = [pair for pair in parameters_and_grads if pair[1] is not None]
        if not self._get_auxiliary_var("found_inf") and self._splits.need_totals(tensors := [p for p, _ in pairs]):
            with paddle.no_grad(), outside_auto_cast():
                buckets = [self._advanced(*pair) for pair in pairs if self._splits.is_split(pair[0])]
                tensor_ops.step(with_whole_norms(buckets, tensors, self._splits, tensor_ops.squares))
        super()._finish_update(block, parameters_and_grads)

    def _advanced(self, tensor: paddle.Tensor, gradient: paddle.Tensor) -> Bucket:
        """A bucket of one tensor is updated in place."""
        table, slot, whole = self._parameter_table, ParameterState(tensor, _RULE), self._splits.whole(tensor)
        states, powers = (
            [self._get_accumulator_master(name, tensor) for name in own]
            for own in (_RULE.formula.states, _RULE.numbers)
        )
        slot.restore(states, self._master_weights.get(tensor.name), ())
        slot.follow(gradient, self._multi_precision)
        row = table.values(settings := table.settings_of(tensor), self)
        given = {"beta1": self._beta1, "beta2": self._beta2, "epsilon": self._epsilon, **row.arguments}
        excludes, upcoming = self._exclude_from_weight_decay_fn, table.next_beta1(settings, self)
        decay = 0.0 if excludes and excludes(whole) else self._lamb_weight_decay if row.decay is None else row.decay
        given |= {DECAY: decay, "always_adapt": self.always_adapt, "real": slot.kind.layout.real}
        given |= {"rate": rate_for(whole, row.rate), "next_beta1": given["beta1"] if upcoming is None else upcoming}
        coefficients, numbers = _RULE.advance(tuple(own.item() for own in powers), **given)
        for power, number in zip(powers, numbers):
            fill_in_place(power, number)
        return Bucket(coefficients, [slot], [gradient])
