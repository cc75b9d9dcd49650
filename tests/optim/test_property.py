"""For any section and model, each tensor moves as under a plain optimizer of its own with the row of `describe`."""

from fnmatch import fnmatchcase

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle import nn

import paddle_lr

from .models import WITH_GROUPS, Block, ramp

pytestmark = pytest.mark.filterwarnings("ignore::paddle_lr.ConfigWarning")
STEPS = 4
ADAM = {"beta1": [0.5], "beta2": [0.6], "epsilon": [0.1]}
MOMENTUM = {"momentum": [0.3, ramp(0.2, 0.8)]}
ARGUMENTS = {
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "Lamb", "RAdam"), ADAM),
    "SGD": {},
    "Momentum": MOMENTUM,
    "NAdam": {**ADAM, "momentum_decay": [0.5]},
    "RMSProp": {**MOMENTUM, "rho": [0.5], "epsilon": [0.1]},
    "Adagrad": {"epsilon": [0.1], "initial_accumulator_value": [2.0]},
    "Adadelta": {"rho": [0.5], "epsilon": [0.1]},
    "ASGD": {"batch_num": [2]},
    "LARS": {**MOMENTUM, "eta": [0.2], "epsilon": [0.1], "rescale_grad": [0.5]},
}
RATES = [0.05, 0.2, {"name": "WarmupCosine", "learning_rate": 0.1, "warmup": 1}]
DECAYS = st.sampled_from([0, 0.3, ramp(0, 0.8)])
SELECTIONS = [
    {"params": "blocks.*"},
    {"params": ["*.bias", "embed.*"]},
    {"regex": "head|mlp.0"},
    {"types": "LayerNorm"},
]


def some(**choices):
    return st.fixed_dictionaries({}, optional=choices)


def arguments_of(name):
    return some(**{key: st.sampled_from(values) for key, values in ARGUMENTS[name].items()})


def merged(*strategies):
    return st.tuples(*strategies).map(lambda parts: {key: value for part in parts for key, value in part.items()})


def groups(name):
    def own_optimizer(other):
        optimizer = merged(st.just({"name": other}), arguments_of(other))
        return st.fixed_dictionaries({"optimizer": optimizer, "weight_decay": DECAYS})

    training = some(
        learning_rate=st.sampled_from([*RATES, {"ref": "default", "scale": 3, "delay": "1 step"}]),
        weight_decay=DECAYS,
        layer_decay=st.just({"rate": 0.5, "layers": "Block"}),
    )
    kinds = [arguments_of(name), arguments_of(name), st.sampled_from(WITH_GROUPS).flatmap(own_optimizer)]
    body = st.one_of(*(merged(training, kind, st.just({"frozen": False})) for kind in kinds), st.just({"frozen": True}))
    listed = st.lists(merged(st.sampled_from(SELECTIONS), body), max_size=3)
    return listed.map(lambda groups: {f"g{index}": group for index, group in enumerate(groups)})


def sections(name):
    required = st.fixed_dictionaries(
        {"name": st.just(name), "learning_rate": st.sampled_from(RATES), "groups": groups(name)}
    )
    others = some(
        weight_decay=DECAYS, no_weight_decay_name=st.just("norm"), one_dim_param_no_weight_decay=st.booleans()
    )
    return merged(required, others, arguments_of(name))


@st.composite
def models(draw):
    attributes = draw(some(learning_rate=st.just(0.5), regularizer=st.just(paddle.regularizer.L2Decay(0.7))))
    blocks = nn.LayerList(Block() for _ in range(draw(st.integers(1, 2))))
    head = nn.Linear(2, 2, paddle.ParamAttr(**attributes), paddle.ParamAttr(**attributes))
    model = nn.LayerDict({"embed": nn.Embedding(2, 2), "blocks": blocks, "head": head})
    if draw(st.booleans()):
        blocks[0].mlp[2].weight = model["embed"].weight
    blocks[0].norm.bias.stop_gradient = draw(st.booleans())
    random = np.random.RandomState(draw(st.integers(0, 9)))
    for parameter in model.parameters():
        parameter.set_value(random.uniform(0.5, 1.5, parameter.shape).astype("float32"))
    return model


class Alone:
    """One tensor under a hand-built optimizer, which knows nothing of sections."""

    def __init__(self, parameter, written):
        self.weight, self.name = paddle.create_parameter(parameter.shape, "float32"), written["name"]
        self.weight.set_value(parameter.numpy())
        # Beside a decoupled decay, a parameter's own regularizer is one more.
        self.weight.regularizer = parameter.regularizer if self.name in ("AdamW", "Lamb") else None
        fixed = {
            key: value for key, value in written.items() if key in ARGUMENTS[self.name] and not isinstance(value, dict)
        }
        cls = paddle_lr.LARS if self.name == "LARS" else getattr(paddle.optimizer, self.name)
        self.optimizer = cls(learning_rate=1.0, parameters=[self.weight], **fixed)

    def update(self, row, gradient):
        self.optimizer.set_lr(row.learning_rate)
        if self.name in ("AdamW", "Lamb"):
            self.optimizer._weight_decay = self.optimizer._lamb_weight_decay = row.weight_decay
        else:
            self.weight.regularizer = paddle.regularizer.L2Decay(row.weight_decay)
        if "momentum" in row.arguments and self.name == "LARS":
            self.optimizer.updater.first_member.arguments["momentum"] = row.arguments["momentum"]
        elif "momentum" in row.arguments:
            self.optimizer._momentum = row.arguments["momentum"]
        (self.weight * gradient).sum().backward()
        paddle_lr.apply_update(self.optimizer)


def group_of(name, section):
    def matches(group):
        if "params" in group:
            return any(fnmatchcase(name, glob) for glob in np.atleast_1d(group["params"]))
        return "head" in name or "mlp.0" in name if "regex" in group else ".norm." in name

    return next((item for item in section["groups"].items() if matches(item[1])), ("default", {}))


@pytest.mark.parametrize("name", WITH_GROUPS)
@settings(max_examples=25)
@given(data=st.data())
def test_describe_equals_the_movement(name, data):
    section, model = data.draw(sections(name)), data.draw(models())
    optimizer, _ = paddle_lr.from_config({"max_steps": STEPS, "OPTIMIZER": section}, model)
    named, random, alone = dict(model.named_parameters()), np.random.RandomState(0), {}
    for key, row in paddle_lr.describe(optimizer).items():
        group_name, group = group_of(key, section)
        written = group.get("optimizer") or {**section, **group}
        assert (row.group, row.optimizer) == (group_name, written["name"])
        alone[key] = Alone(named[key], written)
        if "norm" in key and "no_weight_decay_name" in section:
            assert row.weight_decay == 0
        if row.optimizer in ("AdamW", "Lamb") and "bias" in key and section.get("one_dim_param_no_weight_decay"):
            alone[key].weight.regularizer = None
    for _ in range(STEPS):
        gradients = {key: paddle.to_tensor(random.randn(*p.shape).astype("float32")) for key, p in named.items()}
        for key, row in paddle_lr.describe(optimizer).items():
            alone[key].update(row, gradients[key])
        sum((p * gradients[key]).sum() for key, p in named.items()).backward()
        paddle_lr.apply_update(optimizer)
        for key, parameter in named.items():
            np.testing.assert_allclose(parameter.numpy(), alone[key].weight.numpy(), 1e-4, 1e-5, err_msg=key)
