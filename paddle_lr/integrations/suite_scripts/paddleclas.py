"""PaddleClas steps a list of schedulers after each update, and gives one of them the accuracy of each evaluation."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from ...config.errors import ConfigError
from ...config.values import setting
from ...optim.settings.names import Model
from ...paddle_internals.layers import direct_parameters
from ...schedules.adapters import has_plateau
from ...schedules.scheduler import Scheduler
from ...suites.dialects import suite_of
from ...suites.plans import one_by_one
from ..monitoring import follow_metric
from .guard import Takeovers
from .patching import config_around
from .range_test import ENDLESS, save_nothing
from .script_config import with_overrides
from .takeover import Host, Takeover, following, run_of


class ReduceOnPlateau:
    """PaddleClas gives the accuracy only to a class of this name with `by_epoch`, and then steps it no more."""

    by_epoch = True

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.get_lr = scheduler.get_lr

    def step(self, accuracy: Any = None) -> None:
        if accuracy is not None:
            self._scheduler.observe(accuracy)


def take_over(takeovers: Takeovers, engine: Any) -> None:
    engine.build_optimizer = partial(_build, takeovers, engine)
    engine.init_model = following(takeovers, engine.init_model, lambda state: (state or {}).get("epoch", 0))


def _build(
    takeovers: Takeovers, engine: Any, part: Any, epochs: int, step_each_epoch: int, model_list: Sequence[Any]
) -> tuple[Any, Any]:
    live_config = config_around("Optimizer", part)
    config = with_overrides(live_config, takeovers.overrides)
    accumulate = setting(config, "Global.update_freq") or 1
    batch_size = setting(config, "DataLoader.Train.sampler.batch_size")
    run = run_of(step_each_epoch, epochs)
    ema_key = "`EMA: {decay: 0.9999}`"
    host = Host(run, batch_size and batch_size * accumulate, engine.logger, ema_key, (accumulate, "Global.update_freq"))
    gets_metrics = bool(setting(config, "Global.eval_during_train"))
    optimizers = []
    schedulers = []
    listeners = []
    single_configs = one_by_one(config)
    if takeovers.is_range_test and len(single_configs) > 1:
        raise ConfigError("has several optimizers, and the range test finds the rate of only one", "Optimizer")
    for index, single_config in enumerate(single_configs):
        takeover = Takeover(takeovers, config, host, index)
        model = _in_scope(_scope_of(single_config), *model_list)
        schedulers.append(takeover.scheduler)
        if has_plateau(takeover.scheduler):
            listeners.append(ReduceOnPlateau(takeover.scheduler))
            with takeover.logged():
                follow_metric(takeover.scheduler, "accuracy")
        is_last = single_config is single_configs[-1]
        optimizers.append(takeover.build(model, gets_metrics=gets_metrics, is_last=is_last))
    if takeovers.is_range_test:
        _prepare_range_test(live_config, engine)
    return optimizers, schedulers + listeners


def _prepare_range_test(config: Any, engine: Any) -> None:
    config["Global"].update(epochs=ENDLESS, eval_during_train=False, uniform_output_enabled=False)
    if hasattr(engine, "save_load"):
        engine.save_load.save_model = save_nothing


def _scope_of(config: Mapping[str, Any]) -> str:
    settings = config["Optimizer"] if suite_of(config) else {}
    if isinstance(settings, list):
        (settings,) = settings[0].values()
    return settings.get("scope", "all")


def _in_scope(scope: str, model: paddle.nn.Layer, loss: paddle.nn.Layer | None = None) -> Model:
    """Return the layers that `scope` names. A loss may have parameters too, as CenterLoss has."""
    roots = [root for root in (model, loss) if root is not None and root.parameters()]
    if scope == "all":
        return _with_loss(model, loss) if len(roots) > 1 else model
    layers = [layer for root in roots for layer in _named(scope, root)]
    if not layers:
        raise ValueError(f"the scope {scope!r} of an optimizer names no layer of the model or the loss; correct it")
    return layers if len(layers) > 1 else layers[0]


def _named(scope: str, root: paddle.nn.Layer) -> list[paddle.nn.Layer]:
    if scope.endswith("Loss"):
        return [layer for layer in root.sublayers(include_self=True) if type(layer).__name__ == scope]
    if scope == type(root).__name__ or hasattr(root, scope):
        return [getattr(root, scope, root)]
    return [layer for path, layer in root.named_sublayers() if re.fullmatch(scope, path)]


def _with_loss(model: paddle.nn.Layer, loss: paddle.nn.Layer) -> paddle.nn.Layer:
    """Join both in one layer. The model's parameters keep their names, and those of the loss start with `Loss.`."""
    with paddle.utils.unique_name.guard():
        both = paddle.nn.Layer()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for parameter in direct_parameters(model):
        both.add_parameter(names[id(parameter)], parameter)
    for name, layer in (*model.named_children(), ("Loss", loss)):
        both.add_sublayer(name, layer)
    return both
