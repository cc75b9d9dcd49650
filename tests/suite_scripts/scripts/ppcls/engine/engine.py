"""Stands in for PaddleClas, which is not on PyPI. It makes the calls that the real engine makes."""

import logging
import warnings

import paddle
from probe import BATCHES, Probe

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
        for part, state in zip(optimizer, states):
            part.set_state_dict(state)
        return {"epoch": done}


class CenterLoss(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.centers = self.create_parameter([1], default_initializer=paddle.nn.initializer.Constant(1))


class Engine:
    def __init__(self, config):
        self.config, self.model, self.loss = config, Probe(), CenterLoss() if "Loss" in config else paddle.nn.Layer()
        self.optimizer, self.lr_sch = build_optimizer(
            config["Optimizer"], config["Global"]["epochs"], BATCHES, [self.model, self.loss]
        )

    def train(self):
        settings = self.config["Global"]
        done = (init_model(settings, self.model, self.optimizer) or {"epoch": 0})["epoch"]
        by_epoch = [scheduler for scheduler in self.lr_sch if getattr(scheduler, "by_epoch", False)]
        for epoch in range(done + 1, settings["epochs"] + 1):
            for _ in range(BATCHES):
                (self.model.loss() + sum(tensor.sum() for tensor in self.loss.parameters())).backward()
                for optimizer in self.optimizer:
                    optimizer.step()
                    optimizer.clear_grad()
                for scheduler in self.lr_sch:
                    if scheduler not in by_epoch:
                        scheduler.step()
                    logger.info("lr(%s): %s", type(scheduler).__name__, scheduler.get_lr())
            for scheduler in by_epoch:
                if type(scheduler).__name__ != "ReduceOnPlateau":
                    scheduler.step()
                elif settings.get("eval_during_train"):
                    scheduler.step(0.5)
            paddle.save(
                (self.model.state_dict(), [optimizer.state_dict() for optimizer in self.optimizer]), f"epoch_{epoch}"
            )
        logger.info("centers %s", [round(tensor.item(), 4) for tensor in self.loss.parameters()])
