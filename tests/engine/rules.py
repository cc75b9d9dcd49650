"""Each optimizer with arguments that are far from the defaults, and its oracle."""

from typing import Any, NamedTuple

import paddle
import pytest

import paddle_lr

from . import oracle

ADAM = {"beta1": 0.75, "beta2": 0.875, "epsilon": 2**-7}


class Case(NamedTuple):
    name: str
    step: Any
    arguments: dict
    takes_infinity: bool = False  # It uses only the sign of a gradient.

    def built(self, rate, parameters, fused, **changes):
        options = self.arguments | ({"fused": True} if fused else {}) | changes
        return getattr(paddle_lr, self.name)(rate, parameters=parameters, **options)

    def section(self, fused, **changes):
        if not fused and "amsgrad" in self.arguments and paddle.__version__.startswith("2."):
            pytest.skip("the AdamW of Paddle 2 has no amsgrad")
        return {"name": self.name, **self.arguments, **({"fused": True} if fused else {}), **changes}


def _case(name, step, **arguments):
    return Case(name, step, {"weight_decay": 0.1, **arguments})


MUON = {"momentum": 0.8, **{f"adam_{key}": value for key, value in ADAM.items()}}
CASES = {
    "SGD": _case("SGD", oracle.sgd),
    "Momentum": _case("Momentum", oracle.momentum, momentum=0.8),
    "Nesterov": _case("Momentum", oracle.momentum, momentum=0.8, use_nesterov=True),
    "Adam": _case("Adam", oracle.adam, **ADAM),
    "AdamW": _case("AdamW", oracle.adamw, **ADAM),
    "amsgrad": _case("AdamW", oracle.adamw, **ADAM, amsgrad=True),
    "Lamb": _case("Lamb", oracle.lamb, **ADAM, always_adapt=False),
    "Lion": _case("Lion", oracle.lion, beta1=0.6, beta2=0.9)._replace(takes_infinity=True),
    "LARS": _case("LARS", oracle.lars, momentum=0.8, eta=0.3, exclude_1d=False),
    "ScheduleFreeAdamW": _case("ScheduleFreeAdamW", oracle.schedule_free, **ADAM),
    "Muon": _case("Muon", oracle.muon, **MUON, nesterov=True, adjust_lr="original"),
    "plain Muon": _case("Muon", oracle.muon, **MUON, nesterov=False, adjust_lr="match_rms_adamw"),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
