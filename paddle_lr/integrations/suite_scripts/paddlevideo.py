"""PaddleVideo steps what `build_lr` gave it after each batch or each epoch, whatever its accumulation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...builders.optimizer import needs_master_weights
from ...config.placed import SECTION
from ...config.values import setting
from ...schedules.scheduler import Scheduler
from .guard import Takeovers
from .patching import config_around
from .range_test import ENDLESS, save_nothing
from .script_config import with_overrides
from .takeover import Host, Takeover, following, run_of


class _Batches:
    """The script steps this, which passes on a step for each `window` of batches.

    The batches that are left over at the end of an epoch make no update.
    """

    scheduler: Scheduler

    def __init__(self, _: Any, num_iters: int) -> None:
        self.per_epoch = num_iters
        self.window = 1
        self._done = 0

    def step(self) -> None:
        self._done = self._done % self.per_epoch + 1
        if self._done % self.window == 0:
            self.scheduler.step()


class _AfterEachBatch(dict[str, Any]):
    """The script asks its config when to step. This answers "after each batch", and keeps the keys as written."""

    def get(self, key: str, default: Any = None) -> Any:
        return key == "iter_step" or super().get(key, default)


def take_over(takeovers: Takeovers, training: Any) -> None:
    training.build_lr = _Batches
    training.build_optimizer = partial(_build, takeovers, training.get_logger)
    if takeovers.is_range_test:
        training.save = save_nothing


def _build(
    takeovers: Takeovers,
    get_logger: Any,
    section: Any,
    batches: _Batches,
    model: Any,
    use_amp: bool = False,
    amp_level: Any = None,
) -> Any:
    live_config = config_around(SECTION, section)
    config = with_overrides(live_config, takeovers.overrides)
    rate = config[SECTION]["learning_rate"]
    accumulate = setting(config, "GRADIENT_ACCUMULATION.num_iters") or 1
    counts_batches = accumulate > 1 and _is_the_suites_own(rate)
    batches.window = 1 if counts_batches else accumulate
    run = run_of(batches.per_epoch // batches.window, config["epochs"])
    batch_size = (setting(config, "DATASET.batch_size") or 8) * accumulate
    host = Host(run, batch_size, get_logger("paddlevideo"), None, (accumulate, "GRADIENT_ACCUMULATION"))
    takeover = Takeover(takeovers, config, host)
    batches.scheduler = takeover.scheduler
    if counts_batches:
        takeover.scheduler.loop_watch = None
        takeover.warn(
            f"as in PaddleVideo, a step of {rate['name']} is a batch, and an update has {accumulate} of them; "
            "to count updates, use a schedule such as WarmupCosine"
        )
    optimizer = takeover.build(model, master_weights=needs_master_weights(use_amp, amp_level))
    if takeovers.is_range_test:
        live_config.update(epochs=ENDLESS, val_interval=ENDLESS)
    constant = {"name": "ConstScheduleWithWarmup", "learning_rate": rate, "warmup": 0}
    section["learning_rate"] = _AfterEachBatch(rate if isinstance(rate, Mapping) else constant)

    def restore(state: Mapping[str, Any]) -> None:
        """Resume the run. The script has no function for that, and calls only `set_state_dict`."""
        del optimizer.set_state_dict
        resume = following(takeovers, lambda: optimizer.set_state_dict(state), lambda _: config["resume_epoch"])
        resume()

    if config.get("resume_epoch"):
        optimizer.set_state_dict = restore
    return optimizer


def _is_the_suites_own(rate: Any) -> bool:
    """Say whether `rate` is one of PaddleVideo's `Custom...` classes with `iter_step`.

    With `iter_step`, PaddleVideo can build only those, and their files count batches.
    """
    return (
        isinstance(rate, Mapping) and str(rate.get("name")).startswith("Custom") and bool(dict(rate).get("iter_step"))
    )
