"""What a section can say, the modes that it must hold in, and the manual's table of refusals."""

RATE = {"name": "WarmupCosine", "learning_rate": 0.02, "warmup": 2}
CLIP = {"name": "ClipGradByGlobalNorm", "value": 0.2}
# A large epsilon keeps rounding in a gradient near 0 from becoming a full step.
ADAMW = {"name": "AdamW", "learning_rate": RATE, "epsilon": 1e-3, "weight_decay": 0.4, "grad_clip": CLIP}
LARS = {"name": "LARS", "learning_rate": 0.2, "eta": 0.1, "weight_decay": 0.1, "grad_clip": CLIP}
LAMB = ADAMW | {"name": "Lamb", "one_dim_param_no_weight_decay": True}
WIDE = {"params": "*.wide.*", "learning_rate": 0.05}
EMA = {"ema": {"decay": 0.7, "warmup": True}}


def falling(start, end):
    return {"phases": [{"shape": "linear", "from": start, "to": end}]}


SECTIONS = {
    "Exemptions from weight decay": ADAMW | {"no_weight_decay_name": "norm narrow.weight"},
    "Groups, freezing": ADAMW | {"groups": {"first": {"params": "0.*", "frozen": True}, "wide": WIDE | {"beta2": 0.8}}},
    "Layer decay, `types`": ADAMW
    | {
        "groups": {
            "norms": {"types": "LayerNorm"},
            "all": {"params": "*", "layer_decay": {"rate": 0.5, "layers": "Block"}},
        }
    },
    "Scheduled settings": ADAMW | {"weight_decay": falling(0.8, 0), "beta1": falling(0.9, 0.5)},
    "`per_group` clip": ADAMW | {"grad_clip": CLIP | {"per_group": True}, "groups": {"last": {"params": "5.bias"}}},
    "`ClipGradByNorm`": {"name": "SGD", "learning_rate": 0.5, "grad_clip": {"name": "ClipGradByNorm", "value": 0.05}},
    "`ema`": ADAMW | EMA,
    "A group's own optimizer": ADAMW
    | EMA
    | {"groups": {"own": {"params": "1.wide.*", "optimizer": "LARS", "weight_decay": 0.1}}},
    "LARS": LARS,
    "Lamb": LAMB | {"beta1": falling(0.9, 0.5), "groups": {"wide": WIDE}},
    "Fused LARS": LARS | EMA | {"fused": True},
    "Fused Lamb": LAMB | {"fused": True},
    "ScheduleFreeAdamW": ADAMW | {"name": "ScheduleFreeAdamW", "learning_rate": 0.02},
    "Muon": {"name": "Muon", "learning_rate": RATE, "adam_epsilon": 1e-3, "ns_steps": 2, "grad_clip": CLIP},
    "`main_grad`": ADAMW | {"main_grad": True},
}
# With the number of ranks.
MODES = {
    **dict.fromkeys(("v1", "v2", "os", "os_g", "p_g_os", "mp", "pp", "auto", "auto1", "auto2", "auto3"), 2),
    **dict.fromkeys(("v2+mp", "v1+pp"), 4),
}
TITLES = {"v1": "V1", "v2": "V2", "mp": "tensor parallelism", "pp": "a pipeline"}
TITLES |= dict.fromkeys(("auto", "auto1", "auto2", "auto3"), "`shard_optimizer`, at any stage")
# These modes use the optimizer of another mode, or combine two. They differ in who holds a tensor and who sums a norm.
DERIVED_MODES = ("os", "auto2", "v2+mp", "v1+pp")
# For those, these features add nothing to layer decay, Lamb and fused LARS.
COVERED_FEATURES = ("Exemptions from weight decay", "Scheduled settings", "LARS", "Fused Lamb", "ScheduleFreeAdamW")


def refusal(mode, feature):
    """What the error must say, or None if the mode takes the feature."""
    section = SECTIONS[feature]
    if mode.startswith("auto") and (section["name"] not in ("AdamW", "SGD") or feature == "A group's own optimizer"):
        return "only supports AdamW and SGD" if feature == "Lamb" else "shard_optimizer does not take"
    if mode.startswith("auto") and "main_grad" in section:
        return "only supports AdamW and SGD"
    return "Muon needs the whole of" if feature == "Muon" and {"v2", "p_g_os", "mp"} & {*mode.split("+")} else None


def features_to_try(mode):
    """Every refusal, and the features whose result can differ from that of the other modes."""
    covered = COVERED_FEATURES if mode in DERIVED_MODES else ()
    return [feature for feature in SECTIONS if feature not in covered or refusal(mode, feature)]


def table():
    """A row for each set of refused features, with the modes that refuse it."""
    titles = {}
    for mode in MODES:
        refused = ", ".join(feature for feature in SECTIONS if refusal(mode, feature))
        if refused and "+" not in mode:
            titles.setdefault(refused, []).append(TITLES.get(mode, f"`{mode}`"))
    rows = [("Mode", "Refuses"), *((", ".join(dict.fromkeys(modes)), refused) for refused, modes in titles.items())]
    head, *lines = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---|---|\n", *lines])
