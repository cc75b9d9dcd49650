"""PaddleClas steps a list of schedulers after each update, and gives one of them the accuracy of each evaluation."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import paddle

from ...config.placed import SECTION
from ...config.values import setting
from ...optim.settings.names import Model
from ...paddle_internals.layers import direct_parameters
from ...schedules.adapters import has_plateau
from ...schedules.scheduler import Scheduler
from ...suites.plans import one_by_one
from ..monitoring import follow_metric
from .guard import Takeovers
from .takeover import Takeover, config_around, following, run_of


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
    engine.build_optimizer = partial(_build, takeovers, engine.logger)
    engine.init_model = following(takeovers, engine.init_model, lambda state: (state or {}).get("epoch", 0))


def _build(
    takeovers: Takeovers, log: Any, part: Any, epochs: int, step_each_epoch: int, model_list: Sequence[Any]
) -> tuple[Any, Any]:
    config = config_around("Optimizer", part)
    batch_size = setting(config, "DataLoader.Train.sampler.batch_size")
    if batch_size:
        batch_size *= setting(config, "Global.update_freq") or 1
    gets_metrics = bool(setting(config, "Global.eval_during_train"))
    optimizers = []
    schedulers = []
    listeners = []
    single_configs = one_by_one(config)
    for single_config in single_configs:
        run = run_of(step_each_epoch, epochs)
        takeover = Takeover(takeovers, single_config, run, batch_size, log, "`EMA: {decay: 0.9999}`")
        model = _in_scope(_scope_of(single_config), *model_list)
        schedulers.append(takeover.scheduler)
        if has_plateau(takeover.scheduler):
            listeners.append(ReduceOnPlateau(takeover.scheduler))
            with takeover.logged():
                follow_metric(takeover.scheduler, "accuracy")
        is_last = single_config is single_configs[-1]
        optimizers.append(takeover.build(model, gets_metrics=gets_metrics, is_last=is_last))
    return optimizers, schedulers + listeners


def _scope_of(config: Mapping[str, Any]) -> str:
    settings = {} if SECTION in config else config["Optimizer"]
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
