"""Learning-rate schedules and optimizers for PaddlePaddle, from one YAML section."""

import zlib  # noqa: F401  Paddle 2.6 breaks a zlib that is loaded after it.
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import custom_lr
    from .builders.lr import build_lr
    from .builders.optimizer import build_optimizer
    from .builders.registry import register_lr_scheduler, register_optimizer
    from .builders.section import from_config, schedule_from_config
    from .checkpoint.importing import import_paddle_checkpoint
    from .checkpoint.loading import load_checkpoint
    from .checkpoint.saving import save_checkpoint
    from .config.errors import ConfigError, ConfigWarning
    from .config.loading import load_config
    from .data.gathering import gather_predictions
    from .data.loader import create_dataloader
    from .data.prompts import convert_example
    from .data.sampler import ShardedBatchSampler
    from .finder.range_test import find_lr
    from .integrations.fit import FitCallback
    from .integrations.paddlenlp import configure_trainer
    from .integrations.suite_scripts.configure import configure_suite
    from .optim.averaging.ema import EMA
    from .optim.averaging.weights import averaged_weights
    from .optim.description import describe, group_lrs
    from .optim.rules.adamw import AdamW
    from .optim.rules.lamb import Lamb
    from .optim.rules.lars import LARS, multi_lars
    from .optim.rules.lion import Lion
    from .optim.rules.muon import Muon
    from .optim.rules.schedule_free import ScheduleFreeAdamW
    from .optim.update import apply_update
    from .run.output_folder import check_args
    from .run.run import Run
    from .run.seeding import set_seed
    from .schedules.scheduler import Scheduler

__version__ = "0.2.0"

__all__ = [
    "EMA",
    "LARS",
    "AdamW",
    "ConfigError",
    "ConfigWarning",
    "FitCallback",
    "Lamb",
    "Lion",
    "Muon",
    "Run",
    "ScheduleFreeAdamW",
    "Scheduler",
    "ShardedBatchSampler",
    "apply_update",
    "averaged_weights",
    "build_lr",
    "build_optimizer",
    "check_args",
    "configure_suite",
    "configure_trainer",
    "convert_example",
    "create_dataloader",
    "custom_lr",
    "describe",
    "find_lr",
    "from_config",
    "gather_predictions",
    "group_lrs",
    "import_paddle_checkpoint",
    "load_checkpoint",
    "load_config",
    "multi_lars",
    "register_lr_scheduler",
    "register_optimizer",
    "save_checkpoint",
    "schedule_from_config",
    "set_seed",
]

# Names resolve on first use: Paddle takes seconds to import, and reading a config does not need it.
_MODULES = {
    "AdamW": "optim.rules.adamw",
    "Lamb": "optim.rules.lamb",
    "LARS": "optim.rules.lars",
    "Lion": "optim.rules.lion",
    "Muon": "optim.rules.muon",
    "ScheduleFreeAdamW": "optim.rules.schedule_free",
    "EMA": "optim.averaging.ema",
    "averaged_weights": "optim.averaging.weights",
    "ConfigError": "config.errors",
    "build_lr": "builders.lr",
    "build_optimizer": "builders.optimizer",
    "check_args": "run.output_folder",
    "convert_example": "data.prompts",
    "create_dataloader": "data.loader",
    "custom_lr": "custom_lr",
    "from_config": "builders.section",
    "load_config": "config.loading",
    "multi_lars": "optim.rules.lars",
    "register_lr_scheduler": "builders.registry",
    "register_optimizer": "builders.registry",
    "schedule_from_config": "builders.section",
    "Run": "run.run",
    "set_seed": "run.seeding",
    "ShardedBatchSampler": "data.sampler",
    "gather_predictions": "data.gathering",
    "save_checkpoint": "checkpoint.saving",
    "load_checkpoint": "checkpoint.loading",
    "import_paddle_checkpoint": "checkpoint.importing",
    "find_lr": "finder.range_test",
    "group_lrs": "optim.description",
    "describe": "optim.description",
    "Scheduler": "schedules.scheduler",
    "ConfigWarning": "config.errors",
    "configure_trainer": "integrations.paddlenlp",
    "configure_suite": "integrations.suite_scripts.configure",
    "FitCallback": "integrations.fit",
    "apply_update": "optim.update",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f".{_MODULES[name]}", __name__)
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        remedy = "run `pip install paddlepaddle`, or install paddlepaddle-gpu for a GPU"
        raise ModuleNotFoundError(f"paddle_lr.{name} needs PaddlePaddle: {remedy}", name="paddle") from None
    globals()[name] = module if name == _MODULES[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
