"""Hugging Face's `TrainingArguments`, where they differ from PaddleNLP's. This follows Transformers 4.57."""

from __future__ import annotations

from collections.abc import Mapping

from ..config import values
from ..config.placed import Located, PlacedDict, assembled
from .source import Entries, Source, product

OPTIONS = "lr_scheduler_kwargs"
COSINE_WITH_FLOOR = "cosine_with_min_lr"
STABLE_DECAY = "warmup_stable_decay"
OTHER_SCHEDULES = ("cosine_with_restarts", "cosine_warmup_with_min_lr", "inverse_sqrt", "reduce_lr_on_plateau")
# These are one rule. The others, such as `adamw_8bit`, round their state or change the update.
ADAMW_NAMES = (
    *("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu_fused", "adamw_apex_fused"),
    "paged_adamw_32bit",
)
DEFAULT_EPOCHS = 3
# No trainer of Paddle's has these.
_MARKS = (
    *(OPTIONS, "adafactor", "deepspeed", "eval_strategy", "finetuning_type", "fsdp", "optim_args", "push_to_hub"),
    "tf32",
)
_DEEPSPEEDS_KEYS = ("optimizer", "scheduler", "gradient_clipping")
_DECAY_SHAPES = {"linear": "linear", "cosine": "cosine", "1-sqrt": "sqrt"}


def is_theirs(config: Source) -> bool:
    has_their_schedule = _word(config, "lr_scheduler_type") in (COSINE_WITH_FLOOR, STABLE_DECAY)
    return has_their_schedule or _word(config, "optim") in ADAMW_NAMES or any(key in config for key in _MARKS)


def _word(config: Source, key: str) -> str:
    return str(config.located(key, None).value).lower()


def options_of(config: Source) -> Source:
    options, place = config.located(OPTIONS, None)
    return Source({} if options is None else options, place, config.suite)


def floor_of(options: Source, rate: float) -> Located:
    """Return the rate at which `cosine_with_min_lr` ends."""
    lowest = options.get("min_lr", values.rate, None)
    share = options.get("min_lr_rate", values.share, None)
    if (lowest is None) == (share is None):
        raise options.place.error(f"{COSINE_WITH_FLOOR} needs either min_lr or min_lr_rate here; write one of them")
    if share is None:
        return options.located("min_lr")
    return Located(product(rate, share), options.place.at("min_lr_rate"))


def stable_decay(options: Source, rate: Located, warmup: Located) -> PlacedDict:
    """Translate `warmup_stable_decay`. Unlike `WarmupStableDecay`, its warm-up starts at the floor."""
    if options.get("num_cycles", values.number, 0.5) != 0.5:
        raise options.refusal("num_cycles", "the decay must be one fall; remove this key")
    floor = options.get("min_lr_ratio", values.share, 0)
    rise = options.choice("warmup_type", ("linear", "cosine"), "warmup_type", "linear")
    fall = _DECAY_SHAPES[options.choice("decay_type", _DECAY_SHAPES, "decay_type", "cosine")]
    stable_steps = options.get("num_stable_steps", values.whole(0), None)
    decay_steps = options.get("num_decay_steps", values.whole(1))
    phases: list[Entries] = []
    if warmup.value:
        length = f"{warmup.value} steps" if isinstance(warmup.value, int) else f"{product(warmup.value, 100)}%"
        phases.append({"shape": rise, "from": floor, "to": 1, "length": length})
    if stable_steps is None:
        phases.append({"shape": "constant"})
    elif stable_steps:
        phases.append({"shape": "constant", "length": f"{stable_steps} steps"})
    phases.append({"shape": fall, "to": floor, "length": f"{decay_steps} steps"})
    return assembled(options.place, {"name": "Phases", "learning_rate": rate, "phases": phases})


def check_deepspeed(config: Source) -> None:
    settings, place = config.located("deepspeed", None)
    if settings and not (isinstance(settings, Mapping) and settings.keys().isdisjoint(_DEEPSPEEDS_KEYS)):
        place.warn(
            "is not read. If DeepSpeed's config has its own optimizer, scheduler or gradient_clipping, "
            "write them in an OPTIMIZER section",
            "suite-differs",
        )
