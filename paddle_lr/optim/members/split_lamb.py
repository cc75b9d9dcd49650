"""Paddle's Lamb on split tensors. Its op would take the norms of a part, so our rule runs on its state instead.

Whole tensors stay with Paddle's op, which on large ones takes half the time of our default update.
"""

from __future__ import annotations

from collections.abc import Callable

import paddle

from ...config.settings import DECAY
from ...paddle_internals.gradients import outside_auto_cast
from ...paddle_internals.ops import fill_in_place
from ...paddle_internals.optimizers import Gradients, keeps_masters, masters_of
from ..engine import tensor_ops
from ..engine.buckets import Bucket
from ..engine.parameter_state import ParameterState
from ..engine.whole_norms import with_whole_norms
from ..rules.lamb import LambMember
from ..settings.table import Row
from ..splits import Splits
from .paddle import PaddleMember

_RULE = LambMember.rule
# From a slot's name and a parameter to that tensor of Paddle's state.
FindState = Callable[[str, paddle.Tensor], paddle.Tensor]


def update_split_tensors(member: PaddleMember, splits: Splits, gradients: Gradients, find_state: FindState) -> None:
    """Update the tensors that Paddle's op has left out. All ranks must call this."""
    tensors = [tensor for tensor, _ in gradients]
    if not splits.need_totals(tensors):
        return
    with paddle.no_grad(), outside_auto_cast():
        buckets = [
            _bucket_of(member, splits.whole(tensor), tensor, gradient, find_state)
            for tensor, gradient in gradients
            if splits.is_split(tensor)
        ]
        tensor_ops.step(with_whole_norms(buckets, tensors, splits, tensor_ops.squares))


def _bucket_of(
    member: PaddleMember, whole: paddle.Tensor, tensor: paddle.Tensor, gradient: paddle.Tensor, find_state: FindState
) -> Bucket:
    """Advance the tensor's powers, and return it as a bucket of one. Such a bucket is updated in place."""
    optimizer = member.optimizer
    state = ParameterState(tensor, _RULE)
    moments = [find_state(slot, tensor) for slot in _RULE.formula.states]
    state.restore(moments, masters_of(optimizer).get(tensor.name), ())
    state.follow(gradient, keeps_masters(optimizer))
    settings = member.table.settings_of(whole)
    applied = member.applied_to(Row(whole.name, whole, settings))
    arguments = {**member.shared_arguments(member.traits.arguments), **applied.arguments}
    arguments |= {"rate": applied.rate, DECAY: applied.decay, "always_adapt": optimizer.always_adapt}
    next_beta1 = member.table.next_beta1(settings, optimizer)
    arguments["next_beta1"] = arguments["beta1"] if next_beta1 is None else next_beta1
    powers = [find_state(slot, tensor) for slot in _RULE.numbers]
    old_numbers = tuple(power.item() for power in powers)
    coefficients, numbers = _RULE.advance(old_numbers, **arguments, real=state.layout.real)
    for power, number in zip(powers, numbers):
        fill_in_place(power, number)
    return Bucket.of(coefficients, [state], [gradient])
