"""Arguments for every named scheduler."""


def shrinking(step):
    return 1 / (1 + step / 50)


PADDLE = {
    "NoamDecay": {"d_model": 64, "warmup_steps": 7, "learning_rate": 2.0},
    "PiecewiseDecay": {"boundaries": [3, 11], "values": [0.1, 0.05, 0.01]},
    "NaturalExpDecay": {"learning_rate": 0.5, "gamma": 0.1},
    "InverseTimeDecay": {"learning_rate": 0.5, "gamma": 0.1},
    "PolynomialDecay": {"learning_rate": 0.5, "decay_steps": 9, "power": 2.0, "cycle": True},
    "LinearWarmup": {"learning_rate": 0.5, "warmup_steps": 6, "start_lr": 0.1, "end_lr": 0.4},
    "ExponentialDecay": {"learning_rate": 0.5, "gamma": 0.9},
    "MultiStepDecay": {"learning_rate": 0.5, "milestones": [2, 9, 20], "gamma": 0.8},
    "StepDecay": {"learning_rate": 0.5, "step_size": 4, "gamma": 0.8},
    "LambdaDecay": {"learning_rate": 0.5, "lr_lambda": shrinking},
    "ReduceOnPlateau": {"learning_rate": 0.5, "patience": 1, "factor": 0.7, "cooldown": 2},
    "CosineAnnealingDecay": {"learning_rate": 0.5, "T_max": 13, "eta_min": 0.01},
    "MultiplicativeDecay": {"learning_rate": 0.5, "lr_lambda": shrinking},
    "OneCycleLR": {"max_learning_rate": 0.5, "total_steps": 45},
    "CyclicLR": {"base_learning_rate": 0.1, "max_learning_rate": 0.5, "step_size_up": 4, "mode": "triangular2"},
    "LinearLR": {"learning_rate": 0.5, "total_steps": 12, "end_factor": 0.1},
    "CosineAnnealingWarmRestarts": {"learning_rate": 0.5, "T_0": 3, "T_mult": 2, "eta_min": 0.01},
}
PADDLENLP = {
    "LinearDecayWithWarmup": {"learning_rate": 0.5, "total_steps": 30, "warmup": 0.25},
    "ConstScheduleWithWarmup": {"learning_rate": 0.5, "warmup": 5},
    "CosineDecayWithWarmup": {"learning_rate": 0.5, "total_steps": 30, "warmup": 5},
    "PolyDecayWithWarmup": {"learning_rate": 0.5, "total_steps": 30, "warmup": 5, "power": 2.0},
    "CosineAnnealingWithWarmupDecay": {"max_lr": 0.5, "min_lr": 0.1, "warmup_step": 4.5, "decay_step": 30},
    "LinearAnnealingWithWarmupDecay": {"max_lr": 0.5, "min_lr": 0.1, "warmup_step": 4.5, "decay_step": 30},
}
_PADDLEVIDEO = {
    "CustomWarmupCosineDecay": {"warmup_start_lr": 0.1, "warmup_epochs": 2, "cosine_base_lr": 0.5, "max_epoch": 8},
    "CustomWarmupPiecewiseDecay": {
        "warmup_start_lr": 0.1,
        "warmup_epochs": 2,
        "step_base_lr": 0.5,
        "lrs": [1, 0.1],
        "steps": [0, 5],
    },
    "CustomPiecewiseDecay": {"boundaries": [9], "values": [0.5, 0.1]},
    "CustomWarmupCosineStepDecay": {"warmup_iters": 1.5, "max_epoch": 8},
    "CustomWarmupAdjustDecay": {"step_base_lr": 0.5, "warmup_epochs": 2, "lr_decay_rate": 0.1, "boundaries": [4, 6]},
}
_MEAD = {
    "default": {"lr": 0.5},
    "warmup_linear": {"eta": 0.5, "warmup_steps": 9},
    "clr": {"lr": 0.1, "max_lr": 0.5, "decay_steps": 4},
    "sgdr": {"first_decay_steps": 4},
    "composite": {
        "warm": {"name": "warmup_linear", "warmup_steps": 5},
        "rest": {"name": "sgdr", "first_decay_steps": 4},
    },
    "piecewise": {"boundaries": [9], "values": [0.5, 0.1]},
    "zaremba": {"boundaries": [3, 9], "decay_rate": 2},
    "cosine": {"decay_steps": 20, "alpha": 0.1},
    "invtime": {"decay_steps": 3, "staircase": True},
    "exponential": {"decay_steps": 3},
}
_PHASES = {
    "Phases": {
        "learning_rate": 0.5,
        "phases": [
            {"shape": "linear", "from": 0, "to": 1, "length": "1 epoch"},
            {"shape": "sqrt", "length": "9 steps"},
        ],
        "repeat": {"times": 3, "peak_factor": 0.5},
    },
    "WarmupCosine": {"learning_rate": 0.5, "warmup": 4, "min_lr": 0.1, "total": 30},
    "WarmupLinear": {"learning_rate": 0.5, "warmup": 4, "total": 30},
    "WarmupStableDecay": {"learning_rate": 0.5, "warmup": 4, "decay": 9, "total": 30},
    "InverseSqrt": {"learning_rate": 0.5, "warmup": 4},
}
_SUITES = {
    "WarmupOverlay": {"learning_rate": 0.5, "warmup_steps": 6, "start_factor": 0.1, "power": 2},
    "WarmupCosinePlateau": {"learning_rate": 0.5, "total_steps": 30, "warmup_steps": 4, "plateau_steps": 5},
    "CosineFixmatch": {"learning_rate": 0.5, "total_steps": 30, "warmup_steps": 4},
    "YOLOv5LRDecay": {"learning_rate": 0.5, "max_epochs": 8, "warmup_steps": 3},
    "TwoStepCosine": {"learning_rate": 0.5, "T_max1": 20, "T_max2": 40},
}
ARGUMENTS = {
    **_SUITES,
    **_PHASES,
    **PADDLE,
    **PADDLENLP,
    **_PADDLEVIDEO,
    **_MEAD,
    "LinearSchedulerWarmup": {"learning_rate": 0.5, "warmup_steps": 5, "max_steps": 30},
}


def config_of(name):
    return {"name": name, "iter_step": True, **ARGUMENTS[name]}
