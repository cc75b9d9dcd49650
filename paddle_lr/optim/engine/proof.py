"""The kernels write through raw pointers, so each first takes two steps that Paddle's ops take too."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import paddle

from ...paddle_internals.ops import copy_of, filled
from ..kernels.arguments import Rounding, Shared
from . import tensor_ops
from .buckets import Bucket, Plan
from .fused import FusedStep
from .parameter_state import ParameterState
from .square_sums import SquareSums
from .survey import Survey

# Paddle's cast to a 16-bit float may round another way than the kernels do.
_TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_PROVEN: set[Hashable] = set()


def prove(bucket: Bucket, has_average: bool = False) -> None:
    """Raise if the kernel for the bucket's device, formula and layout gives wrong results."""
    key = bucket.states[0].device, bucket.formula, bucket.layout, has_average
    if key in _PROVEN:
        return
    layout = bucket.layout
    dtypes = (layout.parameter, layout.output or layout.real, *layout.state_dtypes(bucket.formula))
    tolerance = max(_TOLERANCES[dtype] for dtype in dtypes)
    for pair in _results(bucket, has_average):
        found, expected = (tensor.astype(layout.real).numpy() for tensor in pair)
        if not np.allclose(found, expected, rtol=tolerance, atol=tolerance):
            raise RuntimeError(f"a fused kernel gives wrong results for {layout} on this machine; use fused=False")
    _PROVEN.add(key)


def _results(model: Bucket, has_average: bool) -> list[tuple[paddle.Tensor, paddle.Tensor]]:
    """Return pairs of what the kernel and Paddle's ops give, with the gradient clipped to a half."""
    layout = model.layout
    ours = _sample(model, layout.is_compact)._replace(layout=layout)
    theirs = _sample(model, is_compact=False)
    (first,) = ours.states
    (second,) = theirs.states
    gradient = ours.gradients[0].astype(layout.real)
    theirs = theirs._replace(gradients=[(gradient / 2).astype(layout.gradient)])
    survey = Survey([first.parameter], ours.gradients)
    factors = SquareSums(survey, [1]).clip_factors(survey, float(np.linalg.norm(gradient.numpy())) / 2)
    average = copy_of(first.weight())
    expected_average = copy_of(first.weight())
    kernels = FusedStep(Plan([first], survey, layout.has_master), [1], [average] if has_average else [], [Rounding(0)])
    kernels.point_to(survey)
    if layout.output:  # Paddle's ops give that result to the weight, so a second step would differ.
        output = filled(average, 0, dtype=layout.output)
        kernels.step_into(output, ours, Shared(factors))
        tensor_ops.step([theirs])
        return [(output, second.weight()), *zip(first.slots, second.slots)]
    for number in range(2):
        kernels.step([ours], Shared(factors, 0.25, number))
        tensor_ops.step([theirs])
        expected_average += (second.weight() - expected_average) / 4
    pairs = [(first.parameter, second.parameter), (first.weight(), second.weight()), *zip(first.slots, second.slots)]
    return [*pairs, (average, expected_average)] if has_average else pairs


def _sample(model: Bucket, is_compact: bool) -> Bucket:
    formula = model.formula
    layout = model.layout
    ramp = paddle.to_tensor(np.linspace(1, 2, 67, dtype="float32"), place=model.states[0].parameter.place)
    state = ParameterState(ramp.astype(layout.parameter), replace(model.states[0].rule, formula=formula), is_compact)
    gradient = (ramp * ramp).astype(layout.gradient)
    state.follow(gradient, layout.has_master)
    return Bucket.of(formula.coefficients(*np.linspace(0.7, 0.3, formula.width).tolist()), [state], [gradient])
