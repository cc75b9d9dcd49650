"""The named schedulers. `build_lr` looks names up here, and `register_lr_scheduler` adds to them.

In the formulas, `t` is the number of steps so far. In a config, a length may have a unit, as in `500 steps`,
`2 epochs` or `10%`. In Python, epochs and percentages need the length of the run, which `build_lr` takes.

Example:
    >>> from paddle_lr import custom_lr
    >>> custom_lr.WarmupLinear(1.0, warmup="10 steps", total=100).lr_at(5)
    0.5
"""

from ._mead import clr, composite, cosine, default, exponential, invtime, piecewise, sgdr, warmup_linear, zaremba
from ._paddle import (
    ExponentialDecay,
    InverseTimeDecay,
    LambdaDecay,
    LinearLR,
    LinearWarmup,
    MultiplicativeDecay,
    MultiStepDecay,
    NaturalExpDecay,
    NoamDecay,
    PiecewiseDecay,
    PolynomialDecay,
    ReduceOnPlateau,
    StepDecay,
)
from ._paddle_cycles import CosineAnnealingDecay, CosineAnnealingWarmRestarts, CyclicLR, OneCycleLR
from ._paddlenlp import (
    ConstScheduleWithWarmup,
    CosineAnnealingWithWarmupDecay,
    CosineDecayWithWarmup,
    LinearAnnealingWithWarmupDecay,
    LinearDecayWithWarmup,
    LinearSchedulerWarmup,
    PolyDecayWithWarmup,
)
from ._paddlevideo import (
    CustomPiecewiseDecay,
    CustomWarmupAdjustDecay,
    CustomWarmupCosineDecay,
    CustomWarmupCosineStepDecay,
    CustomWarmupPiecewiseDecay,
)
from ._phases import InverseSqrt, Phases, WarmupCosine, WarmupLinear, WarmupStableDecay
from ._suites import CosineFixmatch, TwoStepCosine, WarmupCosinePlateau, WarmupOverlay, YOLOv5LRDecay

__all__ = [
    "ConstScheduleWithWarmup",
    "CosineAnnealingDecay",
    "CosineAnnealingWarmRestarts",
    "CosineAnnealingWithWarmupDecay",
    "CosineDecayWithWarmup",
    "CosineFixmatch",
    "CustomPiecewiseDecay",
    "CustomWarmupAdjustDecay",
    "CustomWarmupCosineDecay",
    "CustomWarmupCosineStepDecay",
    "CustomWarmupPiecewiseDecay",
    "CyclicLR",
    "ExponentialDecay",
    "InverseSqrt",
    "InverseTimeDecay",
    "LambdaDecay",
    "LinearAnnealingWithWarmupDecay",
    "LinearDecayWithWarmup",
    "LinearLR",
    "LinearSchedulerWarmup",
    "LinearWarmup",
    "MultiStepDecay",
    "MultiplicativeDecay",
    "NaturalExpDecay",
    "NoamDecay",
    "OneCycleLR",
    "Phases",
    "PiecewiseDecay",
    "PolyDecayWithWarmup",
    "PolynomialDecay",
    "ReduceOnPlateau",
    "StepDecay",
    "TwoStepCosine",
    "WarmupCosine",
    "WarmupCosinePlateau",
    "WarmupLinear",
    "WarmupOverlay",
    "WarmupStableDecay",
    "YOLOv5LRDecay",
    "clr",
    "composite",
    "cosine",
    "default",
    "exponential",
    "invtime",
    "piecewise",
    "sgdr",
    "warmup_linear",
    "zaremba",
]
