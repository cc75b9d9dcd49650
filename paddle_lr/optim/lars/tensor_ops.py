"""The default step: Paddle ops, in place, with every coefficient on the device so that nothing waits for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import repeat
from typing import Any

import paddle

from ...paddle_internals.ops import filled, overwrite, rows_of, scale_in_place, subtract_multiple, sum_of_squares
from ..kernels.arguments import ADAPT, DECAY, MOMENTUM, RATE, SIZE, Layout, Rule, Settings
from .rule import trusted_rates
from .slot import Slot, Update

# Smaller blocks lose more to the cost of each op than they gain from the cache.
_CACHED_ELEMENTS = 2**19


def prove(slot: Slot) -> None:
    is_unguarded = slot.kind[1].parameter == "bfloat16" and slot.master is None
    if is_unguarded and slot.parameter.place.is_cpu_place() and cpu_truncates_to_bfloat16():
        raise slot.refusal("would shrink at every step, as this Paddle truncates to bfloat16; set multi_precision")


@cache
def cpu_truncates_to_bfloat16() -> bool:
    return paddle.to_tensor([0.9999], "float32", paddle.CPUPlace()).astype("bfloat16").astype("float32").item() < 1


def step(rule: Rule, layout: Layout, updates: Sequence[Update]) -> None:
    real = layout.real
    casts_weight, casts_gradient = layout.parameter != real, layout.gradient != real

    # A cast is made when it is needed and dropped at once, so that at most two exist at a time.
    def weight_of(slot: Slot) -> paddle.Tensor:
        return slot.master if layout.has_master else slot.parameter.astype(real) if casts_weight else slot.parameter

    def widened(gradient: paddle.Tensor) -> paddle.Tensor:
        return gradient.astype(real) if casts_gradient else gradient

    def update(slot: Slot, whole_gradient: paddle.Tensor, settings: Settings, factors: tuple[Any, Any]) -> None:
        whole_weight = weight_of(slot)
        tensors = (slot.velocity, whole_weight, whole_gradient)
        is_split = is_on_cpu and slot.row[SIZE] > 2 * _CACHED_ELEMENTS
        for velocity, weight, gradient in _blocks(*tensors) if is_split else [tensors]:
            scale_in_place(velocity, settings[MOMENTUM])
            subtract_multiple(velocity, factors[0], widened(gradient))
            if settings[DECAY]:
                subtract_multiple(velocity, factors[1], weight)
            subtract_multiple(weight, one, velocity)
        if casts_weight:
            overwrite(slot.parameter, whole_weight.astype(layout.parameter))

    one = filled(updates[0][0].velocity, 1, shape=[1])
    is_on_cpu = one.place.is_cpu_place()
    # Tensors with equal settings go together. Settings are then op attributes, which need no copy to the device.
    batches: dict[Settings, list[Update]] = defaultdict(list)
    for entry in updates:
        batches[entry[2]].append(entry)
    adapted: list[Update] = []
    for settings, batch in batches.items():
        if settings[ADAPT]:
            adapted += batch
            continue
        factors = filled(one, -settings[RATE] * rule.rescale_grad), filled(one, -settings[RATE] * settings[DECAY])
        for entry in batch:
            update(*entry, factors)
    if not adapted:
        return
    weight_squares = paddle.concat([sum_of_squares(weight_of(slot)) for slot, _, _ in adapted])
    gradient_squares = paddle.concat([sum_of_squares(widened(gradient)) for _, gradient, _ in adapted])
    rates, decays = (
        paddle.concat([filled(one, key[column], shape=[len(batch)]) for key, batch in batches.items() if key[ADAPT]])
        for column in (RATE, DECAY)
    )
    negated = trusted_rates(rule, rates, weight_squares, gradient_squares, decays) * filled(rates, -1)
    gradient_factors = (negated * filled(rates, rule.rescale_grad)).unbind()
    weight_factors = (negated * decays).unbind() if any(key[DECAY] for key in batches) else repeat(None)
    for entry, factors in zip(adapted, zip(gradient_factors, weight_factors)):
        update(*entry, factors)


def _blocks(*tensors: paddle.Tensor) -> Iterator[list[paddle.Tensor]]:
    """Matching views that stay in a CPU's cache for all passes of an update. A GPU gains more from few launches."""
    count, *row_shape = tensors[0].shape
    height = max(1, _CACHED_ELEMENTS // math.prod(row_shape))
    for first in range(0, count, height):
        yield [rows_of(tensor, first, min(first + height, count)) for tensor in tensors]
