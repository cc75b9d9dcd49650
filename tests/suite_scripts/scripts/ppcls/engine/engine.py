"""Stands in for PaddleClas, which is not on PyPI. It makes the calls that the real engine makes."""

import logging
import warnings

import paddle
from probe import Probe

warnings.filterwarnings("ignore")
logger = logging.getLogger("ppcls")


def build_optimizer(config, epochs, step_each_epoch, model_list):
    """The suite's own, for one schedule by epoch."""
    scheduler = paddle.optimizer.lr.StepDecay(config["lr"]["learning_rate"], 1, config["lr"]["gamma"])
    scheduler.by_epoch = True
    return [paddle.optimizer.Momentum(scheduler, config["momentum"], model_list[0].parameters())], [scheduler]


def init_model(config, net, optimizer):
    if done := config.get("checkpoints"):
        weights, states = paddle.load(f"epoch_{done}")
        net.set_state_dict(weights)
        for own, state in zip(optimizer, states):
            own.set_state_dict(state)
        return {"epoch": done}


class CenterLoss(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.centers = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))


class Engine:
    def __init__(self, config):
        self.config, self.model, self.loss = config, Probe(), CenterLoss() if "Loss" in config else paddle.nn.Layer()
        self.optimizer, self.lr_sch = build_optimizer(
            config["Optimizer"], config["Global"]["epochs"], 4, [self.model, self.loss]
        )

    def train(self):
        settings = self.config["Global"]
        done = (init_model(settings, self.model, self.optimizer) or {"epoch": 0})["epoch"]
        by_epoch = [own for own in self.lr_sch if getattr(own, "by_epoch", False)]
        for epoch in range(done + 1, settings["epochs"] + 1):
            for _ in range(4):
                (self.model.loss() + sum(own.sum() for own in self.loss.parameters())).backward()
                for own in self.optimizer:
                    own.step()
                    own.clear_grad()
                for own in self.lr_sch:
                    if own not in by_epoch:
                        own.step()
                    logger.info("lr(%s): %s", type(own).__name__, own.get_lr())
            for own in by_epoch:
                if type(own).__name__ != "ReduceOnPlateau":
                    own.step()
                elif settings.get("eval_during_train"):
                    own.step(0.5)
            paddle.save((self.model.state_dict(), [own.state_dict() for own in self.optimizer]), f"epoch_{epoch}")
        logger.info("centers %s", [round(own.item(), 4) for own in self.loss.parameters()])
