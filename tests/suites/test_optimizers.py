"""Each translation takes the same steps as the optimizer that the suite would construct."""

import paddle
import pytest
from paddle import nn
from paddle import optimizer as opt

from paddle_lr import ConfigError, from_config, schedule_from_config
from paddle_lr.config.errors import ConfigWarning

from ..support import any_run_length

RATE = 0.1


def clas(**keys):
    return {"Global": {"epochs": 1}, "Optimizer": {"lr": {"learning_rate": RATE}, **keys}}


def ocr(**keys):
    return {**clas(**keys), "Global": {"epoch_num": 1}}


def detection(**keys):
    decay = {"name": "PiecewiseDecay", "use_warmup": False}
    return {"epoch": 1, "LearningRate": {"base_lr": RATE, "schedulers": [decay]}, "OptimizerBuilder": keys}


def seg(**keys):
    return {"iters": 9, "lr_scheduler": {"type": "StepDecay", "learning_rate": RATE, "step_size": 9}, "optimizer": keys}


def trained(build):
    paddle.seed(0)
    model = nn.Sequential(("body", nn.Linear(3, 3)), ("norm", nn.LayerNorm(3)), ("head", nn.Linear(3, 2)))
    optimizer = build(model)
    for _ in range(3):
        (model(paddle.randn([4, 3])) - 3).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


def plain(cls, **options):
    return lambda model: cls(RATE, parameters=model.parameters(), **options)


def grouped(cls, **options):
    def build(model):
        groups = [
            {"params": model.head.parameters(), "learning_rate": 10.0},
            {"params": model.norm.parameters(), "weight_decay": 0.0},
            {"params": model.body.parameters()},
        ]
        return cls(RATE, parameters=groups, weight_decay=0.5, grad_clip=nn.ClipGradByGlobalNorm(0.1), **options)

    return build


def exempting(model):
    exempt = {model.head.weight.name, model.body.bias.name, model.head.bias.name, model.norm.weight.name}
    return plain(
        opt.AdamW, weight_decay=0.5, apply_decay_param_fun=lambda name: name not in exempt | {model.norm.bias.name}
    )(model)


EXEMPTIONS = {"weight_decay": 0.5, "no_weight_decay_name": "head", "one_dim_param_no_weight_decay": True}
PATTERNS = [{"params": ["^(?=.*head)(?!.*norm).*$"], "learning_rate": 10}, {"params": ["norm"], "weight_decay": 0}]
CUSTOM = [{"name": "head.", "lr_mult": 10}, {"name": "norm", "weight_decay_mult": 0}]
LISTED = [{"SGD": {"scope": "head", "lr": {"learning_rate": RATE}}}]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            clas(name="Momentum", momentum=0.8, regularizer={"name": "L1", "coeff": 0.1}, clip_norm=0.1),
            plain(
                opt.Momentum,
                momentum=0.8,
                weight_decay=paddle.regularizer.L1Decay(0.1),
                grad_clip=nn.ClipGradByNorm(0.1),
            ),
        ),
        (clas(name="AdamW", **EXEMPTIONS), exempting),
        ({**clas(), "Optimizer": LISTED}, plain(opt.SGD)),
        (ocr(name="AdamW", **EXEMPTIONS), exempting),
        (ocr(name="AdamW", regularizer={"name": "L2", "factor": 0}), plain(opt.AdamW, weight_decay=0.0)),
        (ocr(name="Adadelta"), plain(opt.Adadelta, epsilon=1e-8)),
        (ocr(name="Momentum", clip_norm_global=0.1), plain(opt.Momentum, grad_clip=nn.ClipGradByGlobalNorm(0.1))),
        (detection(), plain(opt.Momentum, weight_decay=1e-4)),
        (
            detection(optimizer={"type": "SGD"}, regularizer=False, clip_grad_by_value=-0.1),
            plain(opt.SGD, grad_clip=nn.ClipGradByValue(0.1)),
        ),
        (
            detection(
                optimizer={"type": "AdamW", "weight_decay": 0.5, "epsilon": 0.1, "param_groups": PATTERNS},
                clip_grad_by_norm=0.1,
            ),
            grouped(opt.AdamW, epsilon=0.1),
        ),
        (seg(type="sgd", momentum=0.8, weight_decay=0.1), plain(opt.Momentum, momentum=0.8, weight_decay=0.1)),
        (
            seg(
                type="SGD",
                weight_decay=0.5,
                custom_cfg=CUSTOM,
                grad_clip_cfg={"name": "ClipGradByGlobalNorm", "clip_norm": 0.1},
            ),
            grouped(opt.SGD),
        ),
    ],
)
@any_run_length
def test_the_same_steps(config, expected):
    assert trained(lambda model: from_config(config, model, 10)[0]) == pytest.approx(
        trained(expected), rel=1e-5, abs=1e-7
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (clas(name="AdamW", clip_grad=5), "clip_grad: PaddleClas ignores"),
        (
            clas(name="SGD", weight_decay=1, regularizer={"name": "L2", "coeff": 0}),
            "weight_decay: .* beside regularizer",
        ),
        (ocr(name="Adadelta", weight_deacy=0), "did you mean 'weight_decay'"),
        (ocr(name="Adam", group_lr=True), "unless training_step is LF_2"),
        (detection(optimizer={"type": "AdamW"}, regularizer={"type": "L2", "factor": 1}), "regularizer: .* with AdamW"),
        (detection(optimizer={"type": "Adam", "weight_decay": 1}), "takes the regularizer"),
        (detection(optimizer={"type": "SGD", "param_groups": [{"params": ["."], "learning_rate": 1e-5}]}), "a factor"),
        (seg(type="AdamW", custom_cfg=[{"name": "bias", "lr_multi": 10}]), "did you mean 'lr_mult'"),
        (seg(type="AdamW", custom_cfg=[{"name": "pos_embed"}]), r"custom_cfg\[0\].*found in no parameter's name"),
    ],
)
@any_run_length
def test_ignored_keys_warn(config, message):
    with pytest.warns(ConfigWarning, match=message):
        from_config(config, nn.Linear(1, 1), 10)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (clas(name="Momentum", nesterov=True), r"Optimizer\.nesterov: unknown key"),
        (ocr(name="Adam", group_lr=True, training_step="LF_2"), "'LF_2' cannot be translated"),
        (ocr(name="Adam", regularizer={"name": "L3"}), "L3"),
        (detection(optimizer={"type": "Mine"}), r"optimizer\.type: unknown optimizer 'Mine'"),
        (detection(optimizer={"type": "SGD", "param_groups": [{"params": ["("]}]}), "not a regular expression"),
        (detection(optimizer={"type": "Adam", "param_groups": [{"params": ["."], "beta1": 0.5}]}), "beta1: 0.5 cannot"),
        (seg(type="AdamWDL"), "'AdamWDL' cannot be translated"),
        (seg(type="SGD", grad_clip_cfg={"name": "ClipGradByValue", "max": 1, "min": 0}), "min: 0 cannot"),
    ],
)
@any_run_length
def test_an_optimizer_beyond_us_is_refused_and_its_schedule_builds(config, message):
    with pytest.raises(ConfigError, match=message):
        from_config(config, nn.Linear(1, 1), 10)
    with pytest.warns(ConfigWarning, match="only the schedule is translated"):
        assert schedule_from_config(config, 10)() == RATE
