"""The public names. `lazy_loader` reads this file, and so do type checkers."""

from . import custom_lr as custom_lr
from .builders.lr import build_lr as build_lr
from .builders.optimizer import build_optimizer as build_optimizer
from .builders.registry import register_lr_scheduler as register_lr_scheduler
from .builders.registry import register_optimizer as register_optimizer
from .builders.section import from_config as from_config
from .builders.section import schedule_from_config as schedule_from_config
from .checkpoint.importing import import_paddle_checkpoint as import_paddle_checkpoint
from .checkpoint.loading import load_checkpoint as load_checkpoint
from .checkpoint.saving import save_checkpoint as save_checkpoint
from .config.errors import ConfigError as ConfigError
from .config.errors import ConfigWarning as ConfigWarning
from .data.gathering import gather_predictions as gather_predictions
from .data.loader import create_dataloader as create_dataloader
from .data.prompts import convert_example as convert_example
from .data.sampler import ShardedBatchSampler as ShardedBatchSampler
from .finder.range_test import find_lr as find_lr
from .integrations.fit import FitCallback as FitCallback
from .integrations.paddlenlp import configure_trainer as configure_trainer
from .integrations.suite_scripts.configure import configure_suite as configure_suite
from .optim.apply_update import apply_update as apply_update
from .optim.average import EMA as EMA
from .optim.averaged_weights import averaged_weights as averaged_weights
from .optim.rules.adam import Adam as Adam
from .optim.rules.adamw import AdamW as AdamW
from .optim.rules.lamb import Lamb as Lamb
from .optim.rules.lars import LARS as LARS
from .optim.rules.lars import multi_lars as multi_lars
from .optim.rules.lion import Lion as Lion
from .optim.rules.muon import Muon as Muon
from .optim.rules.schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW
from .optim.rules.sgd import SGD as SGD
from .optim.rules.sgd import Momentum as Momentum
from .optim.settings.description import describe as describe
from .optim.settings.description import group_lrs as group_lrs
from .run.output_folder import check_args as check_args
from .run.run import Run as Run
from .run.seeding import set_seed as set_seed
from .schedules.scheduler import Scheduler as Scheduler
from .suites.loading import load_config as load_config

__version__: str
